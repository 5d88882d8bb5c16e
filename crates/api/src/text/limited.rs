//! A limit on what a template writes, which indentation and repetition can make far larger than
//! the request.

use std::io;

use minijinja::{Error, ErrorKind};

/// The limit on a rendered prompt. It leaves room for a body's text, the text of its PDFs, and
/// markup.
const MAX_RENDERED_BYTES: usize = 10 << 20;

#[derive(Default)]
pub struct LimitedText(pub String);

impl LimitedText {
    pub fn push(&mut self, text: &str) -> Result<(), Error> {
        self.0.push_str(text);
        self.check()
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.0.len() <= MAX_RENDERED_BYTES {
            return Ok(());
        }
        let cause = format!("the prompt would have more than {MAX_RENDERED_BYTES} bytes");
        Err(Error::new(ErrorKind::InvalidOperation, cause))
    }
}

impl io::Write for LimitedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A template writes whole strings, so no character is split.
        self.push(&String::from_utf8_lossy(bytes)).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

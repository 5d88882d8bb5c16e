//! Reads the users' files in the forms that people save them in. What cannot be read is named by
//! its line.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

const MAX_BYTES: u64 = 1 << 30;

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.as_bytes()[..offset].iter().filter(|byte| **byte == b'\n').count()
}

/// Reads a file in UTF-8, or in UTF-16 with a byte order mark. Every line of the result ends in
/// `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_BYTES, "it is larger than 1 GiB");
        let bytes = std::fs::read(path)?;
        let (text, _, is_flawed) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // Files that were joined have a byte order mark each.
        let text = text.replace("\n\u{feff}", "\n");
        match text.find(|c| c == '\0' || is_flawed && c == char::REPLACEMENT_CHARACTER) {
            Some(offset) => {
                bail!("line {}: this is not UTF-8; save the file as UTF-8", line_at(&text, offset))
            }
            None => Ok(text),
        }
    };
    read().with_context(|| path.display().to_string())
}

/// Reads JSON objects that stand one after the other or in a list.
pub(crate) fn objects<T>(text: &str, read: impl Fn(&Value) -> Result<T>) -> Result<Vec<T>> {
    let line =
        |rest: &str| format!("line {}", line_at(text, rest.as_ptr().addr() - text.as_ptr().addr()));
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut all = Vec::new();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let Some(value) = values.next().transpose().with_context(|| line(rest))? else {
            return Ok(all);
        };
        let entries =
            if rest.starts_with('[') { serde_json::from_str(value.get())? } else { vec![value] };
        for entry in entries.into_iter().map(RawValue::get) {
            let object = serde_json::from_str(entry).map_err(Into::into);
            all.push(object.and_then(|object| read(&object)).with_context(|| line(entry))?);
        }
    }
}

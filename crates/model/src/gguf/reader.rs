//! Reads a header whose length is not known beforehand, in few reads and within a limit.

use std::fmt::Display;

use crate::files::{Hash, WeightsFile};
use crate::{Error, Result};

/// The limit on a header. One with the largest published vocabulary has about 15 MB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// The size of the first read, which covers most headers that have no vocabulary.
const FIRST_READ_BYTES: u64 = 16 << 10;
/// The most bytes that a read takes beyond those that are known to belong to the header.
const MAX_READ_AHEAD_BYTES: u64 = 4 << 20;

/// A position in a file's header.
///
/// Its reads depend only on the file, so those that one process has kept on disk serve the next.
pub(super) struct Reader<'a> {
    file: &'a WeightsFile,
    pub file_bytes: u64,
    buffer: Vec<u8>,
    /// The offset of the buffer in the file.
    buffer_start: u64,
    /// The number of the buffer's bytes that have been taken.
    taken: usize,
    /// The hash of the bytes before the buffer.
    hasher: blake3::Hasher,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a WeightsFile) -> Result<Self> {
        let (file_bytes, hasher) = (file.length()?, blake3::Hasher::new());
        Ok(Self { file, file_bytes, buffer: Vec::new(), buffer_start: 0, taken: 0, hasher })
    }

    pub fn position(&self) -> u64 {
        self.buffer_start + self.taken as u64
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        Error::file(&self.file.path, cause)
    }

    pub fn damaged(&self, cause: impl Display) -> Error {
        self.refusal(format!("damaged GGUF file: {cause}"))
    }

    /// Returns the next bytes without taking them.
    pub fn peek(&mut self, bytes: u64) -> Result<&[u8]> {
        let end = self.position().saturating_add(bytes);
        if end > self.buffer_start + self.buffer.len() as u64 {
            self.read_up_to(end)?;
        }
        Ok(&self.buffer[self.taken..][..bytes as usize])
    }

    fn read_up_to(&mut self, end: u64) -> Result<()> {
        if end > MAX_HEADER_BYTES {
            return Err(self.damaged(format!("its header exceeds {MAX_HEADER_BYTES} bytes")));
        }
        if end > self.file_bytes {
            return Err(self.refusal(format!(
                "it is cut off within its header, after {} bytes; download it again",
                self.file_bytes
            )));
        }
        let start = self.buffer_start + self.buffer.len() as u64;
        let ahead = end.clamp(FIRST_READ_BYTES, MAX_READ_AHEAD_BYTES);
        let more = self.file.read(start, ((end + ahead).min(self.file_bytes) - start) as usize)?;
        self.hasher.update(self.buffer.drain(..self.taken).as_slice());
        (self.buffer_start, self.taken) = (self.position(), 0);
        self.buffer.extend(more);
        Ok(())
    }

    pub fn take(&mut self, bytes: u64) -> Result<&[u8]> {
        let length = self.peek(bytes)?.len();
        self.taken += length;
        Ok(&self.buffer[self.taken - length..self.taken])
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(*self.take(N as u64)?.first_chunk().unwrap_or(&[0; N]))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a number of `things`, which must be at most `max`.
    pub fn count(&mut self, things: &str, max: u64) -> Result<u64> {
        match self.u64()? {
            count if count <= max => Ok(count),
            count => Err(self.damaged(format!("it has {count} {things}, and the limit is {max}"))),
        }
    }

    /// Reads a key or a tensor's name. Errors repeat it, so it must be printable.
    pub fn name(&mut self) -> Result<String> {
        const MAX_NAME_BYTES: u64 = 1024;
        let bytes = self.count("bytes in a name", MAX_NAME_BYTES)?;
        let name = str::from_utf8(self.take(bytes)?).ok();
        let name = name.filter(|it| !it.is_empty() && !it.contains(char::is_control));
        name.map(String::from).ok_or_else(|| self.damaged("a name in its header is not text"))
    }

    /// Returns the hash of all the bytes that have been taken.
    pub fn hash(&self) -> Hash {
        self.hasher.clone().update(&self.buffer[..self.taken]).finalize().into()
    }
}

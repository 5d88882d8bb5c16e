//! Decodes tokens to text, one token at a time and in whole characters.

use super::Vocabulary;

#[derive(Clone, Default)]
pub struct Decoder {
    /// The first bytes of a character whose last are still to come.
    partial: Vec<u8>,
    started: bool,
}

impl Decoder {
    /// Appends the characters that `id` completes. Bytes that can be part of none become U+FFFD.
    pub fn push(&mut self, vocabulary: &Vocabulary, id: u32, text: &mut String) {
        let mut bytes = vocabulary.bytes(id);
        if !self.started && !bytes.is_empty() && !vocabulary.is_special(id) {
            self.started = true;
            if vocabulary.drops_first_space && text.is_empty() {
                bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
            }
        }
        let mut pending = std::mem::take(&mut self.partial);
        pending.extend_from_slice(bytes);

        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            let Err(error) = str::from_utf8(chunk.invalid()) else { continue };
            if chunks.peek().is_none() && error.error_len().is_none() {
                self.partial = chunk.invalid().to_vec();
            } else {
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
    }

    pub fn is_mid_character(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Ends the text, giving up on an unfinished character.
    pub fn flush(&mut self, text: &mut String) {
        if !std::mem::take(&mut self.partial).is_empty() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

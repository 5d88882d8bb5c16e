//! Keeps text that spells a special token from becoming that token.
//!
//! A [`BREAK`] within the spelling hides it from the template and from the tokenizer's search for
//! added tokens. The encoder then drops the break, and tokenizes the rest as ordinary text.

use aho_corasick::{AhoCorasick, BuildError};
use serde_json::Value;

/// Breaks up the spelling of a special token. It is a noncharacter, which Unicode sets aside for a
/// program's own use.
pub const BREAK: char = '\u{FDD0}';
/// Marks the end of a message that the model is to continue. It is a noncharacter too.
pub const CONTINUATION_MARK: char = '\u{FDD1}';

pub fn broken(token: &str) -> String {
    let (first, rest) = token.split_at(token.ceil_char_boundary(1));
    format!("{first}{BREAK}{rest}")
}

/// Puts a [`BREAK`] into every spelling of a set of tokens.
pub struct Escaper(AhoCorasick);

impl Escaper {
    pub fn new<'a>(tokens: impl Iterator<Item = &'a str>) -> Result<Self, BuildError> {
        AhoCorasick::new(tokens.filter(|token| token.chars().count() > 1)).map(Self)
    }

    pub fn text(&self, text: &str) -> String {
        let found = self.0.find_overlapping_iter(text);
        let mut places: Vec<_> = found.map(|it| text.ceil_char_boundary(it.start() + 1)).collect();
        places.sort_unstable();
        places.dedup();
        let (mut escaped, mut start) = (String::with_capacity(text.len()), 0);
        for end in places.into_iter().chain([text.len()]) {
            escaped.extend((start > 0).then_some(BREAK));
            escaped += &text[start..end].replace([BREAK, CONTINUATION_MARK], "\u{FFFD}");
            start = end;
        }
        escaped
    }

    /// Escapes every string and key.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, member)| (self.text(key), self.json(member))).collect()
            }
            other => other.clone(),
        }
    }
}

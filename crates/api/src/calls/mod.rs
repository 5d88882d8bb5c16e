//! Tool calls: how each family writes them, and how they are read back.

mod format;
mod json;
mod parser;

use std::collections::HashMap;

pub use format::{CallFormat, HARMONY, Tags, UNKNOWN};
pub use json::{StringReader, escaped};
pub use parser::CallParser;

/// How a parameter's value is written, in a format that has tags instead of JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// The value is a string without quotes or escapes.
    Bare,
    BareOrNull,
    Json,
    /// The value is JSON if it parses, and otherwise a bare string.
    Either,
}

/// What the parser of one request's calls must know about the request.
pub struct Calling {
    pub format: &'static CallFormat,
    /// Whether a call counts only at the start of the answer.
    pub only_at_start: bool,
    /// The encoding of each value, by the names of its tool and parameter. Any other value is bare.
    pub spellings: HashMap<(String, String), Spelling>,
    pub earlier_calls: usize,
}

/// The next part of one call.
#[derive(Default)]
pub struct CallDelta {
    pub index: usize,
    /// The call's id and function, which only its first part has.
    pub opening: Option<(String, String)>,
    pub arguments: String,
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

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
    /// A string, without quotes or escapes.
    Bare,
    BareOrNull,
    Json,
    /// JSON if it parses, and otherwise a bare string.
    Either,
}

/// What the reader of one request's calls must know.
pub struct Calling {
    pub format: &'static CallFormat,
    /// Then text after the start is never a call.
    pub only_at_start: bool,
    /// By tool and parameter. Any other is bare.
    pub spellings: HashMap<(String, String), Spelling>,
    pub earlier_calls: usize,
}

/// The next part of one call.
#[derive(Default)]
pub struct CallDelta {
    pub index: usize,
    /// Its id and its function's name, in its first part.
    pub opening: Option<(String, String)>,
    pub arguments: String,
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

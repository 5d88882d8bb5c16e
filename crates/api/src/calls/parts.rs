//! What the parser of tool calls is told about a request, and the parts of calls that it returns.

use std::collections::HashMap;

use super::format::CallFormat;

/// How a parameter's value is written, in a format that has tags instead of JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueEncoding {
    /// The value is a string without quotes or escapes.
    Bare,
    BareOrNull,
    Json,
    /// The value is JSON if it parses, and otherwise a bare string.
    Either,
}

/// What the parser of one request's calls must know about the request.
pub struct CallContext {
    pub format: &'static CallFormat,
    /// Whether a call counts only at the start of the answer.
    pub only_at_start: bool,
    /// The encoding of each value, by the names of its tool and parameter. Any other value is bare.
    pub value_encodings: HashMap<(String, String), ValueEncoding>,
    pub earlier_calls: usize,
}

/// The next part of one call.
#[derive(Default)]
pub struct CallDelta {
    pub index: usize,
    /// The call's id and function, which only its first part has.
    pub header: Option<CallHeader>,
    pub arguments: String,
}

pub struct CallHeader {
    pub id: String,
    /// The name of the function that is called.
    pub name: String,
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

/// Returns the offset from which the end of `text` could be the start of a marker, or else the
/// length of `text`.
pub fn undecided(text: &str, markers: &[&str]) -> usize {
    let longest = markers.iter().map(|marker| marker.len()).max().unwrap_or(0);
    let mut starts =
        (text.len().saturating_sub(longest)..text.len()).filter(|&at| text.is_char_boundary(at));
    starts.find(|&at| markers.iter().any(|it| it.starts_with(&text[at..]))).unwrap_or(text.len())
}

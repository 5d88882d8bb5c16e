//! The error for a schema that cannot be enforced.

use std::fmt;

use serde_json::json;

/// The most characters of a name that an error shows.
const MAX_SHOWN_NAME: usize = 80;

/// A part of a schema that cannot be enforced, with its path.
pub struct SchemaError {
    cause: String,
    /// The names and indices of the path, the innermost first.
    steps: Vec<String>,
}

impl SchemaError {
    pub(super) fn at(keyword: &str, cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), steps: Vec::new() }.within(keyword)
    }

    pub(super) fn within_item(mut self, index: usize) -> Self {
        self.steps.push(format!("[{index}]"));
        self
    }

    pub(super) fn within(mut self, name: &str) -> Self {
        let is_plain = name.chars().all(|it| it.is_alphanumeric() || "_$".contains(it));
        let name: String = name.chars().take(MAX_SHOWN_NAME).collect();
        self.steps.push(if is_plain { format!(".{name}") } else { format!("[{}]", json!(name)) });
        self
    }

    /// Corrects the path for a property whose schema was adjusted as the only case of an `allOf`.
    pub fn in_property(mut self, name: &str) -> Self {
        if !self.steps.ends_with(&["[0]".into(), ".allOf".into()]) {
            return self;
        }
        self.steps.truncate(self.steps.len() - 2);
        self.within(name).within("properties")
    }
}

impl fmt::Display for SchemaError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path: String = self.steps.iter().rev().map(String::as_str).collect();
        write!(formatter, "{}, at ${path}", self.cause)
    }
}

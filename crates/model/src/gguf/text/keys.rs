//! Reads typed values from the metadata, with errors that name the key.

use serde_json::Value;

use crate::gguf::header::Metadata;

/// The most characters of a string from the file that an error repeats.
const QUOTED_CHARACTERS: usize = 60;

/// Each method returns `None` for a missing key, and an error for a value of another type.
#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Metadata);

impl<'a> Keys<'a> {
    pub fn string(self, key: &str) -> Result<Option<&'a str>, String> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>, String> {
        self.typed(key, "a boolean", Value::as_bool)
    }

    pub fn integer(self, key: &str) -> Result<Option<i64>, String> {
        self.typed(key, "an integer", Value::as_i64)
    }

    pub fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.typed(key, "a finite number", Value::as_f64)
    }

    pub fn strings(self, key: &str) -> Result<Option<Vec<&'a str>>, String> {
        self.typed(key, "an array of strings", |value| each(value, Value::as_str))
    }

    pub fn integers(self, key: &str) -> Result<Option<Vec<i64>>, String> {
        self.typed(key, "an array of integers", |value| each(value, Value::as_i64))
    }

    pub fn numbers(self, key: &str) -> Result<Option<Vec<f64>>, String> {
        self.typed(key, "an array of finite numbers", |value| each(value, Value::as_f64))
    }

    fn typed<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let read = |value| read(value).ok_or_else(|| format!("{key} is not {expected}"));
        self.0.get(key).map(read).transpose()
    }
}

fn each<'a, T>(array: &'a Value, read: fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
    array.as_array()?.iter().map(read).collect()
}

pub fn missing(key: &str) -> String {
    format!("{key} is missing")
}

/// Quotes the start of a string from the file, for an error.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

//! Reads JSON files, and checks the settings of a config with errors that name them.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

pub(crate) fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).map_err(|cause| Error::file(path, cause))
}

/// Parses the text of the file at `path`, without the byte order mark that some editors write.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|e| Error::file(path, e))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

/// Deserializes settings. An error names the setting that is wrong.
pub(crate) fn parse<T: DeserializeOwned>(config: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(config).map_err(|error| error.to_string())
}

/// Refuses a setting that is present and is none of `allowed`.
pub(crate) fn only(settings: &Value, name: &str, allowed: &[Value]) -> Result<(), String> {
    match &settings[name] {
        value if value.is_null() || allowed.contains(value) => Ok(()),
        value => Err(format!("{name} is {value}, which is not supported")),
    }
}

/// Checks that a size is from 1 to `max`. Callers choose limits far beyond any real model, which
/// only keep a damaged config from exhausting memory.
pub(crate) fn check_size(name: &str, value: usize, max: usize) -> Result<(), String> {
    if (1..=max).contains(&value) {
        return Ok(());
    }
    Err(format!("{name} must be from 1 to {max}, but is {value}"))
}

pub(crate) fn positive(name: &str, value: f32) -> Result<f32, String> {
    let cause = format!("{name} must be positive, but is {value}");
    (value.is_normal() && value > 0.0).then_some(value).ok_or(cause)
}

pub(crate) fn check_divides(
    part_name: &str,
    part: usize,
    whole_name: &str,
    whole: usize,
) -> Result<(), String> {
    let cause = format!("{part_name} ({part}) does not divide {whole_name} ({whole})");
    whole.is_multiple_of(part).then_some(()).ok_or(cause)
}

/// Joins JSON objects, of which later ones take precedence.
pub(crate) fn merged<const N: usize>(objects: [Value; N]) -> Value {
    let entries = objects.iter().filter_map(Value::as_object).flatten();
    entries.map(|(name, value)| (name, value.clone())).collect()
}

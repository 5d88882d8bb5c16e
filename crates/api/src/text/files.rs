//! The optional settings files that lie beside a checkpoint's tokenizer.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

#[derive(Debug, thiserror::Error)]
#[error("cannot load {}: {cause}", path.display())]
pub struct LoadError {
    path: PathBuf,
    cause: String,
}

impl LoadError {
    pub(super) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string().replace('\n', " ") }
    }
}

pub struct Files<'a> {
    folder: &'a Path,
    tokenizer_config: Map<String, Value>,
    special_tokens_map: Map<String, Value>,
}

impl<'a> Files<'a> {
    pub fn read(folder: &'a Path) -> Result<Self, LoadError> {
        Ok(Self {
            folder,
            tokenizer_config: read_object(&folder.join(TOKENIZER_CONFIG))?,
            special_tokens_map: read_object(&folder.join("special_tokens_map.json"))?,
        })
    }

    /// `bos_token`, `eos_token` and the like, by name, as a template sees them.
    pub fn special_tokens(&self) -> Map<String, Value> {
        let entries = self.special_tokens_map.iter().chain(&self.tokenizer_config);
        entries
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let content = token.get("content").unwrap_or(token).as_str()?;
                Some((name.clone(), content.into()))
            })
            .collect()
    }

    pub fn end_token_ids(&self) -> Result<Vec<u32>, LoadError> {
        for name in ["generation_config.json", "config.json"] {
            let path = self.folder.join(name);
            let ids = match read_object(&path)?.remove("eos_token_id") {
                None | Some(Value::Null) => continue,
                Some(ids @ Value::Array(_)) => ids,
                Some(id) => Value::Array(vec![id]),
            };
            return serde_json::from_value(ids)
                .map_err(|cause| LoadError::new(&path, format_args!("eos_token_id: {cause}")));
        }
        Ok(Vec::new())
    }

    /// The template's source, and the file that it came from.
    pub fn chat_template(&self) -> Result<Option<(PathBuf, String)>, LoadError> {
        let path = self.folder.join("chat_template.jinja");
        if let Some(source) = read_text(&path)? {
            return Ok(Some((path, source)));
        }
        let source = match self.tokenizer_config.get("chat_template") {
            Some(Value::Array(named)) => {
                named.iter().find(|entry| entry["name"] == "default").map(|it| &it["template"])
            }
            single => single,
        };
        let path = self.folder.join(TOKENIZER_CONFIG);
        Ok(source.and_then(Value::as_str).map(|source| (path, source.to_owned())))
    }
}

fn read_text(path: &Path) -> Result<Option<String>, LoadError> {
    match std::fs::read_to_string(path) {
        // Some editors start a file with a byte order mark.
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').into())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(LoadError::new(path, cause)),
    }
}

/// A missing file reads as an empty object.
fn read_object(path: &Path) -> Result<Map<String, Value>, LoadError> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|cause| LoadError::new(path, cause))
}

//! A checkpoint's tokenizer, and the optional settings files that lie beside it.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::defaults::request_defaults;
use super::{EncoderShape, ImageProcessor, deepseek, tiktoken};
use crate::request::RequestDefaults;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const DEFAULT_TEMPLATE: &str = "default";

/// The reason why one of a checkpoint's text files cannot be loaded.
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

/// A chat template, with the file that errors name and the variables that it needs.
pub struct TemplateSource {
    pub path: PathBuf,
    pub source: String,
    pub globals: Map<String, Value>,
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

    /// Loads the tokenizer, and returns it with the file that it came from.
    pub fn tokenizer(&self) -> Result<(PathBuf, Tokenizer), LoadError> {
        let (usual, ranks) = (self.folder.join("tokenizer.json"), self.folder.join(tiktoken::FILE));
        let class = self.tokenizer_config.get("tokenizer_class");
        let has_only_ranks = !usual.exists() && class.is_some_and(|class| class == tiktoken::CLASS);
        let (tokenizer, path) = match read_text(&ranks)?.filter(|_| has_only_ranks) {
            Some(text) => (tiktoken::tokenizer(&text, &self.tokenizer_config), ranks),
            None => (Tokenizer::from_file(&usual), usual),
        };
        tokenizer.map_err(|cause| LoadError::new(&path, cause)).map(|tokenizer| (path, tokenizer))
    }

    pub fn defaults(&self) -> Result<RequestDefaults, LoadError> {
        let path = self.folder.join("generation_config.json");
        let fields =
            request_defaults(&read_object(&path)?).map_err(|cause| LoadError::new(&path, cause))?;
        RequestDefaults::read(&fields).map_err(|cause| LoadError::new(&path, cause))
    }

    /// Loads the image processor. transformers has moved its settings into the processor's file.
    pub fn image_processor(
        &self,
        shape: EncoderShape,
        placeholder: String,
    ) -> Result<ImageProcessor, LoadError> {
        let [newer, older] =
            ["processor_config.json", "preprocessor_config.json"].map(|it| self.folder.join(it));
        let (settings, path) = match read_object(&newer)?.remove("image_processor") {
            Some(settings) => (settings, newer),
            None if older.exists() => (read_object(&older)?.into(), older),
            None => return Err(LoadError::new(&older, "it is missing, and images need it")),
        };
        ImageProcessor::new(settings, shape, placeholder).map_err(|it| LoadError::new(&path, it))
    }

    /// Returns `bos_token`, `eos_token` and the like, by name, as a template sees them.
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
            let config = Value::from(read_object(&path)?);
            let places = [&config["eos_token_id"], &config["text_config"]["eos_token_id"]];
            let ids = match places.into_iter().find(|ids| !ids.is_null()).cloned() {
                None => continue,
                Some(ids @ Value::Array(_)) => ids,
                Some(id) => Value::Array(vec![id]),
            };
            return serde_json::from_value(ids)
                .map_err(|cause| LoadError::new(&path, format_args!("eos_token_id: {cause}")));
        }
        Ok(Vec::new())
    }

    /// Returns the template with this name. A model whose maker ships none may have a built-in one.
    pub fn chat_template(&self, name: &str) -> Result<Option<TemplateSource>, LoadError> {
        if let Some((path, source)) = self.shipped_template(name)? {
            return Ok(Some(TemplateSource { path, source, globals: Map::new() }));
        }
        if name != DEFAULT_TEMPLATE {
            return Ok(None);
        }
        let config = read_object(&self.folder.join("config.json"))?;
        let model_type = config.get("model_type").and_then(Value::as_str);
        let Some(built_in) = model_type.and_then(deepseek::built_in) else { return Ok(None) };
        let path = self.folder.join(built_in.script);
        let globals = built_in.globals(read_text(&path)?.as_deref().unwrap_or_default());
        Ok(Some(TemplateSource { path, source: built_in.source.into(), globals }))
    }

    /// Returns the source of the checkpoint's own template, and the file that it came from.
    fn shipped_template(&self, name: &str) -> Result<Option<(PathBuf, String)>, LoadError> {
        let usual = self.folder.join("chat_template.jinja");
        if usual.exists() {
            let other = self.folder.join(format!("additional_chat_templates/{name}.jinja"));
            let path = if name == DEFAULT_TEMPLATE { usual } else { other };
            return Ok(read_text(&path)?.map(|source| (path, source)));
        }
        let processors = self.folder.join("chat_template.json");
        let path =
            if processors.exists() { processors } else { self.folder.join(TOKENIZER_CONFIG) };
        let settings = read_object(&path)?;
        let source = match settings.get("chat_template") {
            Some(Value::Array(named)) => {
                named.iter().find(|entry| entry["name"] == name).map(|it| &it["template"])
            }
            single => single.filter(|_| name == DEFAULT_TEMPLATE),
        };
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

/// Reads a JSON object. A missing file reads as an empty object.
fn read_object(path: &Path) -> Result<Map<String, Value>, LoadError> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|cause| LoadError::new(path, cause))
}

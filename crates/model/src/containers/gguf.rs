//! A GGUF file, or the parts of a split one, whose header yields the config and the tokenizer.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::container::{Container, Opening};
use super::place::Place;
use super::text_folder::TextFolder;
use crate::config::parse_json;
use crate::files::{Hash, WeightsFile};
use crate::folder::CONFIG_FILE;
use crate::gguf::architectures::GgufLayout;
use crate::gguf::{Header, Purpose, architectures, part_names, text_files};
use crate::sources::TensorSource;
use crate::{Error, Result};

/// The character between the commit and the file's digest in the pin of a model on the hub.
pub(super) const PIN_SEPARATOR: char = '-';
const PIN_DIGITS: usize = 16;
/// A setting of the config whose only job is to stop releases that know no GGUF, with an error that
/// names it. Their expert nodes would otherwise accept shards that they cannot read.
const FENCE: &str = "quantization_config";

fn has_layout(config: &Value) -> bool {
    !matches!(GgufLayout::of(config), Ok(None))
}

/// Returns whether a config was made from a GGUF file. A node that lacks the file cannot tell by
/// the path, since a folder may be named like a file, and a file may have no extension.
pub(crate) fn is_from_gguf(config: &str) -> bool {
    serde_json::from_str::<Value>(config).is_ok_and(|config| has_layout(&config))
}

/// Removes the setting that is there for earlier releases, if a config was made from a GGUF file.
pub(crate) fn without_fence(mut config: Value) -> Value {
    if has_layout(&config)
        && let Some(settings) = config.as_object_mut()
    {
        settings.shift_remove(FENCE);
    }
    config
}

pub(super) struct Gguf {
    place: Place,
    /// The names of the model's files in the place, in order. There is at least one.
    parts: Vec<String>,
}

impl Gguf {
    pub fn new(place: Place, first: &str) -> Result<Self> {
        let parts = part_names(first).map_err(|it| Error::file(&place.folder.join(first), it))?;
        Ok(Self { place, parts })
    }

    /// Reads the headers. What is fetched of them stays on disk, since they are read several times.
    fn header(&self, purpose: Purpose) -> Result<(Header, Hash)> {
        let files = self.file_names()?.into_iter().map(|name| self.place.file(&name, true));
        Header::read(files.collect(), purpose)
    }

    fn refusal(&self, cause: String) -> Error {
        Error::file(&self.config_path(), cause)
    }
}

impl Container for Gguf {
    fn place(&self) -> &Place {
        &self.place
    }

    fn source(&self) -> String {
        match &self.place.hub {
            Some(snapshot) => format!("{}:{}", snapshot.id, self.parts[0]),
            None => self.config_path().display().to_string(),
        }
    }

    fn config_path(&self) -> PathBuf {
        self.place.folder.join(&self.parts[0])
    }

    fn config(&self) -> Result<String> {
        let (header, _) = self.header(Purpose::Description)?;
        let mut config = architectures::config(&header).map_err(|cause| self.refusal(cause))?;
        config[FENCE] = json!({"quant_method": "gguf"});
        Ok(config.to_string())
    }

    /// The fingerprint covers the headers in place of the config, which another release may write
    /// differently. A commit alone would not do, since it has many quantizations of a model.
    fn pin(&self, _config: &str) -> Result<String> {
        let (header, hash) = self.header(Purpose::Tensors)?;
        let Some(snapshot) = &self.place.hub else { return header.index.fingerprint(&hash) };
        let file = blake3::hash(self.parts[0].as_bytes()).to_hex();
        Ok(format!("{}{PIN_SEPARATOR}{}", snapshot.commit, &file[..PIN_DIGITS]))
    }

    fn text_files(&self, config: &str) -> Result<TextFolder> {
        let files = text_files(&self.header(Purpose::Description)?.0.metadata);
        let files = files.map_err(|cause| self.refusal(cause))?;
        let files = files.iter().map(|(name, bytes)| (*name, &bytes[..]));
        TextFolder::generated(&files.chain([(CONFIG_FILE, config.as_bytes())]).collect::<Vec<_>>())
    }

    fn is_on_disk(&self) -> bool {
        self.parts.iter().all(|name| self.place.folder.join(name).exists())
    }

    fn file_names(&self) -> Result<Vec<String>> {
        let is_missing = |name| self.place.hub.is_none() && !self.place.folder.join(name).exists();
        let cause = match (self.parts.iter().position(is_missing), self.parts.len()) {
            (None, _) => return Ok(self.parts.clone()),
            (Some(_), 1) => "this machine has no such file".into(),
            (Some(at), count) => {
                format!("part {} of {count} is missing: {}", at + 1, self.parts[at])
            }
        };
        Err(Error::model(&self.source(), cause))
    }

    fn file_bytes(&self, file: &WeightsFile) -> Result<u64> {
        file.length()
    }

    fn open(&self, opening: Opening) -> Result<Box<dyn TensorSource>> {
        // The parts' numbers have leading zeros, so the order of their names is theirs.
        let files = opening.files.values().cloned().collect();
        let (header, hash) = Header::read(files, Purpose::Tensors)?;
        opening.check_fingerprint(&self.source(), || header.index.fingerprint(&hash))?;
        let config = parse_json(opening.config, &self.config_path())?;
        architectures::source(header, &config).map_err(|cause| self.refusal(cause))
    }
}

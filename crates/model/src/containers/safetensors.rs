//! A checkpoint as transformers saves it: a config, safetensors files and the tokenizer's files.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::container::{Container, Opening};
use super::place::Place;
use super::text_folder::TextFolder;
use crate::config::{parse_json, read_json, read_text};
use crate::files::{WeightsFile, index_folder, index_safetensors, safetensors_bytes};
use crate::folder::{CONFIG_FILE, files_in};
use crate::sources::{CompressedSource, PlainSource, TensorSource};
use crate::{Compression, Error, Result};

const QUANTIZATION: &str = "quantization_config";
/// The file in which NVIDIA's Model Optimizer describes its quantization.
const MODELOPT_FILE: &str = "hf_quant_config.json";

pub(super) struct Safetensors(pub Place);

/// Reads a `config.json`, and adds the quantization that a file beside it describes. `obtain` is
/// called before that file is looked for.
pub(crate) fn read_config(path: &Path, obtain: impl FnOnce() -> Result<()>) -> Result<String> {
    let text = read_text(path)?;
    let mut config: Value = parse_json(&text, path)?;
    if !config.is_object() || !config[QUANTIZATION].is_null() {
        return Ok(text);
    }
    obtain()?;
    let beside = path.with_file_name(MODELOPT_FILE);
    let settings: Value = if beside.exists() { read_json(&beside)? } else { Value::Null };
    if settings["quantization"]["quant_algo"].is_null() {
        return Ok(text);
    }
    config[QUANTIZATION] =
        json!({"quant_method": "modelopt", "quantization": settings["quantization"]});
    Ok(config.to_string())
}

impl Container for Safetensors {
    fn place(&self) -> &Place {
        &self.0
    }

    fn source(&self) -> String {
        self.0.hub.as_ref().map_or_else(|| self.0.folder.display().to_string(), |it| it.id.clone())
    }

    fn config_path(&self) -> PathBuf {
        self.0.folder.join(CONFIG_FILE)
    }

    fn config(&self) -> Result<String> {
        let obtain = || self.0.hub.iter().try_for_each(|it| it.obtain_optional(MODELOPT_FILE));
        read_config(&self.config_path(), obtain)
    }

    fn pin(&self, config: &str) -> Result<String> {
        match &self.0.hub {
            Some(snapshot) => Ok(snapshot.commit.clone()),
            None => index_folder(&self.0.folder)?.fingerprint(config.as_bytes()),
        }
    }

    fn text_files(&self, _config: &str) -> Result<TextFolder> {
        self.0.hub.iter().try_for_each(|snapshot| snapshot.obtain_text_files())?;
        Ok(TextFolder::existing(self.0.folder.clone()))
    }

    fn is_on_disk(&self) -> bool {
        let folder = &self.0.folder;
        files_in(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
    }

    fn file_names(&self) -> Result<Vec<String>> {
        let names = match &self.0.hub {
            Some(snapshot) => snapshot.safetensors_files()?,
            None if self.0.folder.is_dir() => files_in(&self.0.folder)?,
            None => return Err(Error::model(&self.source(), "this machine has no such folder")),
        };
        Ok(names.into_iter().collect())
    }

    fn file_bytes(&self, file: &WeightsFile) -> Result<u64> {
        safetensors_bytes(file)
    }

    fn open(&self, opening: Opening) -> Result<Box<dyn TensorSource>> {
        let index = index_safetensors(opening.files.values().cloned())?;
        let source = self.source();
        opening.check_fingerprint(&source, || index.fingerprint(self.config()?.as_bytes()))?;
        match Compression::of(&parse_json(opening.config, &self.config_path())?).ok().flatten() {
            None => {
                let index = index.renamed(|name| opening.formats.spelling.in_spec(name));
                Ok(Box::new(PlainSource { index, formats: opening.formats }))
            }
            Some(compression) if compression.digest == index.checksums_digest()? => {
                Ok(Box::new(CompressedSource { index }))
            }
            Some(_) => {
                let cause = "its weights files are not those that its config was made with";
                Err(Error::model(&source, cause))
            }
        }
    }
}

//! A folder with a model's tokenizer and chat template.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::config::parse_json;
use crate::hub::{OPTIONAL_TEXT_FILES, TOKENIZER_FILES};
use crate::{Error, Result};

/// A folder in memory. Containers have it even if their root, and so `/tmp`, is read-only.
const MEMORY_FOLDER: &str = "/dev/shm";

/// The folder of a model's text files. If they were generated, they last only as long as this.
pub struct TextFolder {
    path: PathBuf,
    _generated: Option<TempDir>,
}

impl TextFolder {
    pub(crate) fn existing(path: PathBuf) -> Self {
        Self { path, _generated: None }
    }

    /// Writes files to a temporary folder.
    pub(crate) fn generated(files: &[(&str, &[u8])]) -> Result<Self> {
        let write_in = |parent: &Path| {
            let folder = tempfile::Builder::new().prefix("trackyard-text-").tempdir_in(parent)?;
            for (name, bytes) in files {
                let path = folder.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
                std::fs::write(path, bytes)?;
            }
            std::io::Result::Ok(Self { path: folder.path().into(), _generated: Some(folder) })
        };
        let usual = std::env::temp_dir();
        write_in(&usual).or_else(|cause| {
            let cause = format!("cannot write the tokenizer here: {cause}; set TMPDIR");
            write_in(MEMORY_FOLDER.as_ref()).map_err(|_| Error::file(&usual, cause))
        })
    }

    /// Returns each token's id, if `tokenizer.json` lists them.
    fn token_ids(&self) -> Result<Option<Map<String, Value>>> {
        let path = self.path.join("tokenizer.json");
        if !path.exists() {
            return Ok(None);
        }
        let text = std::fs::read_to_string(&path).map_err(|cause| Error::file(&path, cause))?;
        let tokenizer: Value = parse_json(&text, &path)?;
        Ok(tokenizer["model"]["vocab"].as_object().cloned())
    }

    /// Returns whether two tokenizers are known to differ by more than a few added tokens.
    pub(crate) fn has_other_tokens_than(&self, other: &Self) -> Result<bool> {
        let (Some(own), Some(other)) = (self.token_ids()?, other.token_ids()?) else {
            return Ok(false);
        };
        let shared = own.iter().filter(|(token, id)| other.get(*token) == Some(id)).count();
        Ok(shared * 10 < own.len().max(other.len()) * 9)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the path of each tokenizer and template file that exists, and its relative name.
    pub fn files(&self) -> Vec<(PathBuf, &'static str)> {
        let names = OPTIONAL_TEXT_FILES.into_iter().chain(TOKENIZER_FILES);
        names.map(|name| (self.path.join(name), name)).filter(|(path, _)| path.exists()).collect()
    }
}

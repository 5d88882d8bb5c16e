use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("tensor {name}: {cause}")]
    Tensor { name: String, cause: String },
    #[error("model {model}: {cause}")]
    Source { model: String, cause: String },
    #[error("adapter {adapter}: {cause}")]
    Adapter { adapter: String, cause: String },
    #[error("{0}")]
    Group(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn tensor(name: &str, cause: impl Display) -> Self {
        Self::Tensor { name: name.into(), cause: cause.to_string() }
    }

    pub(crate) fn missing(tensor: &str) -> Self {
        Self::tensor(tensor, "it is missing from the checkpoint")
    }

    pub(crate) fn model(model: &str, cause: impl Display) -> Self {
        Self::Source { model: model.into(), cause: cause.to_string() }
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).map_err(|cause| Error::file(path, cause))
}

/// Some editors start a file with a byte order mark.
pub(crate) fn parse_json<T: serde::de::DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|e| Error::file(path, e))
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

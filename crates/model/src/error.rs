use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("tensor {name}: {cause}")]
    Tensor { name: String, cause: String },
    #[error("model {model}: {cause}")]
    Source { model: String, cause: String },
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

    pub(crate) fn model(model: &str, cause: impl Display) -> Self {
        Self::Source { model: model.into(), cause: cause.to_string() }
    }
}

/// Reads a JSON file. Some editors start one with a byte order mark.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::file(path, cause))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|e| Error::file(path, e))
}

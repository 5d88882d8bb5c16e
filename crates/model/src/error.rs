//! The crate's errors, each of which names the file, tensor, model or adapter at fault.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::Slice;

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
    /// The model cannot be split over a track group of the requested size.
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

    /// Blames the tensors of several slices, for a failure that any of them may have caused.
    pub(crate) fn tensors<'a>(
        slices: impl IntoIterator<Item = &'a Slice>,
        cause: impl Display,
    ) -> Self {
        let mut names: Vec<_> = slices.into_iter().map(|slice| slice.tensor.as_str()).collect();
        names.dedup();
        Self::tensor(&names.join(" or "), cause)
    }

    pub(crate) fn missing(tensor: &str) -> Self {
        Self::tensor(tensor, "it is missing from the checkpoint")
    }

    pub(crate) fn unused(tensor: &str) -> Self {
        Self::tensor(tensor, "the checkpoint has it, but its config has no use for it")
    }

    pub(crate) fn model(model: &str, cause: impl Display) -> Self {
        Self::Source { model: model.into(), cause: cause.to_string() }
    }
}

//! Parses the headers of GGUF files.

use serde_json::{Map, Value};

use crate::files::TensorIndex;

/// A file's keys and values. Integers, floats, booleans, strings and arrays are their JSON kinds.
pub(crate) type Metadata = Map<String, Value>;

/// The headers of all parts of a model.
pub(crate) struct Header {
    pub metadata: Metadata,
    /// The tensors by their GGUF names. Shapes have the outermost dimension first, as in PyTorch.
    pub index: TensorIndex,
}

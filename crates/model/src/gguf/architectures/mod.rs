//! Maps llama.cpp's architectures to our families.

use serde_json::Value;

use super::header::Header;
use crate::sources::TensorSource;

/// Makes the `config.json` of a model. It has all that a spec needs, each tensor's type included.
pub(crate) fn config(_header: &Header) -> Result<Value, String> {
    Err("no architecture is supported yet".into())
}

/// Returns the source of the tensors that the spec of [`config`] names.
pub(crate) fn source(_header: Header, _config: &Value) -> Result<Box<dyn TensorSource>, String> {
    Err("no architecture is supported yet".into())
}

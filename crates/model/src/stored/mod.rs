//! The formats in which checkpoints store tensors, one in each file.
//!
//! The format belongs to the tensor, not to the model: a `quantization_config` only says which
//! formats may occur. To add a format, implement [`StoredFormat`] and [`StoredTensor`] in a new
//! file, and list it in [`QUANTIZED_FORMATS`].

mod coded;
mod floats;
mod format;
mod fp8;
pub(crate) mod mxfp4;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::coded::CodedTensor;
pub(crate) use self::floats::{FloatTensor, float_type, to_floats};
pub(crate) use self::format::StoredTensor;
use self::format::{Declared, StoredFormat};
use crate::files::TensorIndex;
use crate::{Result, Slice};

/// Each function reads a `quantization_config`, and returns its format if the config declares it.
const QUANTIZED_FORMATS: &[fn(&Value) -> Declared] = &[mxfp4::declared, fp8::declared];

/// The quantized formats that a checkpoint's tensors may have. Any tensor may also be floats.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredFormats(Vec<Arc<dyn StoredFormat>>);

impl StoredFormats {
    /// Reads a `quantization_config`, which is null for a checkpoint of floats.
    ///
    /// Several formats may share a `quant_method`, so one format's refusal counts only if no other
    /// accepts the config.
    pub fn declared_by(settings: &Value) -> Result<Self, String> {
        if settings.is_null() {
            return Ok(Self::default());
        }
        let answers = || QUANTIZED_FORMATS.iter().map(|declared| declared(settings));
        let formats: Vec<_> = answers().flatten().flatten().collect();
        if formats.is_empty() {
            let unknown = || format!("quant_method {} is not supported", settings["quant_method"]);
            return Err(answers().find_map(Result::err).unwrap_or_else(unknown));
        }
        Ok(Self(formats))
    }

    /// Recognises the format of the tensor that `slice` is cut from, and checks its type and shape.
    pub fn find<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        match self.0.iter().find(|format| format.recognises(index, &slice.tensor)) {
            Some(format) => format.open(index, slice),
            None => Ok(Box::new(FloatTensor::open(index, slice)?)),
        }
    }
}

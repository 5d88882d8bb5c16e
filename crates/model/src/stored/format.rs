//! The two traits that a stored format implements.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::Tensor;

use crate::digest::ExtentBytes;
use crate::files::{Extent, TensorIndex};
use crate::{Result, Slice};

/// A format's answer to a `quantization_config`: the format with its settings, `None` for a config
/// that is about other formats, or the reason why its settings are not supported.
pub(super) type Declared = Result<Option<Arc<dyn StoredFormat>>, String>;

/// A quantized format, with the settings that a checkpoint's config gives it.
pub(super) trait StoredFormat: Debug + Send + Sync {
    /// Returns whether the tensor that the model calls `name` is stored in this format. The files
    /// may hold it under other names.
    fn recognises(&self, index: &TensorIndex, name: &str) -> bool;

    /// Finds the values and scales of the tensor that `slice` is cut from, and checks their types
    /// and shapes. It reads no weights.
    fn open<'a>(&self, index: &'a TensorIndex, slice: &Slice)
    -> Result<Box<dyn StoredTensor + 'a>>;
}

/// One tensor in its stored format, seen as rows. In a tensor that stacks several matrices, rows
/// are counted through all of them.
pub(crate) trait StoredTensor {
    /// Returns the byte ranges that hold these rows, with their scales.
    ///
    /// Digests cover each range separately and clusters have recorded them, so a format's ranges
    /// must not change between releases.
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>>;

    /// Takes the bytes of the rows' [`StoredTensor::extents`], in order, and returns those rows.
    /// A format that the kernels have should return its codes, so that they are not rounded again.
    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor>;
}

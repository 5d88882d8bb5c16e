//! The two traits that a stored format implements, and the rule that assigns one.

use std::fmt::Debug;
use std::ops::Range;

use trackyard_kernels::{Tensor, WeightFormat};

use super::modules::{Modules, Pattern};
use crate::digest::ExtentBytes;
use crate::files::{Extent, TensorIndex};
use crate::{Error, Result, Slice};

/// The end of the name of a module's weight.
pub(super) const WEIGHT: &str = ".weight";
/// What to do about values that no format in memory holds exactly.
pub(crate) const ADVICE: &str = "pass --weights bf16, q8 or q4 to round the model again";

pub(super) fn module_of(tensor: &str) -> &str {
    tensor.strip_suffix(WEIGHT).unwrap_or(tensor)
}

/// Some modules, and the format that a config gives them.
#[derive(Debug)]
pub(super) struct Rule {
    pub modules: Modules,
    /// The format, or `None` for modules that stay floats.
    pub format: Option<Box<dyn StoredFormat>>,
}

impl Rule {
    pub fn new(
        modules: impl IntoIterator<Item = Pattern>,
        format: impl StoredFormat + 'static,
    ) -> Result<Self, String> {
        Ok(Self { modules: Modules::new(modules)?, format: Some(Box::new(format)) })
    }

    pub fn for_all(format: impl StoredFormat + 'static) -> Result<Self, String> {
        Self::new([Pattern::any()], format)
    }

    pub fn sparing(modules: impl IntoIterator<Item = Pattern>) -> Result<Self, String> {
        Ok(Self { modules: Modules::new(modules)?, format: None })
    }
}

/// A quantized format, with the settings that a checkpoint's config gives it.
pub(super) trait StoredFormat: Debug + Send + Sync {
    /// Returns the name of a tensor that every module in this format has, after the module's own.
    /// Only a format whose values stay exact in memory needs one.
    fn marker(&self) -> Option<&'static str> {
        None
    }

    /// Returns the format in memory that keeps the values of a matrix with so many columns, or
    /// `None` if they count as floats. It fails if they should be kept but cannot be.
    fn exact_format(&self, _columns: usize) -> Result<Option<WeightFormat>, String> {
        Ok(None)
    }

    /// Returns whether the tensor that the model calls `name` is stored in this format. The files
    /// may hold it under other names.
    fn recognises(&self, index: &TensorIndex, name: &str) -> bool;

    /// Finds the values and scales of the tensor that `slice` is cut from, and checks their types
    /// and shapes. It reads no weights.
    fn open<'a>(&self, index: &'a TensorIndex, slice: &Slice)
    -> Result<Box<dyn StoredTensor + 'a>>;
}

/// The reason why some modules cannot be read. It refuses only a model that uses one of them, and
/// not, say, one whose layers for multi-token prediction are among them.
#[derive(Debug)]
pub(super) struct Unsupported(pub String);

impl StoredFormat for Unsupported {
    fn exact_format(&self, _: usize) -> Result<Option<WeightFormat>, String> {
        Err(self.0.clone())
    }

    fn recognises(&self, _: &TensorIndex, _: &str) -> bool {
        false
    }

    fn open<'a>(&self, _: &'a TensorIndex, slice: &Slice) -> Result<Box<dyn StoredTensor + 'a>> {
        Err(Error::tensor(&slice.tensor, &self.0))
    }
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

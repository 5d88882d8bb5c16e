//! A weight matrix, as slices of a checkpoint's tensors and a format in memory.

use std::ops::Range;

use trackyard_kernels::{BLOCK, MatrixShape, WeightFormat};

use crate::Slice;

/// Slices stacked into one matrix.
#[derive(Clone, Debug)]
pub struct MatrixSpec {
    pub parts: Vec<Slice>,
    /// The format of every part that does not keep a format of its own.
    pub format: WeightFormat,
    /// Whether each part multiplies its own head of the input, instead of all of the input.
    pub is_by_head: bool,
}

impl MatrixSpec {
    pub(crate) fn new(slice: Slice, format: WeightFormat) -> Self {
        Self::stacked(vec![slice], format)
    }

    pub(crate) fn stacked(parts: Vec<Slice>, format: WeightFormat) -> Self {
        Self { parts, format, is_by_head: false }
    }

    /// Divides the matrix into runs of parts with one format, which a device holds apart. Most
    /// matrices have one, but a GGUF file often gives the values more bits than the queries.
    pub fn segments(&self) -> Vec<Self> {
        let format = |part: &Slice| part.kept_format.unwrap_or(self.format);
        let runs = self.parts.chunk_by(|a, b| format(a) == format(b));
        runs.map(|run| Self { parts: run.into(), format: format(&run[0]), ..*self }).collect()
    }

    pub(crate) fn shape(&self) -> MatrixShape {
        let alignment = if self.is_by_head { BLOCK } else { 1 };
        MatrixShape {
            rows: self.parts.iter().map(|part| part.outputs().next_multiple_of(alignment)).sum(),
            columns: self.parts.first().map_or(0, Slice::inputs),
            format: self.format,
            has_bias: self.parts.iter().any(|part| part.bias.is_some()),
        }
    }

    /// Returns the slices that hold these outputs, as far as the matrix has them.
    pub(crate) fn outputs(&self, wanted: Range<usize>) -> Vec<Slice> {
        let mut first = 0;
        let cut = |part: &Slice| {
            let [start, end] =
                [wanted.start, wanted.end].map(|at| at.saturating_sub(first).min(part.outputs()));
            first += part.outputs();
            (start < end).then(|| part.with_outputs(start..end))
        };
        self.parts.iter().filter_map(cut).collect()
    }
}

//! The part of a checkpoint's tensor that makes one matrix or vector.

use std::ops::Range;

/// A rectangle of a tensor, whose last dimension is its columns and whose others are its rows.
#[derive(Clone, Debug, Hash)]
pub struct Slice {
    pub tensor: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Whether a column is an output, instead of a row.
    pub transposed: bool,
}

fn within(outer: &Range<usize>, inner: Range<usize>) -> Range<usize> {
    outer.start + inner.start..outer.start + inner.end
}

impl Slice {
    pub(crate) fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        let (columns, rows) =
            (shape.last().copied().unwrap_or(1), shape.iter().rev().skip(1).product());
        Self {
            tensor: tensor.into(),
            shape: shape.into(),
            rows: 0..rows,
            columns: 0..columns,
            transposed: false,
        }
    }

    /// Part `index` of those that have `rows` rows each.
    pub(crate) fn part(&self, index: usize, rows: usize) -> Self {
        Self { rows: index * rows..(index + 1) * rows, ..self.clone() }
    }

    pub(crate) fn transposed(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    pub(crate) fn with_outputs(&self, outputs: Range<usize>) -> Self {
        match self.transposed {
            false => Self { rows: within(&self.rows, outputs), ..self.clone() },
            true => Self { columns: within(&self.columns, outputs), ..self.clone() },
        }
    }

    pub(crate) fn with_inputs(&self, inputs: Range<usize>) -> Self {
        self.transposed().with_outputs(inputs).transposed()
    }

    pub fn outputs(&self) -> usize {
        if self.transposed { self.columns.len() } else { self.rows.len() }
    }

    pub fn inputs(&self) -> usize {
        if self.transposed { self.rows.len() } else { self.columns.len() }
    }

    pub(crate) fn stored_columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// From the bytes of whole stored rows, of elements of `N` bytes, to one row for each output.
    pub(crate) fn arrange<const N: usize>(&self, stored: Vec<u8>) -> Vec<u8> {
        /// Rows at a time, so that a column's reads stay in the cache for its neighbours.
        const BAND: usize = 32;
        let stride = self.stored_columns();
        if !self.transposed && self.columns.len() == stride {
            return stored;
        }
        let rows: Vec<_> = stored
            .as_chunks::<N>()
            .0
            .chunks(stride)
            .map(|row| &row[self.columns.clone()])
            .collect();
        if !self.transposed {
            return rows.concat().into_flattened();
        }
        let mut out = vec![[0; N]; rows.len() * self.columns.len()];
        for (band, first) in rows.chunks(BAND).zip((0..).step_by(BAND)) {
            for (column, out) in out.chunks_mut(rows.len()).enumerate() {
                out[first..].iter_mut().zip(band).for_each(|(out, row)| *out = row[column]);
            }
        }
        out.into_flattened()
    }
}

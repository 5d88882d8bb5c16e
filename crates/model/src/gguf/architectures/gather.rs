//! Gathers a slice from its place in a file. Whole rows and whole blocks move with their codes.

use std::ops::Range;

use trackyard_kernels::{Error, Result, Tensor, WeightFormat};

use super::place::Place;
use crate::Slice;
use crate::digest::ExtentBytes;
use crate::files::{Extent, Location};
use crate::ggml::GgmlType;
use crate::stored::{ADVICE, StoredTensor};

/// The rows and columns that a slice takes from a tensor of the file.
#[derive(Clone, Copy)]
pub(super) struct Cut<'a> {
    pub slice: &'a Slice,
    pub place: &'a Place,
    pub dtype: GgmlType,
}

/// The part of each row that a slice takes.
enum Columns {
    All,
    /// Whole blocks, by their indices. A float is a block by itself.
    Blocks(Vec<usize>),
    /// Single weights, which can be taken only from decoded rows.
    Weights(Vec<usize>),
}

impl Cut<'_> {
    /// Returns whether the file's rows are the slice's inputs.
    fn needs_transposing(self) -> bool {
        self.place.is_transposed != self.slice.is_transposed()
    }

    fn block_length(self) -> usize {
        let mut lengths = (0..=10).map(|power| 1 << power);
        let whole_row = self.place.stored_columns();
        lengths.find(|length| self.dtype.row_bytes(*length).is_some()).unwrap_or(whole_row)
    }

    /// Returns the original's indices along the file's rows, and those along its columns.
    fn original_indices(self) -> [Vec<usize>; 2] {
        let mut grid = self.slice.grid();
        grid.rotate_left(self.place.is_transposed.into());
        grid
    }

    fn rows(self) -> Vec<usize> {
        let [rows, _] = self.original_indices();
        rows.into_iter().map(&self.place.rows).collect()
    }

    fn columns(self) -> Columns {
        let (slice, stored) = (self.slice, self.place.stored_columns());
        let count = if self.needs_transposing() { slice.outputs() } else { slice.inputs() };
        if self.place.columns.is_none() && count == stored && !slice.has_picked_inputs() {
            return Columns::All;
        }
        let [_, columns] = self.original_indices();
        let moved = |column| self.place.columns.as_ref().map_or(column, |moved| moved(column));
        // The remainder drops the earlier matrices of a stack whose rows have become columns.
        let columns: Vec<_> = columns.into_iter().map(|column| moved(column) % stored).collect();
        let length = self.block_length();
        let block = |run: &[usize]| {
            let index = run[0] / length;
            run.iter().copied().eq(index * length..(index + 1) * length).then_some(index)
        };
        match columns.chunks(length).map(block).collect() {
            Some(blocks) => Columns::Blocks(blocks),
            None => Columns::Weights(columns),
        }
    }

    /// Returns the format in which the slice keeps its quantized values, or why it cannot. Floats
    /// have none. Nor has a transposed slice, since no kernel multiplies across blocks.
    pub fn exact_format(self) -> std::result::Result<Option<WeightFormat>, String> {
        let format = self.dtype.exact_format().filter(|_| !self.needs_transposing());
        if format.is_some() && matches!(self.columns(), Columns::Weights(_)) {
            let (inputs, name, length) =
                (self.slice.inputs(), self.dtype.name(), self.block_length());
            let cause =
                format!("{inputs} of its columns cannot be cut from {name}'s blocks of {length}");
            return Err(format!("{cause}; {ADVICE}"));
        }
        Ok(format)
    }
}

/// A slice, presented as a tensor of its own with a row for each output.
pub(super) struct Gathered<'a> {
    pub slice: &'a Slice,
    pub place: Place,
    pub location: &'a Location,
    pub dtype: GgmlType,
    pub row_bytes: usize,
}

/// Returns the shortest run that has all these rows.
fn cover(rows: &[usize]) -> Range<usize> {
    rows.iter().min().map_or(0, |first| *first)..rows.iter().max().map_or(0, |last| last + 1)
}

/// Joins some items of `length` elements each, by their indices.
fn pick<T: Copy>(all: &[T], length: usize, indices: &[usize], out: &mut Vec<T>) -> Result<()> {
    for index in indices {
        let item = all.get(index * length..(index + 1) * length);
        out.extend(item.ok_or_else(|| Error::Encoding("it is smaller than its shape".into()))?);
    }
    Ok(())
}

/// Picks the same items from each row of `row_length` elements.
fn pick_in_rows<T: Copy>(
    rows: &[T],
    row_length: usize,
    length: usize,
    indices: &[usize],
) -> Result<Vec<T>> {
    let mut out = Vec::with_capacity(rows.len() / row_length * length * indices.len());
    rows.chunks(row_length).try_for_each(|row| pick(row, length, indices, &mut out))?;
    Ok(out)
}

fn transpose(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns)).copied().collect()
}

impl Gathered<'_> {
    pub fn cut(&self) -> Cut<'_> {
        Cut { slice: self.slice, place: &self.place, dtype: self.dtype }
    }

    /// Puts the slice's rows in their order, given the bytes of their [`cover`].
    fn ordered_rows(&self, rows: &[usize], stored: Vec<u8>) -> Result<Vec<u8>> {
        let cover = cover(rows);
        if rows.iter().copied().eq(cover.clone()) {
            return Ok(stored);
        }
        let indices: Vec<_> = rows.iter().map(|row| row - cover.start).collect();
        let mut ordered = Vec::with_capacity(rows.len() * self.row_bytes);
        pick(&stored, self.row_bytes, &indices, &mut ordered).map(|()| ordered)
    }
}

/// The tensor is only ever read whole, so both methods ignore the rows that they are given.
impl StoredTensor for Gathered<'_> {
    fn extents(&self, _: &Range<usize>) -> Vec<Extent<'_>> {
        vec![self.location.extent(&cover(&self.cut().rows()), self.row_bytes)]
    }

    fn decode(&self, _: Range<usize>, bytes: &mut ExtentBytes) -> Result<Tensor> {
        let cut = self.cut();
        let (rows, columns) = (cut.rows(), cut.columns());
        let mut bytes = self.ordered_rows(&rows, bytes.take())?;
        let mut width = self.place.stored_columns();
        if let Columns::Blocks(blocks) = &columns {
            let block_bytes = self.row_bytes / (width / cut.block_length());
            bytes = pick_in_rows(&bytes, self.row_bytes, block_bytes, blocks)?;
            width = blocks.len() * cut.block_length();
        }
        let decoded = self.dtype.decode(rows.len(), width, bytes)?;
        let is_final = match self.dtype.is_quantized() {
            true => self.slice.kept_format.is_some(),
            false => !cut.needs_transposing() && self.place.restore.is_none(),
        };
        if is_final {
            return Ok(decoded);
        }
        let mut values = decoded.to_floats()?;
        drop(decoded);
        if let Columns::Weights(weights) = &columns {
            (values, width) = (pick_in_rows(&values, width, 1, weights)?, weights.len());
        }
        if cut.needs_transposing() {
            (values, width) = (transpose(&values, width), rows.len());
        }
        if let Some(restore) = self.place.restore {
            values.iter_mut().for_each(|value| *value = restore(*value));
        }
        Tensor::from_floats(&values, width)
    }
}

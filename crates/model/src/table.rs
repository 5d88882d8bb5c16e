//! Reads single rows of a large table from its files.
//!
//! The operating system's page cache keeps the rows that are used often. Rows are read, not mapped,
//! so that they pass the same checks as all other weights, and a file that shrinks is an error.

use std::sync::Arc;

use crate::digest::HashingReader;
use crate::sources::{TensorSource, read_apart};
use crate::{Error, Result, Slice, TableSpec};

/// Rows that the page cache lacks each wait for the disk, so up to this many threads read at once.
const READERS: usize = 16;
/// A thread is not worth starting for fewer rows than this.
const LEAST_READER_ROWS: usize = 128;

pub struct Table {
    pub(crate) source: Arc<dyn TensorSource>,
    pub(crate) spec: TableSpec,
}

impl Table {
    fn slice(&self, row: usize) -> Result<Slice> {
        let parts = &self.spec.parts;
        let (part, within) = (row / parts[0].outputs(), row % parts[0].outputs());
        let part = parts.get(part).filter(|part| within < part.outputs());
        let missing = || Error::tensor(&parts[0].tensor, format!("it has no row {row}"));
        Ok(part.ok_or_else(missing)?.with_outputs(within..within + 1))
    }

    fn read_in_turn(&self, rows: &[usize]) -> Result<Vec<f32>> {
        let slices = rows.iter().map(|&row| self.slice(row)).collect::<Result<Vec<_>>>()?;
        let mut values = Vec::new();
        for (row, slice) in
            read_apart(&*self.source, &slices, &mut HashingReader::off())?.iter().zip(&slices)
        {
            values.extend(row.to_floats().map_err(|cause| Error::tensor(&slice.tensor, cause))?);
        }
        Ok(values)
    }

    /// Returns the values of these rows, one row after the other.
    pub fn read(&self, rows: &[usize]) -> Result<Vec<f32>> {
        let mut shares = rows.chunks(rows.len().div_ceil(READERS).max(LEAST_READER_ROWS));
        let own = shares.next().unwrap_or_default();
        std::thread::scope(|scope| {
            let others: Vec<_> = shares.map(|it| scope.spawn(|| self.read_in_turn(it))).collect();
            let mut values = self.read_in_turn(own)?;
            for other in others {
                values.extend(other.join().unwrap_or_else(|it| std::panic::resume_unwind(it))?);
            }
            Ok(values)
        })
    }
}

//! Activations in the form that products read, which `operand.cuh` describes.

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use crate::format::BLOCK;
use crate::{Encoding, Result};

/// The blocks of int8 whose scales are stored together.
pub(super) const QUAD_BLOCKS: usize = 4;

mirrored! {
    struct OperandView { rows: Address, row_bytes: u32, is_int8: u32 }
}

/// Returns the bytes of one row of `width` values.
pub(super) fn row_bytes(encoding: Encoding, width: usize) -> usize {
    match encoding {
        Encoding::F32 => width.next_multiple_of(BLOCK) * size_of::<u16>(),
        Encoding::Int8 => encoding.row_bytes(width.next_multiple_of(QUAD_BLOCKS * BLOCK)),
    }
}

/// Rows in device memory that a product can take.
#[derive(Clone, Copy, Default)]
pub(super) struct InputRows {
    pub view: OperandView,
    pub count: usize,
    pub width: usize,
}

impl InputRows {
    /// Makes room for the rows in `buffer`, and leaves their contents unspecified.
    pub fn reserve(
        cuda: &Cuda,
        buffer: &mut Buffer,
        encoding: Encoding,
        count: usize,
        width: usize,
    ) -> Result<Self> {
        let bytes = row_bytes(encoding, width);
        let rows = buffer.reserve(&cuda.queue, count * bytes)?;
        let is_int8 = (encoding == Encoding::Int8).into();
        Ok(Self { view: OperandView { rows, row_bytes: bytes as u32, is_int8 }, count, width })
    }
}

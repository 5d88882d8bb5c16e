//! One row of integer sums, in as few bytes as hold it exactly.
//!
//! A row is either little-endian integers of 1, 2, 4 or 8 bytes, or blocks of 128 zigzag-coded
//! integers. A block is one byte with its number of bits, and then the integers as `BitPacker4x`
//! packs them. The row's length tells the forms apart.

use bitpacking::{BitPacker, BitPacker4x};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const BLOCK: usize = BitPacker4x::BLOCK_LEN;

/// The tightest form that a row may take.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Bytes,
    Bits,
}

#[derive(Serialize, Deserialize)]
pub struct PackedRow(Bytes);

fn pack<const N: usize>(values: &[i64]) -> Vec<u8> {
    let mut bytes = vec![0; N * values.len()];
    for (out, value) in bytes.as_chunks_mut::<N>().0.iter_mut().zip(values) {
        out.copy_from_slice(&value.to_le_bytes()[..N]);
    }
    bytes
}

fn add<const N: usize>(bytes: &[u8], sums: &mut [i64], widen: impl Fn([u8; N]) -> i64) {
    for (sum, raw) in sums.iter_mut().zip(bytes.as_chunks().0) {
        // Honest terms cannot overflow, and others must not panic.
        *sum = sum.wrapping_add(widen(*raw));
    }
}

/// Returns the bytes of each integer, if a row of that length is in whole bytes.
fn integer_bytes(length: usize, width: usize) -> Option<usize> {
    [1, 2, 4, 8].into_iter().find(|size| size * width == length)
}

/// Packs values that fit 32 bits into blocks.
fn pack_blocks(values: &[i64]) -> Vec<u8> {
    let (packer, mut bytes) = (BitPacker4x::new(), Vec::with_capacity(2 * values.len()));
    let mut packed = [0; 4 * BLOCK];
    for values in values.chunks(BLOCK) {
        let mut codes = [0; BLOCK];
        for (code, &value) in codes.iter_mut().zip(values) {
            *code = ((value as i32) << 1 ^ (value as i32) >> 31).cast_unsigned();
        }
        let bits = packer.num_bits(&codes);
        let length = packer.compress(&codes, &mut packed, bits);
        bytes.push(bits);
        bytes.extend_from_slice(&packed[..length]);
    }
    bytes
}

/// Takes the next block's number of bits and its bytes off `rest`.
fn next_block<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let bits = rest.split_off_first().copied().filter(|&bits| u32::from(bits) <= u32::BITS)?;
    Some((bits, rest.split_off(..BitPacker4x::compressed_block_size(bits))?))
}

fn add_blocks(mut rest: &[u8], sums: &mut [i64]) {
    let (packer, mut codes) = (BitPacker4x::new(), [0; BLOCK]);
    let blocks = std::iter::from_fn(|| next_block(&mut rest));
    for (sums, (bits, packed)) in sums.chunks_mut(BLOCK).zip(blocks) {
        packer.decompress(packed, &mut codes, bits);
        for (sum, code) in sums.iter_mut().zip(codes) {
            let value = (code >> 1).cast_signed() ^ -(code & 1).cast_signed();
            *sum = sum.wrapping_add(value.into());
        }
    }
}

impl PackedRow {
    pub fn new(values: &[i64], packing: Packing) -> Self {
        let magnitudes = values.iter().fold(0, |bits, value| bits | (value ^ (value >> 63)));
        let size = match magnitudes {
            ..0x80 => 1,
            0x80..0x8000 => 2,
            0x8000..0x8000_0000 => 4,
            _ => 8,
        };
        let blocks = (packing == Packing::Bits && size <= 4).then(|| pack_blocks(values));
        let is_better = |blocks: &Vec<u8>| {
            blocks.len() < size * values.len()
                && integer_bytes(blocks.len(), values.len()).is_none()
        };
        let bytes = blocks.filter(is_better).unwrap_or_else(|| match size {
            1 => pack::<1>(values),
            2 => pack::<2>(values),
            4 => pack::<4>(values),
            _ => pack::<8>(values),
        });
        Self(bytes.into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn check(&self, width: usize) -> Result<()> {
        let mut rest = &self.0[..];
        if integer_bytes(self.0.len(), width).is_some()
            || (0..width.div_ceil(BLOCK)).all(|_| next_block(&mut rest).is_some())
                && rest.is_empty()
        {
            return Ok(());
        }
        Err(Error::Malformed(format!("{} bytes are no row of {width} sums", self.0.len())))
    }

    /// Adds the row to `sums`. The row must have passed [`PackedRow::check`] for the width of
    /// `sums`.
    pub fn add_to(&self, sums: &mut [i64]) {
        match integer_bytes(self.0.len(), sums.len()) {
            Some(1) => add(&self.0, sums, |raw| i8::from_le_bytes(raw).into()),
            Some(2) => add(&self.0, sums, |raw| i16::from_le_bytes(raw).into()),
            Some(4) => add(&self.0, sums, |raw| i32::from_le_bytes(raw).into()),
            Some(_) => add(&self.0, sums, i64::from_le_bytes),
            None => add_blocks(&self.0, sums),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_takes_the_narrowest_width_that_holds_it() {
        for (size, bits) in [(1, 7), (2, 15), (4, 31)] {
            let (lowest, highest) = (-1_i64 << bits, (1_i64 << bits) - 1);
            for (values, size) in [
                ([lowest, highest, 0], size),
                ([lowest - 1, 0, 1], 2 * size),
                ([-1, highest + 1, 1], 2 * size),
            ] {
                let (row, mut sums) = (PackedRow::new(&values, Packing::Bytes), [1, 2, 3]);
                assert_eq!(row.bytes(), 3 * size);
                assert!(row.check(3).is_ok() && row.check(5).is_err());
                row.add_to(&mut sums);
                assert_eq!(sums, [values[0] + 1, values[1] + 2, values[2] + 3]);
            }
        }
    }

    #[test]
    fn blocks_are_exact_and_an_outlier_widens_only_its_own() {
        for width in [1, 64, 129, 1024, 2880] {
            for bits in 0..40 {
                let mut values: Vec<i64> = (0..width).map(|at| at * 7919 % 2048 - 1024).collect();
                values[0] = -1 << bits;
                let row = PackedRow::new(&values, Packing::Bits);
                let mut sums = vec![0; values.len()];
                row.check(sums.len()).unwrap();
                row.add_to(&mut sums);
                assert_eq!(sums, values);
                assert!(row.bytes() <= PackedRow::new(&values, Packing::Bytes).bytes());
                if width == 1024 && bits < 32 {
                    assert_eq!(row.bytes(), 8 + 16 * (7 * 11 + 11.max(bits + 1)));
                    assert!(PackedRow(row.0.slice(..row.bytes() - 1)).check(1024).is_err());
                }
            }
        }
    }

    #[test]
    fn the_layout_of_a_block_is_fixed() {
        let mut values = [0; BLOCK];
        (values[1], values[4]) = (-1, 1);
        let mut expected = [0; 33];
        (expected[0], expected[1], expected[5]) = (2, 0b1000, 0b01);
        assert_eq!(PackedRow::new(&values, Packing::Bits).0[..], expected);
    }
}

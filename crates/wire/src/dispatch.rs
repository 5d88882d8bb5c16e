//! One layer's call from a track to an expert node, and its reply.
//!
//! A stream carries one call at a time. A track that gives up on a call drops the stream, so a
//! late reply can never be counted.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The most rows in one call, and so in one step.
pub const MAX_ROWS: usize = 2048;

/// Returns how long either end of a call with this many rows stays awake for the other. A core that
/// goes idle wakes so slowly, in a virtual machine, that decoding loses a fifth of its speed.
/// Around a large call the wait is long, and a CPU quota is better spent on work.
pub fn time_awake(rows: usize) -> Duration {
    let micros = if rows < 64 { 2500 + 500 * rows.min(15) } else { 0 };
    Duration::from_micros(micros as u64)
}

/// The rows of one layer that a track sends to one expert node.
#[derive(Default, Serialize, Deserialize)]
pub struct Call {
    pub track: u16,
    pub layer: u16,
    pub rows: Vec<Row>,
    /// The rows' activations, once each, in the encoding that the layer's experts consume.
    pub activations: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    /// The reply counts in steps of two to this power.
    pub step_exponent: i8,
    pub adapter: Option<u32>,
    /// The row's experts on this node, with their weights.
    pub experts: Vec<(u16, f32)>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// For each row of the call, its sums, or `None` if they overflowed or were not finite.
    Sums(Vec<Option<PackedRow>>, Spent),
    /// The node does not hold one of the experts, and has run none.
    NotHeld,
    /// The call makes no sense for the node's model.
    Refused(String),
}

/// A call's microseconds on the node. The rest of its round trip is the network's.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Spent {
    pub queue_us: u32,
    pub compute_us: u32,
}

/// Little-endian integers of the narrowest width that holds them all: 1, 2, 4 or 8 bytes.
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

impl PackedRow {
    pub fn new(values: &[i64]) -> Self {
        let magnitudes = values.iter().fold(0, |bits, value| bits | (value ^ (value >> 63)));
        let bytes = match magnitudes {
            ..0x80 => pack::<1>(values),
            0x80..0x8000 => pack::<2>(values),
            0x8000..0x8000_0000 => pack::<4>(values),
            _ => pack::<8>(values),
        };
        Self(bytes.into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn check(&self, width: usize) -> Result<()> {
        if [1, 2, 4, 8].iter().any(|size| size * width == self.0.len()) {
            return Ok(());
        }
        Err(Error::Malformed(format!("{} bytes are no row of {width} sums", self.0.len())))
    }

    /// Adds the row to `sums`. The row must have passed [`PackedRow::check`] for the width of
    /// `sums`.
    pub fn add_to(&self, sums: &mut [i64]) {
        match self.0.len() / sums.len().max(1) {
            1 => add(&self.0, sums, |raw| i8::from_le_bytes(raw).into()),
            2 => add(&self.0, sums, |raw| i16::from_le_bytes(raw).into()),
            4 => add(&self.0, sums, |raw| i32::from_le_bytes(raw).into()),
            _ => add(&self.0, sums, i64::from_le_bytes),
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
                let (row, mut sums) = (PackedRow::new(&values), [1, 2, 3]);
                assert_eq!(row.bytes(), 3 * size);
                assert!(row.check(3).is_ok() && row.check(5).is_err());
                row.add_to(&mut sums);
                assert_eq!(sums, [values[0] + 1, values[1] + 2, values[2] + 3]);
            }
        }
    }

    #[test]
    fn the_layout_of_version_1_is_fixed() {
        let row = Row { step_exponent: -9, adapter: None, experts: vec![(300, 1.0)] };
        let call = Call { track: 0, layer: 3, rows: vec![row], activations: vec![7, 8].into() };
        let expected = [0, 3, 1, 247, 0, 1, 172, 2, 0, 0, 128, 63, 2, 7, 8];
        assert_eq!(postcard::to_stdvec(&call).unwrap(), expected);
        let spent = Spent { queue_us: 5, compute_us: 6 };
        let reply = Reply::Sums(vec![None, Some(PackedRow::new(&[-1, 256]))], spent);
        assert_eq!(postcard::to_stdvec(&reply).unwrap(), [0, 2, 0, 1, 4, 255, 255, 0, 1, 5, 6]);
    }
}

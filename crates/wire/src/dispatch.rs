//! One layer's call from a track to an expert node, and its reply.
//!
//! A stream carries one call at a time. A track that gives up on a call drops the stream, so a
//! late reply can never be counted.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use crate::packed_row::{PackedRow, Packing};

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_of_version_1_is_fixed() {
        let row = Row { step_exponent: -9, adapter: None, experts: vec![(300, 1.0)] };
        let call = Call { track: 0, layer: 3, rows: vec![row], activations: vec![7, 8].into() };
        let expected = [0, 3, 1, 247, 0, 1, 172, 2, 0, 0, 128, 63, 2, 7, 8];
        assert_eq!(postcard::to_stdvec(&call).unwrap(), expected);
        let spent = Spent { queue_us: 5, compute_us: 6 };
        let reply =
            Reply::Sums(vec![None, Some(PackedRow::new(&[-1, 256], Packing::Bytes))], spent);
        assert_eq!(postcard::to_stdvec(&reply).unwrap(), [0, 2, 0, 1, 4, 255, 255, 0, 1, 5, 6]);
    }
}

//! The sizes of a compressed model.

use std::collections::BTreeMap;

use serde::Serialize;
use trackyard_model::ModelSpec;

use crate::sizes::{stored_bytes, weight_count};

/// A count of weights, and the bytes that they take.
#[derive(Clone, Copy, Serialize)]
pub struct Size {
    pub weights: u64,
    pub bytes: u64,
    pub bits_per_weight: f64,
}

impl Size {
    fn new(weights: usize, bytes: usize) -> Self {
        let bits_per_weight = 8.0 * bytes as f64 / weights.max(1) as f64;
        Self { weights: weights as u64, bytes: bytes as u64, bits_per_weight }
    }
}

#[derive(Serialize)]
pub struct Report {
    /// The feed-forward matrices, with their scales, palettes and adapters.
    pub feed_forward: Size,
    /// The weights files, headers included.
    pub whole: Size,
    /// The number of feed-forward weights in each format.
    pub formats: BTreeMap<&'static str, u64>,
}

impl Report {
    /// `other_weights` counts the weights outside the feed-forward matrices.
    pub(crate) fn new(spec: &ModelSpec, other_weights: usize, file_bytes: usize) -> Self {
        let mut formats = BTreeMap::new();
        let (mut weights, mut bytes) = (0, 0);
        for mlp in spec.feed_forwards().flatten() {
            for (half, format) in mlp.halves().iter().zip(mlp.half_formats()) {
                *formats.entry(format.name()).or_default() += weight_count(half) as u64;
                weights += weight_count(half);
                bytes += stored_bytes(half, format, mlp.recovery_rank);
            }
        }
        Self {
            feed_forward: Size::new(weights, bytes),
            whole: Size::new(weights + other_weights, file_bytes),
            formats,
        }
    }
}

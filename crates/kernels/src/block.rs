//! The unit in which weights and activations are quantized.

/// The number of values that share one scale. Matrices are padded with zeros to a multiple of it,
/// in both dimensions.
pub const BLOCK: usize = 32;

//! The limit on a frame, which both the codec and its errors name.

/// The largest frame, which holds the sums of the longest step at the width of the largest models.
pub const MAX_FRAME_BYTES: usize = 128 << 20;

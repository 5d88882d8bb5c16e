//! Chooses how many micro-batches a step is cut into. The track, the way out, the experts and the
//! way back can each work on one, but each micro-batch reads the weights again.

pub const MAX_MICRO_BATCHES: usize = 4;

/// What could go on while the track works.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overlap {
    /// The experts run on the track's own processors.
    Nothing,
    Experts,
    /// Rows take longer on the link than in their experts, so even a few rows pay for a
    /// micro-batch.
    Link,
}

impl Overlap {
    /// Returns the number of micro-batches for a step with this many rows.
    pub fn micro_batches(self, rows: usize) -> usize {
        let least_rows = match self {
            Self::Nothing => usize::MAX,
            Self::Experts => 64,
            Self::Link => 12,
        };
        (rows / least_rows).clamp(1, MAX_MICRO_BATCHES)
    }
}

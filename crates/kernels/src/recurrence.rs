//! Gated DeltaNet: a layer whose memory of a sequence is one matrix for each head.
//!
//! A step cannot be taken back out of such a state. So a state stops short of any guessed rows, and
//! keeps their inputs beside the ones that its convolution still needs. The next step replays those
//! that were right.

use std::ops::Range;

use crate::batch::{Positions, Segment};
use crate::error::{Error, Result, check_index, check_shape};

/// The rows by which a state may lag behind its sequence.
pub const MAX_REPLAYED: usize = 8;
pub const MAX_SAVES: usize = 4;
/// Under the root that makes a query or a key a unit vector.
pub(crate) const UNIT_EPSILON: f32 = 1e-6;

/// An input row has all queries, keys and values, and then for each value head the logit of its
/// write strength, and then that of its decay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
    /// The positions that the convolution sees, the current one included.
    pub taps: usize,
}

#[derive(Clone, Debug)]
pub struct DeltaWeights<V> {
    /// For each tap, the oldest first, a weight for each channel.
    pub convolution: V,
    /// For each value head, the decay is `exp(-exp(log_rate) × softplus(logit + bias))`.
    pub log_rates: V,
    pub biases: V,
}

/// The page of a recurrent cache that has the state after so many positions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SavedState {
    pub page: u32,
    pub position: usize,
}

/// Where a segment's state comes from, and where it goes.
#[derive(Clone, Debug, Default)]
pub struct Recurrence {
    /// At position 0 the page is not read.
    pub start: SavedState,
    /// In order. Only the last may go to the page of `start`.
    pub saves: Vec<SavedState>,
}

impl DeltaShape {
    /// The columns that are convolved.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_width + self.output_width()
    }

    pub fn input_width(&self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    pub fn output_width(&self) -> usize {
        self.value_heads * self.value_width
    }

    /// The inputs that a state keeps, each at its position modulo this.
    pub(crate) fn kept_rows(&self) -> usize {
        self.taps - 1 + MAX_REPLAYED
    }

    pub(crate) fn check(
        &self,
        batch: &Positions,
        (rows, width): (usize, usize),
        weights: [usize; 3],
        pages: usize,
    ) -> Result<()> {
        check_shape("recur", "rows", batch.rows.len(), rows)?;
        check_shape("recur", "width", self.input_width(), width)?;
        let expected = [self.taps * self.channels(), self.value_heads, self.value_heads];
        (0..3).try_for_each(|index| {
            check_shape("recur", "weights", expected[index], weights[index])
        })?;
        // A kernel's tasks share no page that one of them writes.
        let mut written = Vec::new();
        for segment in &batch.segments {
            segment.recurrence.check(segment, pages)?;
            written.extend(segment.recurrence.saves.iter().map(|save| save.page));
        }
        written.sort_unstable();
        let reads_anothers = |Segment { recurrence: Recurrence { start, saves }, .. }: &Segment| {
            let is_own = saves.last().is_some_and(|last| last.page == start.page);
            start.position > 0 && !is_own && written.binary_search(&start.page).is_ok()
        };
        if written.windows(2).any(|two| two[0] == two[1])
            || batch.segments.iter().any(reads_anothers)
        {
            return Err(Error::Device("recur: a page that is written is used twice".into()));
        }
        Ok(())
    }

    /// The positions whose inputs go with a state that is saved in a segment up to `end`.
    pub(crate) fn kept_positions(&self, save: SavedState, end: usize) -> Range<usize> {
        save.position.saturating_sub(self.taps - 1)..end.min(save.position + MAX_REPLAYED)
    }
}

impl Recurrence {
    fn check(&self, segment: &Segment, pages: usize) -> Result<()> {
        let lag = segment.first_position.wrapping_sub(self.start.position);
        check_index("recur", "replayed row", lag, MAX_REPLAYED + 1)?;
        check_index("recur", "save", self.saves.len(), MAX_SAVES + 1)?;
        self.saves.iter().chain([&self.start]).try_for_each(|state| {
            let offset = state.position.wrapping_sub(self.start.position);
            check_index("recur", "saved position", offset, lag + segment.rows + 1)?;
            check_index("recur", "page", state.page as usize, pages)
        })
    }
}

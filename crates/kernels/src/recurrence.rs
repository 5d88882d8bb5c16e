//! Gated DeltaNet: a layer whose memory of a sequence is one matrix for each head.
//!
//! A position cannot be taken back out of such a state. So a saved state stops short of any draft
//! tokens, and keeps their inputs beside the ones that its convolution still needs. The next step
//! replays the draft tokens that were accepted.

use std::ops::Range;

use crate::batch::{Positions, Recurrence, SavedState, Segment};
use crate::error::{Error, Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// The most positions by which a saved state may lag behind its sequence.
pub const MAX_REPLAYED: usize = 8;
/// The most states that one segment may save.
pub const MAX_SAVES: usize = 4;
/// The epsilon under the square root that normalises a query or a key to unit length.
pub(crate) const UNIT_EPSILON: f32 = 1e-6;

/// The shape of a Gated DeltaNet layer.
///
/// An input row holds all queries, keys and values, then the logit of each value head's write
/// strength, and then the logits of each value head's decay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
    /// The number of positions that the convolution sees, the current one included.
    pub taps: usize,
    pub decay: Decay,
}

/// How a head's state fades from one position to the next. Below, `x` is a logit plus its bias,
/// and `rate` is the exponential of the head's log rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// The whole state is multiplied by `exp(-rate × softplus(x))`.
    ByHead,
    /// Each key column has such a factor of its own, as in Kimi Delta Attention.
    ByColumn,
    /// Each key column has the factor `exp(floor × sigmoid(rate × x))`.
    Bounded { floor: f32 },
}

/// The weights of a Gated DeltaNet layer, as vectors of type `V`.
#[derive(Clone, Debug)]
pub struct DeltaWeights<V> {
    /// The convolution's weights: one for each channel of each tap, with the oldest tap first.
    pub convolution: V,
    /// Each value head's log rate.
    pub log_rates: V,
    /// The bias of each logit of decay.
    pub biases: V,
}

impl DeltaShape {
    /// Returns the number of input columns that are convolved.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_width + self.output_width()
    }

    /// Returns the number of logits of decay that each value head has.
    pub fn decays(&self) -> usize {
        if self.decay == Decay::ByHead { 1 } else { self.key_width }
    }

    pub fn input_width(&self) -> usize {
        self.channels() + (1 + self.decays()) * self.value_heads
    }

    pub fn output_width(&self) -> usize {
        self.value_heads * self.value_width
    }

    /// Returns how many input rows a state keeps. Each is stored at its position modulo this
    /// number.
    pub(crate) fn kept_rows(&self) -> usize {
        self.taps - 1 + MAX_REPLAYED
    }

    pub(crate) fn check(
        &self,
        batch: &Positions,
        input: RowsShape,
        weight_lengths: [usize; 3],
        pages: usize,
    ) -> Result<()> {
        batch.check_rows("recur", input.count)?;
        check_shape("recur", "width", self.input_width(), input.width)?;
        let expected =
            [self.taps * self.channels(), self.value_heads, self.decays() * self.value_heads];
        (0..3).try_for_each(|index| {
            check_shape("recur", "weights", expected[index], weight_lengths[index])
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

    /// Returns the positions whose inputs are kept with `save`, in a segment that ends at `end`.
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

//! Several residual streams, which lie side by side in a row, and the weights that mix them.

use crate::error::{Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// The most residual streams in a row.
pub const MAX_STREAMS: usize = 8;
/// [`crate::StreamOps::match_streams`] takes the root of no smaller magnitude than this.
pub(crate) const LEAST_MATCH: f32 = 1e-6;

/// The weight with which each stream of an input counts in each stream of an output.
pub enum Mixing<'a, R> {
    /// Every weight is this one.
    Even(f32),
    /// Each row has its own weights: for each input stream, one for each output stream.
    ByRow(&'a R),
}

impl<'a, R> Mixing<'a, R> {
    /// Returns the rows' own weights if there are any, and the weight that holds otherwise.
    pub(crate) fn into_parts(self) -> (Option<&'a R>, f32) {
        match self {
            Self::Even(weight) => (None, weight),
            Self::ByRow(weights) => (Some(weights), 0.0),
        }
    }
}

/// The settings of manifold-constrained hyper-connections (mHC).
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    pub streams: usize,
    /// The rounds of Sinkhorn's algorithm, which brings each row and column of a mix to a sum of 1.
    pub iterations: usize,
    pub epsilon: f32,
}

/// The weights that [`crate::StreamOps::balance`] gives each row.
#[derive(Default)]
pub struct Connections<R> {
    /// The weight of each stream in a layer part's input.
    pub read: R,
    /// The weight of the part's update in each stream.
    pub write: R,
    /// The weight of each stream in each stream.
    pub mix: R,
}

impl Balance {
    /// Returns whether the logits go on after those of [`Connections::read`].
    pub(crate) fn check(self, logits: RowsShape, biases: usize, scales: usize) -> Result<bool> {
        check_index("balance", "stream", self.streams.wrapping_sub(1), MAX_STREAMS)?;
        let writes = logits.width > self.streams;
        let (width, parts) = if writes { (self.streams + 2, 3) } else { (1, 1) };
        check_shape("balance", "width", width * self.streams, logits.width)?;
        check_shape("balance", "biases", logits.width, biases)?;
        check_shape("balance", "scales", parts, scales).map(|()| writes)
    }
}

/// Returns the number of streams of `width` in the rows.
pub(crate) fn count_streams(rows: RowsShape, width: usize) -> Result<usize> {
    let streams = rows.width.checked_div(width).unwrap_or(0).max(1);
    check_shape("mix streams", "width", streams * width, rows.width).map(|()| streams)
}

/// Returns the number of streams in the input and in the output.
pub(crate) fn check_mixing(
    input: RowsShape,
    weights: Option<RowsShape>,
    width: usize,
    out: RowsShape,
) -> Result<[usize; 2]> {
    let [from, to] = [count_streams(input, width)?, count_streams(out, width)?];
    check_shape("mix streams", "rows", out.count, input.count)?;
    if let Some(weights) = weights {
        check_shape("mix streams", "rows", out.count, weights.count)?;
        check_shape("mix streams", "weights", from * to, weights.width)?;
    }
    Ok([from, to])
}

/// Returns the number of streams on each side.
pub(crate) fn check_match(sides: [RowsShape; 2], width: usize) -> Result<usize> {
    check_shape("match_streams", "rows", sides[0].count, sides[1].count)?;
    check_shape("match_streams", "width", sides[0].width, sides[1].width)?;
    count_streams(sides[0], width)
}

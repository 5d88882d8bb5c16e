//! How a gate turns its logits into experts and their weights.

use crate::error::{Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// The function that makes scores of a gate's logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    /// A softmax over all experts.
    Softmax,
    /// A sigmoid of each expert's logit. A bias may shift the choice, but never the weights.
    Sigmoid,
}

/// A gate's settings. It chooses the `top_k` experts with the highest scores, and weights them by
/// those scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gating {
    pub top_k: usize,
    pub scores: Scores,
    /// Whether the chosen weights add up to one before `scale`.
    pub renormalizes: bool,
    pub scale: f32,
    /// The number of equal groups that the experts form. A row chooses within the `kept_groups`
    /// groups whose two best scores have the largest sum.
    pub groups: usize,
    pub kept_groups: usize,
    /// A soft cap, which replaces each logit by `cap × tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
}

impl Gating {
    pub const MAX_GROUPS: usize = 64;

    /// Returns the usual gating: a softmax over the `top_k` largest logits.
    pub fn new(top_k: usize) -> Self {
        Self {
            top_k,
            scores: Scores::Softmax,
            renormalizes: true,
            scale: 1.0,
            groups: 1,
            kept_groups: 1,
            logit_cap: None,
        }
    }

    pub(crate) fn check(
        &self,
        logits: RowsShape,
        residual_rows: usize,
        biases: Option<usize>,
    ) -> Result<()> {
        let experts = logits.width;
        check_shape("gate", "rows", residual_rows, logits.count)?;
        check_shape("gate", "biases", experts, biases.unwrap_or(experts))?;
        check_index("gate", "group", self.groups.wrapping_sub(1), Self::MAX_GROUPS)?;
        check_index("gate", "kept group", self.kept_groups.wrapping_sub(1), self.groups)?;
        let group = experts / self.groups;
        check_shape("gate", "experts", group * self.groups, experts)?;
        check_index("gate", "top-k rank", self.top_k.wrapping_sub(1), group * self.kept_groups)
    }
}

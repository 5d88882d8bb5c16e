//! How a gate turns its logits into experts and their weights.

use crate::device::Backend;
use crate::error::{Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// The function that makes scores of a gate's logits. They are numbered as in `rows.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    /// A softmax over all experts.
    Softmax,
    /// A sigmoid of each expert's logit. A bias may shift the choice, but never the weights.
    Sigmoid,
    /// The square root of the softplus of each expert's logit, with a bias as for the sigmoid.
    RootOfSoftplus,
}

/// What a gate may have beside its logits.
pub struct GateTerms<'a, D: Backend> {
    /// A bias that is added to the scores that experts are chosen by.
    pub choice_bias: Option<&'a D::Vector>,
    /// A factor on each expert's weight.
    pub weight_scales: Option<&'a D::Vector>,
    /// The numbers of each row's experts, where the logits only weight them.
    pub chosen: Option<&'a D::Rows>,
}

impl<D: Backend> Default for GateTerms<'_, D> {
    fn default() -> Self {
        Self { choice_bias: None, weight_scales: None, chosen: None }
    }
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
        lengths: [Option<usize>; 2],
        chosen: Option<RowsShape>,
    ) -> Result<()> {
        let experts = logits.width;
        check_shape("gate", "rows", residual_rows, logits.count)?;
        lengths
            .into_iter()
            .flatten()
            .try_for_each(|it| check_shape("gate", "terms", experts, it))?;
        if let Some(chosen) = chosen {
            check_shape("gate", "rows", logits.count, chosen.count)?;
            check_shape("gate", "choices", self.top_k, chosen.width)?;
        }
        check_index("gate", "group", self.groups.wrapping_sub(1), Self::MAX_GROUPS)?;
        check_index("gate", "kept group", self.kept_groups.wrapping_sub(1), self.groups)?;
        let group = experts / self.groups;
        check_shape("gate", "experts", group * self.groups, experts)?;
        check_index("gate", "top-k rank", self.top_k.wrapping_sub(1), group * self.kept_groups)
    }
}

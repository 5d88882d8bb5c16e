//! The working memory that operations reuse from step to step.

use super::attention_plan::Plan;
use super::buffer::Buffer;

#[derive(Default)]
pub struct Scratch {
    /// The inner rows of a SwiGLU block, the partial results of sparse attention, or the
    /// sampler's lists.
    pub(super) work: Buffer,
    /// The gate and up projections of a SwiGLU block, as floats.
    pub(super) projected: Buffer,
    /// The experts and the pairs of a call that runs copies.
    pub(super) copies: Buffer,
    pub(super) groups: Buffer,
    pub(super) slots: Buffer,
    /// The address of each row's table of LoRA weights.
    pub(super) tables: Buffer,
    /// What LoRA weights add to each slot's down projection.
    pub(super) deltas: Buffer,
    pub(super) sparse_plan: Plan,
    pub(super) draws: Buffer,
    pub(super) results: Buffer,
}

//! The working memory that operations reuse from step to step.

use super::buffer::Buffer;

#[derive(Default)]
pub struct Scratch {
    /// The inner rows of a SwiGLU block, or the sampler's lists.
    pub(super) work: Buffer,
    pub(super) groups: Buffer,
    pub(super) slots: Buffer,
    /// The address of each row's table of LoRA weights.
    pub(super) tables: Buffer,
    /// What LoRA weights add to each slot's outputs.
    pub(super) deltas: Buffer,
    pub(super) draws: Buffer,
    pub(super) results: Buffer,
}

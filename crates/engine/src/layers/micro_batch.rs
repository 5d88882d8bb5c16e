//! The rows that go through the layers together.
//!
//! A step may have several micro-batches, which take turns: while the experts have one, the track
//! works on the next.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::{
    AttentionShape, Device, PAGE_TOKENS, Paged, Recurrence, Rope, SavedState, Segment,
};

use super::history::History;
use super::residual::Kept;
use crate::cache::{CacheSlot, CacheStore};
use crate::lora::{LoadedAdapter, LoraStore};
use crate::step::{SequenceCache, StateAt, StepSequence};

/// A micro-batch's positions and pages in one cache group.
pub(crate) struct GroupBatch<D: Device> {
    pub batch: D::Batch,
    pub rows: usize,
}

/// What a layer part knows about the rows that it runs.
pub(crate) struct BatchContext<D: Device> {
    /// The micro-batch's index among those that take turns.
    pub index: usize,
    pub groups: Vec<GroupBatch<D>>,
    /// Each row's adapter, if it has one that changes experts.
    pub expert_adapters: Vec<Option<u32>>,
    /// Each row's adapter. It is empty if no row has one.
    pub adapters: Vec<Option<Arc<LoadedAdapter<D>>>>,
    /// The length of the longest sequence, these rows included.
    pub longest: usize,
    pub carried: Carried<D::Rows>,
}

/// What goes with the rows from part to part, beside the residual stream.
#[derive(Default)]
pub(crate) struct Carried<R> {
    /// Each row's tokens. Only the lead of a track group has them.
    pub tokens: Vec<History>,
    /// The rows' embeddings, in a model whose layers read them.
    pub embedding: R,
    /// The groups that the last indexer picked.
    pub picks: R,
    /// The image encoder's queries, keys and values.
    pub qkv: R,
}

pub(crate) struct MicroBatch<D: Device> {
    pub context: BatchContext<D>,
    /// The residual stream.
    pub state: D::Rows,
    pub kept: Kept<D::Rows>,
    pub sequences: Vec<StepSequence>,
    /// Each track's state at the end of a block of several tracks.
    pub track_states: Vec<D::Rows>,
    /// The rows of `state` that need logits.
    pub scored: Vec<usize>,
}

fn segment(sequence: &StepSequence, group: usize) -> Segment {
    let (first_position, rows) = (sequence.first_position as usize, sequence.rows as usize);
    let page_count = (first_position + rows).div_ceil(PAGE_TOKENS);
    // Page 0 stands in wherever no kernel reads a page: before a window, and for a state.
    match &sequence.caches[group] {
        SequenceCache::Table(table) => {
            let released = std::iter::repeat_n(0, table.released as usize);
            let pages = released.chain(table.pages.iter().copied()).take(page_count);
            Segment::new(first_position, rows, pages.collect())
        }
        SequenceCache::State(plan) => {
            let saved = |at: &StateAt| SavedState { page: at.page, position: at.position as usize };
            let saves = plan.snapshots.iter().chain([&plan.end]).map(saved).collect();
            let recurrence = Recurrence { start: saved(&plan.start), saves };
            Segment { recurrence, ..Segment::new(first_position, rows, vec![0; page_count]) }
        }
    }
}

impl<D: Device> Default for BatchContext<D> {
    fn default() -> Self {
        Self {
            index: 0,
            groups: Vec::new(),
            expert_adapters: Vec::new(),
            adapters: Vec::new(),
            longest: 0,
            carried: Carried::default(),
        }
    }
}

impl<D: Device> BatchContext<D> {
    pub fn rows(&self) -> usize {
        self.groups.first().map_or(0, |group| group.rows)
    }

    pub fn paged<'a>(&'a self, caches: &'a CacheStore<D>, slot: CacheSlot) -> Result<Paged<'a, D>> {
        Ok(Paged { cache: caches.read(slot)?, batch: &self.groups[slot.group].batch })
    }

    /// Applies RoPE, if there is any, at the rows' positions.
    pub fn rotate(
        &mut self,
        device: &D,
        rows: &mut D::Rows,
        shape: &AttentionShape,
        rope: Option<Rope>,
    ) -> Result<()> {
        let Some(rope) = rope else { return Ok(()) };
        // A batch keeps its angles, and all groups have the same positions, so one serves them all.
        Ok(device.rotate(rows, shape, rope, &mut self.groups[0].batch)?)
    }

    pub fn set_group(&mut self, device: &D, group: usize, segments: &[Segment]) -> Result<()> {
        while self.groups.len() <= group {
            self.groups.push(GroupBatch { batch: Default::default(), rows: 0 });
        }
        self.groups[group].rows = segments.iter().map(|segment| segment.rows).sum();
        Ok(device.set_batch(segments, &mut self.groups[group].batch)?)
    }

    /// Describes the rows of `sequences`, which must all have the same cache groups.
    pub fn set(
        &mut self,
        device: &D,
        lora: &LoraStore<D>,
        sequences: &[StepSequence],
    ) -> Result<()> {
        let has_adapters = sequences.iter().any(|sequence| sequence.adapter.is_some());
        let ends = sequences.iter().map(|it| it.first_position as usize + it.rows as usize);
        self.longest = ends.max().unwrap_or(0);
        self.expert_adapters.clear();
        self.adapters.clear();
        for sequence in sequences {
            let loaded = sequence.adapter.map(|id| lora.get(id)).transpose()?;
            let changes_experts = loaded.as_ref().is_some_and(|it| it.changes_experts);
            let rows = self.expert_adapters.len() + sequence.rows as usize;
            self.expert_adapters.resize(rows, sequence.adapter.filter(|_| changes_experts));
            self.adapters.resize(if has_adapters { rows } else { 0 }, loaded);
        }
        for group in 0..sequences.first().map_or(0, |sequence| sequence.caches.len()) {
            let segments: Vec<_> = sequences.iter().map(|it| segment(it, group)).collect();
            self.set_group(device, group, &segments)?;
        }
        Ok(())
    }
}

impl<D: Device> Default for MicroBatch<D> {
    fn default() -> Self {
        Self {
            context: BatchContext::default(),
            state: Default::default(),
            kept: Kept::default(),
            sequences: Vec::new(),
            track_states: Vec::new(),
            scored: Vec::new(),
        }
    }
}

impl<D: Device> MicroBatch<D> {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.rows as usize).sum()
    }

    /// Takes on the rows of `sequences`. The context must be set to match before a part runs.
    pub fn assign(&mut self, sequences: Vec<StepSequence>) {
        self.scored.clear();
        let mut end = 0;
        for sequence in &sequences {
            end += sequence.rows as usize;
            self.scored.extend(end - sequence.scored as usize..end);
        }
        self.sequences = sequences;
    }

    /// Returns the sequences with only their rows that need logits.
    pub fn scored_sequences(&self) -> Vec<StepSequence> {
        let scored = self.sequences.iter().filter(|sequence| sequence.scored > 0);
        scored.map(|it| it.part(it.rows - it.scored..it.rows)).collect()
    }
}

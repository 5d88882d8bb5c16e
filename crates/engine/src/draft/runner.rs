//! Runs a draft model or a prediction layer, with a fixed place in its caches for each context.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use trackyard_kernels::{Device, Draw, Input, KvFormat, PAGE_TOKENS, Pick, Sampler, Scored};
use trackyard_model::{Model, ModelSpec, Retention};

use super::context::{Context, Rows, starting_tokens};
use crate::forward::{Forward, Inputs};
use crate::group::{Alone, GroupRank};
use crate::memory::{CacheSizes, MemoryPlan};
use crate::options::Options;
use crate::scheduler::{Pace, Work};
use crate::step::{Capacity, PageTable, SequenceCache, StateAt, StatePlan, Step, StepSequence};

const CONTEXT_TOKENS: usize = 2048;
/// Only so many sequences get drafts from a model. With more, a step has few idle resources left.
const MOST_CONTEXTS: usize = 8;
/// The pace is learned from so many runs at the start.
const TRIAL_RUNS: usize = 6;

/// The memory of a draft model or a prediction layer.
pub struct DraftMemory {
    pub bytes: u64,
    sizes: CacheSizes,
    capacities: Vec<Capacity>,
    pub(super) contexts: usize,
    pub(super) context_tokens: usize,
    /// For each cache group, its first page and the pages of one context.
    pages: Vec<[usize; 2]>,
}

impl DraftMemory {
    pub fn new(device: &impl Device, spec: &ModelSpec, options: &Options) -> Result<Self> {
        let tracks = 0..spec.tracks();
        let sizes = CacheSizes::new(
            device,
            spec,
            tracks.clone(),
            options.chunk_tokens(spec),
            KvFormat::F16,
        )?;
        let contexts = MOST_CONTEXTS.min(options.max_running);
        let context_tokens = CONTEXT_TOKENS.min(spec.context_tokens);
        let mut capacities = vec![Capacity::default(); sizes.page_bytes.len()];
        let mut pages = Vec::new();
        for group in &sizes.demand.groups {
            let is_state = group.retention == Retention::Snapshot;
            let each = if is_state { 1 } else { context_tokens.div_ceil(PAGE_TOKENS) };
            pages.push([capacities[group.pool].pages, each]);
            capacities[group.pool].pages += contexts * each;
        }
        let pools = capacities.iter().zip(&sizes.page_bytes);
        let caches: u64 = pools.map(|(pool, bytes)| pool.pages as u64 * bytes).sum();
        let (mut shared, mut states) = (0, 0);
        if spec.is_prediction_layer() {
            shared = spec.vocabulary_bytes();
            let rows =
                usize::from(device.caches_on_host()) * contexts * starting_tokens(context_tokens);
            states = (rows * spec.state_width() * size_of::<f32>()) as u64;
        }
        let weights = spec.track_bytes(tracks.clone()) + spec.expert_bytes(tracks)
            - spec.encoder_bytes()
            - shared;
        Ok(Self {
            bytes: weights + caches + states,
            sizes,
            capacities,
            contexts,
            context_tokens,
            pages,
        })
    }

    fn caches(&self, rows: &Rows) -> Vec<SequenceCache> {
        let groups = self.sizes.demand.groups.iter().zip(&self.pages);
        let caches = groups.map(|(group, &[first, each])| {
            let page = (first + rows.slot * each) as u32;
            if group.retention == Retention::Snapshot {
                let [start, end] = rows.certain.map(|at| StateAt { page, position: at as u32 });
                return SequenceCache::State(StatePlan { start, snapshots: Vec::new(), end });
            }
            SequenceCache::Table(PageTable { released: 0, pages: (page..).take(each).collect() })
        });
        caches.collect()
    }
}

/// The token that a draft model samples after some rows.
pub(super) struct Predicted {
    pub scored: Scored,
    /// A prediction layer's state, from which it goes on.
    pub state: Vec<f32>,
}

pub(super) struct Runner<D: Device> {
    forward: Forward<D>,
    pub memory: DraftMemory,
    pub pace: Pace,
}

impl<D: Device> Runner<D> {
    pub fn load(
        target: &Forward<D>,
        target_plan: &MemoryPlan,
        mut model: Model,
        memory: DraftMemory,
    ) -> Result<Self> {
        model.spec.encoder = None;
        let (sizes, capacities) = (memory.sizes.clone(), memory.capacities.clone());
        let plan = MemoryPlan { rank: GroupRank::ALONE, sizes, capacities, ..target_plan.clone() };
        let pace = Pace::new(&model.spec);
        let mut runner =
            Self { forward: target.load_drafter(Arc::new(model), &plan)?, memory, pace };
        for _ in 0..TRIAL_RUNS {
            let mut context = runner.new_context(0);
            let state = runner.reads_states().then(|| vec![1.0; runner.spec().state_width()]);
            let rows = context.speculate(0, state.unwrap_or_default());
            runner.run(vec![(rows, Some(Sampler::default()))])?;
        }
        Ok(runner)
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.forward.model().spec
    }

    pub fn reads_states(&self) -> bool {
        self.spec().is_prediction_layer()
    }

    pub fn new_context(&self, slot: usize) -> Context {
        Context::new(slot, self.memory.context_tokens, self.reads_states())
    }

    /// Runs rows of several contexts together. Each that has a sampler gives a token, unless its
    /// logits are not finite. This also returns the seconds that it took.
    pub fn run(
        &mut self,
        all: Vec<(Rows, Option<Sampler>)>,
    ) -> Result<(Vec<Option<Predicted>>, f64)> {
        let (start, vocabulary) = (Instant::now(), self.spec().vocab_size as u32);
        let (mut step, mut work) = (Step { micro_batches: 1, ..Step::default() }, Work::default());
        let (mut tokens, mut states, mut draws) = (Vec::new(), Vec::new(), Vec::new());
        for (rows, sampler) in all {
            let (first, count) = (rows.first_position, rows.tokens.len());
            work = self.pace.with_chunk(work, first..first + count);
            step.sequences.push(StepSequence {
                first_position: first as u32,
                rows: count as u32,
                scored: sampler.is_some().into(),
                adapter: None,
                caches: self.memory.caches(&rows),
            });
            // Models with one tokenizer may still pad their vocabularies differently.
            tokens.extend(rows.tokens.into_iter().map(|it| it.below(vocabulary)));
            states.extend(rows.states);
            draws.extend(sampler.map(|mut sampler| {
                sampler.adjustments.retain(|it| it.token < vocabulary);
                Some(Draw { pick: Pick::Sampled(sampler), alternatives: 0 })
            }));
        }
        let embedded: Vec<_> = tokens.iter().map(|it| Input::Token(it.own())).collect();
        let inputs = Inputs { embedded: &embedded, tokens: &tokens, states: &states };
        self.forward.run(&step, inputs, &mut Alone)?;
        let states = if self.reads_states() { self.forward.last_states()? } else { Vec::new() };
        let mut results = self.forward.sample(draws)?.into_iter();
        self.forward.finish()?;

        let mut states = states.chunks(self.spec().state_width());
        let predicted = step.sequences.iter().map(|sequence| {
            let (scored, state) = (sequence.scored > 0).then(|| (results.next(), states.next()))?;
            Some(Predicted { scored: scored??, state: state.unwrap_or_default().into() })
        });
        let (predicted, seconds) = (predicted.collect(), start.elapsed().as_secs_f64());
        self.pace.observe(work, seconds);
        Ok((predicted, seconds))
    }
}

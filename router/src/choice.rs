//! Decides which track group gets a generation. This has no clock and does no I/O.
//!
//! Groups that the generation will not outgrow soon come first. Among them the least loaded wins,
//! where a slow group's sequences count for more, and a group that has cached the start of the
//! prompt gets a head start. If a group refuses, the next best is tried.

use trackyard_generation::{Failure, Generation, PREFIX_BLOCK_TOKENS, PrefixKey};
use trackyard_wire::generation::MAX_ASKED_KEYS;

/// The shortest prefix that is worth a lookup. Fewer tokens are computed sooner than asked for.
const LEAST_TOKENS: usize = 64;

/// The question to each group of how much of a prompt it has cached.
pub(crate) struct PrefixLookup {
    /// The keys of ever longer prefixes of the prompt.
    pub keys: Vec<PrefixKey>,
    /// The number of tokens from one key to the next.
    stride_tokens: usize,
}

impl PrefixLookup {
    /// Returns the lookup for a generation, or `None` if no answer could change the choice among
    /// that many groups. A prompt that is to be scored is always computed whole.
    pub fn new(generation: &Generation, groups: usize) -> Option<Self> {
        let Generation { prompt, tiles, cache_scope, score_prompt, .. } = generation;
        if groups < 2 || prompt.len() < LEAST_TOKENS || *score_prompt {
            return None;
        }
        let stride = (prompt.len() / PREFIX_BLOCK_TOKENS).div_ceil(MAX_ASKED_KEYS);
        let keys = cache_scope.chain(prompt, 0, tiles).skip(stride - 1).step_by(stride).collect();
        Some(Self { keys, stride_tokens: stride * PREFIX_BLOCK_TOKENS })
    }

    /// Returns how many more sequences than another a group may have and still be the better
    /// choice, given which keys it holds. That grows ever more slowly with the prefix, or a long
    /// system prompt would crowd one group.
    pub fn head_start(&self, held: &[bool]) -> f64 {
        let strides = held.iter().rposition(|&is_held| is_held).map_or(0, |last| last + 1);
        ((strides * self.stride_tokens / LEAST_TOKENS) as f64).sqrt()
    }
}

/// How busy a track group is now.
#[derive(Clone, Copy)]
pub(crate) struct GroupLoad {
    /// The number of this router's sequences on the group.
    pub sequences: usize,
    /// How many times slower than the fastest the group is, or 1 if it does not count as slow.
    pub slowness: f64,
}

impl GroupLoad {
    /// Returns the load with one more sequence. Sequences on a slow group count for more.
    pub fn with_another(self) -> f64 {
        (self.sequences + 1) as f64 * self.slowness
    }
}

/// A track group that takes requests.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    /// The group's index in the caller's list.
    pub index: usize,
    /// The longest sequence that the group can hold.
    pub context_tokens: usize,
    /// The group's [`PrefixLookup::head_start`] for this prompt.
    pub head_start: f64,
}

impl Candidate {
    fn cost(&self, load: GroupLoad) -> f64 {
        // A slow group has the prefix of every stream that leaves it, and must not get it back.
        load.with_another() - if load.slowness > 1.0 { 0.0 } else { self.head_start }
    }
}

/// The search for a group that admits one generation.
pub(crate) struct TrackChoice {
    /// The groups not tried yet: those that the generation will not outgrow soon, and the others.
    untried: [Vec<Candidate>; 2],
    failure: Failure,
}

impl TrackChoice {
    pub fn new(generation: &Generation, candidates: Vec<Candidate>) -> Self {
        let tokens = generation.tokens_so_far();
        Self {
            untried: generation.tracks_that_fit(candidates, |candidate| candidate.context_tokens),
            failure: Failure::Interrupted(format!("no track group holds {tokens} tokens")),
        }
    }

    /// Returns the index of the best group that has not been tried. `load` gives a group's load by
    /// its index, and is asked anew each time, since other generations start meanwhile.
    pub fn take_best(&mut self, load: impl Fn(usize) -> GroupLoad) -> Option<usize> {
        let candidates = self.untried.iter_mut().find(|candidates| !candidates.is_empty())?;
        let costs = candidates.iter().map(|candidate| candidate.cost(load(candidate.index)));
        let (best, _) = costs.enumerate().min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(candidates.swap_remove(best).index)
    }

    /// Records why the last group did not admit the generation.
    pub fn refused(&mut self, failure: Failure) {
        // That one group is full outweighs that another is lost: a place will come.
        if !matches!((&self.failure, &failure), (Failure::Overloaded(_), Failure::Interrupted(_))) {
            self.failure = failure;
        }
    }

    /// Returns the failure to report once no group is left.
    pub fn into_failure(self) -> Failure {
        self.failure
    }
}

#[cfg(test)]
mod tests;

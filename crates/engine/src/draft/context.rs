//! The end of a sequence, as a draft model sees it. This touches no tensor.
//!
//! A draft model's context is short, so its memory and time do not grow with the conversation. A
//! full context starts again from later tokens.

use std::collections::VecDeque;

use crate::layers::History;

/// Consecutive rows of one context, for one run of the draft model.
pub(super) struct Rows {
    pub slot: usize,
    pub first_position: usize,
    pub tokens: Vec<History>,
    /// For a prediction layer, each row's state.
    pub states: Vec<f32>,
    /// The numbers of tokens that a recurrent state has taken in, before the run and after it.
    pub certain: [usize; 2],
}

pub(super) struct Context {
    /// The place in the draft model's caches.
    pub slot: usize,
    capacity: usize,
    /// The position in the sequence at which the context starts.
    first: usize,
    /// The tokens that are in the cache. Those after the first `certain` ran as draft tokens.
    tokens: Vec<u32>,
    certain: usize,
    /// For a prediction layer, the states of the rows after the certain ones. A row's state is the
    /// served model's at the position before it.
    states: Option<VecDeque<Box<[f32]>>>,
}

/// Returns the most tokens that a context of this capacity starts with.
pub(super) fn starting_tokens(capacity: usize) -> usize {
    capacity.div_ceil(2)
}

impl Context {
    pub fn new(slot: usize, capacity: usize, reads_states: bool) -> Self {
        let states = reads_states.then(VecDeque::new);
        Self { slot, capacity, first: 0, tokens: Vec::new(), certain: 0, states }
    }

    fn restart(&mut self, first: usize) {
        (self.first, self.certain) = (first, 0);
        self.tokens.clear();
    }

    /// Takes the served model's states from position `first` on.
    pub fn take_states<'a>(&mut self, first: usize, new: impl Iterator<Item = &'a [f32]>) {
        let Some(states) = &mut self.states else { return };
        let mut next = self.first + self.certain;
        if first + 1 != next + states.len() {
            states.clear();
            next = first + 1;
        }
        states.extend(new.map(Box::from));
        let surplus = states.len().saturating_sub(starting_tokens(self.capacity));
        states.drain(..surplus);
        if next + surplus != self.first + self.certain {
            self.restart(next + surplus);
        }
    }

    /// Drops what has run of rejected draft tokens, and starts again if the context is full.
    pub fn follow(&mut self, sequence: &[u32]) {
        let (next, most) = (self.first + self.certain, starting_tokens(self.capacity));
        let is_full = sequence.len() > self.first + self.capacity;
        match self.states {
            Some(_) if is_full => self.restart(next),
            // Accepted tokens run again, since the served model's states are better than its own.
            Some(_) => self.tokens.truncate(self.certain),
            None if is_full || sequence.len() > next + most => self.restart(sequence.len() - most),
            None => {
                // The last token always runs, for its logits.
                let known = sequence.get(next..sequence.len() - 1).unwrap_or_default();
                let right =
                    self.tokens[self.certain..].iter().zip(known).take_while(|it| it.0 == it.1);
                self.tokens.truncate(self.certain + right.count());
            }
        }
    }

    /// Starts again from the last `count` of the pending tokens.
    pub fn skip_to_last(&mut self, sequence: &[u32], count: usize) {
        if let Some(states) = &mut self.states {
            states.drain(..states.len() - count);
        }
        self.restart(sequence.len() - count);
    }

    /// Returns the position in the context at which the next row runs.
    pub fn position(&self) -> usize {
        self.tokens.len()
    }

    /// Returns how many of the sequence's tokens have yet to run, or zero if they cannot.
    pub fn pending(&self, sequence: &[u32]) -> usize {
        let pending = sequence.len().saturating_sub(self.first + self.position());
        if self.states.as_ref().is_none_or(|states| states.len() == pending) { pending } else { 0 }
    }

    pub fn is_full(&self) -> bool {
        self.position() >= self.capacity
    }

    /// Takes in `count` of the pending tokens.
    pub fn catch_up(&mut self, sequence: &[u32], count: usize) -> Rows {
        let mut tokens = sequence[self.first + self.position()..][..count].to_vec();
        // Many models attend badly unless their text starts with its usual first token.
        if self.position() == 0 && self.states.is_none() {
            tokens[0] = sequence[0];
        }
        let states = self.states.iter_mut().flat_map(|states| states.drain(..count)).flatten();
        let states = states.collect();
        self.extend(&tokens, states, self.position() + count)
    }

    /// Takes in a draft token. `state` is a prediction layer's own after the row before.
    pub fn speculate(&mut self, token: u32, state: Vec<f32>) -> Rows {
        self.extend(&[token], state, self.certain)
    }

    fn extend(&mut self, new: &[u32], states: Vec<f32>, certain: usize) -> Rows {
        let first_position = self.position();
        let tokens = History::of_each(&self.tokens, new.iter().copied()).collect();
        self.tokens.extend(new);
        let certain = [std::mem::replace(&mut self.certain, certain), certain];
        Rows { slot: self.slot, first_position, tokens, states, certain }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(context: &mut Context, sequence: &[u32]) -> (usize, Vec<u32>, Vec<f32>) {
        context.follow(sequence);
        let rows = context.catch_up(sequence, context.pending(sequence));
        (rows.first_position, rows.tokens.iter().map(History::own).collect(), rows.states)
    }

    #[test]
    fn a_model_keeps_its_accepted_tokens_and_restarts_when_it_is_full() {
        let (mut context, text) = (Context::new(0, 8, false), Vec::from_iter(10..30));
        assert_eq!(run(&mut context, &text[..3]), (0, vec![10, 11, 12], vec![]));
        for token in [13, 99] {
            context.speculate(token, Vec::new());
        }
        assert_eq!(run(&mut context, &text[..6]), (4, vec![14, 15], vec![]));
        assert_eq!(run(&mut context, &text[..9]), (0, vec![10, 16, 17, 18], vec![]));
    }

    #[test]
    fn a_prediction_layer_pairs_each_token_with_the_state_before_it() {
        let (mut context, text) = (Context::new(0, 8, true), Vec::from_iter(10..30));
        let states = Vec::from_iter((0..20_u8).map(f32::from));
        context.take_states(0, states[..6].chunks(1));
        assert_eq!(run(&mut context, &text[..7]), (0, vec![13, 14, 15, 16], states[2..6].into()));
        context.speculate(17, vec![-1.0]);
        context.take_states(6, states[6..8].chunks(1));
        assert_eq!(run(&mut context, &text[..9]), (4, vec![17, 18], vec![6.0, 7.0]));
        context.take_states(8, states[8..10].chunks(1));
        context.skip_to_last(&text[..11], 1);
        assert_eq!(run(&mut context, &text[..11]), (0, vec![20], vec![9.0]));
        // A gap in the states starts the context again.
        context.take_states(11, states[11..12].chunks(1));
        assert_eq!(run(&mut context, &text[..13]), (0, vec![22], vec![11.0]));
    }
}

//! The tokens that lead up to a row, for the parts that look them up.

use trackyard_model::MAX_NGRAM_TOKENS;

/// A row's own token, and a few of those before it.
#[derive(Clone, Copy)]
pub(crate) struct History {
    tokens: [u32; MAX_NGRAM_TOKENS],
    count: usize,
}

impl History {
    /// Returns the history of each of `tokens`, which follow `earlier` in their sequence.
    pub fn of_each(
        earlier: &[u32],
        tokens: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = Self> {
        let mut history = Self { tokens: [0; MAX_NGRAM_TOKENS], count: 0 };
        let needed = &earlier[earlier.len().saturating_sub(MAX_NGRAM_TOKENS)..];
        let all = needed.iter().copied().chain(tokens).map(move |token| {
            history.tokens.rotate_right(1);
            history.tokens[0] = token;
            history.count = MAX_NGRAM_TOKENS.min(history.count + 1);
            history
        });
        all.skip(needed.len())
    }

    /// Replaces the tokens that a vocabulary of this size lacks with its last one.
    pub fn below(self, vocabulary: u32) -> Self {
        Self { tokens: self.tokens.map(|token| token.min(vocabulary - 1)), ..self }
    }

    pub fn own(&self) -> u32 {
        self.tokens[0]
    }

    pub fn latest_first(&self) -> &[u32] {
        &self.tokens[..self.count]
    }
}

//! A sequence's position in a compiled grammar, and the memory that it has come to take.

use anyhow::ensure;
use llguidance::TokenParser;

use crate::errors::guarded;

/// llguidance counts the used part of its tables, which grow by doubling.
const TABLE_SLACK: usize = 2;
/// The parser's history has Earley items, rows of them, and an entry for each byte of the text.
const ITEM_BYTES: usize = 8;
const ROW_BYTES: usize = 128;
const TEXT_BYTE_BYTES: usize = 20;

/// A position in a grammar, which gives the mask of the tokens that may follow. A guide is of no
/// more use after an error.
#[derive(Clone)]
pub struct Guide {
    parser: TokenParser,
    tokens: usize,
    history_bytes: usize,
    is_complete: bool,
}

impl Guide {
    pub(crate) fn new(mut parser: TokenParser, tokens: usize) -> anyhow::Result<Self> {
        parser.start_without_prompt();
        // The parser caches its last mask, so no copy of this guide computes the first one again.
        parser.compute_mask()?;
        Ok(Self { parser, tokens, history_bytes: 0, is_complete: false })
    }

    /// Copies the guide. Unlike a clone, the copy does not share the lexer's tables, which grow
    /// with use.
    pub fn independent(&self) -> Self {
        Self { parser: self.parser.deep_clone(), ..*self }
    }

    /// Estimates the memory of the lexer's tables and of the parser's history.
    pub fn bytes(&self) -> Result<u64, String> {
        let lexer = guarded(|| Ok(self.parser.parser.lexer_stats()))?;
        // llguidance leaves out each state's set of lexemes.
        let tables = lexer.num_bytes + lexer.num_states * lexer.num_regexps / 8;
        Ok((TABLE_SLACK * (tables + self.history_bytes)) as u64)
    }

    /// Returns a mask with a bit for each token. The tokens in `ends` are allowed where the text
    /// may end.
    pub fn allowed(&mut self, ends: &[u32]) -> Result<Vec<u32>, String> {
        let mut allowed = guarded(|| self.parser.compute_mask())?;
        let may_end = allowed.get(self.tokens);
        allowed.set(self.tokens, false);
        for &end in ends.iter().filter(|&&end| (end as usize) < self.tokens) {
            allowed.set(end as usize, may_end);
        }
        if allowed.is_zero() {
            return Err("no token can follow".into());
        }
        Ok(allowed.as_slice()[..self.tokens.div_ceil(32)].to_vec())
    }

    pub fn advance(&mut self, tokens: &[u32]) -> Result<(), String> {
        let before = self.parser.parser_stats().clone();
        self.is_complete = guarded(|| {
            for &token in tokens {
                ensure!(self.parser.consume_token(token)? == 0, "it takes tokens back");
            }
            self.parser.check_stop()
        })?;
        let added = self.parser.parser_stats().delta(&before);
        self.history_bytes += added.all_items * ITEM_BYTES
            + added.rows * ROW_BYTES
            + added.definitive_bytes * TEXT_BYTE_BYTES;
        Ok(())
    }

    /// Returns whether nothing but the end can follow.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }
}

//! Compiles a grammar against a model's vocabulary.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use trackyard_generation::Spellings;

use crate::errors::{explain, guarded};
use crate::guide::Guide;
use crate::stack::{STACK_BYTES, with_stack};

/// The limit on a token's length, for which the trie has a field of fixed width.
const MAX_TOKEN_BYTES: usize = 255;

/// Compiles grammars for one vocabulary.
pub struct Compiler {
    factory: ParserFactory,
    tokens: usize,
}

impl Compiler {
    /// Builds the token trie, which takes up to a second for a large vocabulary.
    pub fn new(spellings: &Spellings) -> Result<Self, String> {
        const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let word = |(bytes, is_special): &(Vec<u8>, bool)| match is_special {
            _ if bytes.contains(&MARK) || bytes.len() >= MAX_TOKEN_BYTES => Vec::new(),
            true => [&[MARK], &bytes[..]].concat(),
            false => bytes.clone(),
        };
        // One more token stands for the end, whichever tokens a request ends on.
        let end = (b"<the end>".to_vec(), true);
        let words: Vec<_> = spellings.0.iter().chain([&end]).map(word).collect();
        let tokens = spellings.0.len();
        let mut factory = guarded(|| {
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, tokens as u32), &words);
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
        })?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokens })
    }

    /// Returns a guide at the start of the text. Nothing here bounds the time or the memory that
    /// this takes, so a client's grammar must have passed [`crate::Trials::run`] first.
    pub fn compile(&self, lark: &str) -> Result<Guide, String> {
        let compile = || {
            guarded(|| {
                let grammar = TopLevelGrammar::from_lark(lark.into());
                Guide::new(self.factory.create_parser(grammar)?, self.tokens)
            })
        };
        with_stack(2 * STACK_BYTES, compile).map_err(explain)?
    }
}

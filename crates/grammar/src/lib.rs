//! The tokens that a grammar allows next, from llguidance.
//!
//! A front end tries a grammar to refuse a bad one. A track tries it too, and then compiles and
//! follows it. Errors may quote the request, so they go to the client and never to a log.

mod errors;
mod guide;
mod process;
mod trials;

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
pub use llguidance::regex_to_lark;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use trackyard_generation::Spellings;

use self::errors::{explain, guarded};
pub use self::guide::Guide;
pub use self::process::{Fault, Job, TRIAL_COMMAND, serve_one};
pub use self::trials::{Passed, Refusal, Trials};

/// The trie has a field of fixed width for a token's length.
const MAX_TOKEN_BYTES: usize = 255;

pub const MAX_GRAMMAR_BYTES: usize = 1 << 20;

/// Runs `work` on a thread with this much stack, since llguidance compiles by recursion.
fn with_stack<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(bytes);
        thread.spawn_scoped(scope, work)?.join().map_err(|_| std::io::Error::other("it crashed"))
    })
}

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
    /// this takes, so a client's grammar must have passed [`Trials::run`] first.
    pub fn compile(&self, lark: &str) -> Result<Guide, String> {
        let compile = || {
            guarded(|| {
                let grammar = TopLevelGrammar::from_lark(lark.into());
                Guide::new(self.factory.create_parser(grammar)?, self.tokens)
            })
        };
        with_stack(2 * process::STACK_BYTES, compile).map_err(explain)?
    }
}

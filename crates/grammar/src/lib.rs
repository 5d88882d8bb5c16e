//! The tokens that a grammar allows next, from llguidance.
//!
//! A front end compiles a grammar to refuse a bad one, and a track to follow it. Errors may quote
//! the request, so they go to the client and never to a log.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
pub use llguidance::regex_to_lark;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, panic_utils};
use trackyard_wire::generation::Spellings;

const MAX_ERROR_CHARACTERS: usize = 400;
/// The trie has a field of fixed width for a token's length.
const MAX_TOKEN_BYTES: usize = 255;

pub const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// llguidance compiles by recursion, as deep as a grammar of that size can go. Only what is touched
/// of this takes memory.
const STACK_BYTES: usize = 1 << 30;

/// Without the parser's state, a backtrace, or the numbered lines of a grammar that no client wrote.
fn brief(error: impl std::fmt::Display) -> String {
    let error = format!("{error:#}");
    let is_listing = |line: &str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
    };
    let lines = error.lines().take_while(|line| !line.starts_with('<') && !is_listing(line));
    lines.collect::<Vec<_>>().join("\n").chars().take(MAX_ERROR_CHARACTERS).collect()
}

pub struct Compiler {
    pub digest: [u8; 32],
    factory: ParserFactory,
    tokens: usize,
}

impl Compiler {
    /// Takes up to a second for a large vocabulary.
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
        let factory = panic_utils::catch_unwind(|| {
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, tokens as u32), &words);
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
        });
        let mut factory = factory.map_err(brief)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { digest: spellings.digest(), factory, tokens })
    }

    /// At the start of the text.
    pub fn compile(&self, lark: &str) -> Result<Guide, String> {
        if lark.len() > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar has over {MAX_GRAMMAR_BYTES} bytes"));
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || self.compile_here(lark)).map_err(brief)?;
            thread.join().map_err(|_| "it does not compile")?
        })
    }

    fn compile_here(&self, lark: &str) -> Result<Guide, String> {
        let create = || self.factory.create_parser(TopLevelGrammar::from_lark(lark.into()));
        let parser = panic_utils::catch_unwind(std::panic::AssertUnwindSafe(create));
        let matcher = Matcher::new(Ok(parser.map_err(brief)?));
        match matcher.get_error() {
            Some(error) => Err(brief(error)),
            None => Ok(Guide { matcher, tokens: self.tokens }),
        }
    }
}

/// A place in a grammar.
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    tokens: usize,
}

impl Guide {
    /// Unlike a clone, it shares no tables, which grow with use up to a limit.
    pub fn independent(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), tokens: self.tokens }
    }

    /// A bit for each token. `ends` are among them where the text may end.
    pub fn allowed(&mut self, ends: &[u32]) -> Result<Vec<u32>, String> {
        let mut allowed = self.matcher.compute_mask().map_err(brief)?;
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
        self.matcher.consume_tokens(tokens).map_err(brief)
    }

    /// Nothing but the end can follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

//! Turns llguidance's errors and panics into what is wrong with a client's schema or regex.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use llguidance::panic_utils::catch_unwind;

const MAX_ERROR_CHARACTERS: usize = 400;

pub(crate) const LIKELY_CAUSES: &str = "look for very many properties or alternatives, deep \
    nesting, or an allOf of several anyOf, whose cases multiply";
const TOO_MANY_RULES: &str = "it expands to more rules than a grammar can have";
const TOO_MANY_WAYS: &str = "too many alternatives are open at one place of the answer; use fewer \
    optional properties in one object, or fewer cases in one anyOf";
const PATTERNS_TOO_COMPLEX: &str = "its patterns, enums and limits on lengths are too complex; \
    use fewer, or smaller counts of repetitions";
const TOO_DEEP: &str = "it is nested too deeply";

/// Words in llguidance's message for each of its limits, and what they mean to a client.
const LIMITS: [(&str, &str); 16] = [
    ("u16::MAX", TOO_MANY_RULES),
    ("CSymIdx out of range", TOO_MANY_RULES),
    ("grammar size (number of symbols) too big", TOO_MANY_RULES),
    ("schema too large", TOO_MANY_RULES),
    ("Current row has", TOO_MANY_WAYS),
    ("Too many items", TOO_MANY_WAYS),
    ("initial lexer configuration", PATTERNS_TOO_COMPLEX),
    ("fuel exhausted", PATTERNS_TOO_COMPLEX),
    ("lexer precomputation failed", PATTERNS_TOO_COMPLEX),
    ("too many expressions constructed", PATTERNS_TOO_COMPLEX),
    ("too many states", PATTERNS_TOO_COMPLEX),
    ("lexer error", PATTERNS_TOO_COMPLEX),
    ("stack level exceeded", TOO_DEEP),
    ("too deeply nested", TOO_DEEP),
    ("oneOf constraints are not supported", "the cases of a oneOf overlap; use anyOf"),
    ("panic: ", "it combines keywords or numbers in a way that is not supported"),
];

/// Rewrites an error for a client. This leaves out the parser's state, a backtrace, and the lines
/// and positions of a grammar that no client wrote.
pub(crate) fn explain(error: impl Display) -> String {
    let error = format!("{error:#}");
    let is_listing = |line: &str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
    };
    let lines = error.lines().take_while(|line| !line.starts_with('<') && !is_listing(line));
    let error = lines.collect::<Vec<_>>().join("\n");
    let position = error.split_once("): ").filter(|_| error.starts_with("at "));
    let error = position.map_or(&*error, |(_, rest)| rest);
    let error = error.trim_start_matches("failed to compile JSON schema: ");
    match LIMITS.iter().find(|(words, _)| error.contains(words)) {
        Some((_, TOO_MANY_RULES)) => format!("{TOO_MANY_RULES}; {LIKELY_CAUSES}"),
        Some((_, meaning)) => (*meaning).into(),
        None => error.chars().take(MAX_ERROR_CHARACTERS).collect(),
    }
}

/// Runs a call into llguidance, which reports some of its limits by a panic.
pub(crate) fn guarded<T>(call: impl FnOnce() -> anyhow::Result<T>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(explain)
}

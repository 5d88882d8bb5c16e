//! Constrained decoding: the tokens that a grammar allows next, from llguidance.
//!
//! A [`Compiler`] turns a grammar in Lark into a [`Guide`], which gives a token mask at each step
//! of a sequence. A client's grammar can take any time or memory to compile, so [`Trials`] first
//! tries it in a child process with limits. A front end does that to refuse a bad grammar. A track
//! does it too, and then compiles the grammar and follows it.
//!
//! Start reading at `guide.rs`. Errors may quote the request, so they go to the client and never to
//! a log.

mod compiler;
mod errors;
mod guide;
mod process;
mod stack;
mod trials;

pub use llguidance::regex_to_lark;

pub use self::compiler::Compiler;
pub use self::guide::Guide;
pub use self::process::{Fault, Job, TRIAL_COMMAND, serve_one};
pub use self::trials::{Passed, Refusal, Trials};

/// The limit on a grammar's text.
pub const MAX_GRAMMAR_BYTES: usize = 1 << 20;

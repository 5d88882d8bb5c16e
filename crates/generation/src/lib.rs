//! What is asked of the engine, and what it answers: token ids, tiles and grammars, never chat.
//!
//! The front end builds a [`Generation`], the wire carries it, and the engine answers it with
//! [`Event`]s. This crate does no I/O, so all three can depend on it. Start with `request.rs`.
//!
//! These types travel between nodes as they are, so their fields and variants are part of the wire
//! protocol.

mod event;
mod grammar;
mod prefix;
mod request;
mod sampling;
mod tile;

pub use event::{Event, Failure, FinishReason, ScoredToken};
pub use grammar::{Grammar, Spellings};
pub use prefix::{PREFIX_BLOCK_TOKENS, PageName, PrefixKey};
pub use request::{Generation, MAX_TOP_LOGPROBS};
pub use sampling::Sampling;
pub use tile::Tile;

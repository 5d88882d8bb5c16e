//! Speculative decoding: the sources of draft tokens.
//!
//! A drafter only proposes. The scheduler decides which proposals pay for their rows, and the
//! engine accepts a draft token only if the model samples it too. So no drafter changes an answer.

mod drafter;
mod ngram;

pub use drafter::{Draft, Drafter, Proposal};
pub use ngram::NgramDrafter;

//! Speculative decoding: the sources of draft tokens.
//!
//! A drafter only proposes. The scheduler decides which proposals pay for their rows, and the
//! engine accepts a draft token only if the model samples it too. So no drafter changes an answer.

mod context;
mod drafter;
mod model;
mod ngram;
mod odds;
mod runner;
#[cfg(test)]
mod tests;

pub use drafter::{Draft, Drafted, Drafter, Forecast, Proposal};
pub use model::ModelDrafter;
pub use ngram::NgramDrafter;
pub use runner::DraftMemory;

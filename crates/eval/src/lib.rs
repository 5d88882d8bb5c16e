//! Measures a model's quality, alone or against a reference. `docs/evaluation.md` has the methods.
//!
//! A [`Task`] asks a [`Server`] problems that have one right answer. A [`Tally`] sums up a model's
//! [`Prediction`]s for a text, as perplexity and KL divergence, and [`Echoes`] gets such
//! predictions from a server. Both kinds of measurement end in [`Figure`]s, each an [`Estimate`]
//! with its confidence interval. Start reading at `task.rs` or `predictions.rs`.

mod answers;
mod echoes;
mod files;
mod intervals;
mod predictions;
mod retrieval;
mod table;
mod task;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

pub use self::echoes::Echoes;
pub use self::files::read_text;
pub use self::intervals::Estimate;
pub use self::predictions::{Chunking, Prediction, Tally};
pub use self::task::{Outcome, Task};

/// An OpenAI-compatible API, and one of its models.
pub trait Server {
    /// Posts `body` with its `model` set, and returns the reply.
    fn post(&self, path: &str, body: Value) -> impl Future<Output = Result<Value>>;
}

/// One measured result of a task.
#[derive(Serialize)]
pub struct Figure {
    pub task: String,
    pub measure: &'static str,
    #[serde(flatten)]
    pub estimate: Estimate,
    /// The number of tokens or problems behind the estimate.
    pub count: usize,
}

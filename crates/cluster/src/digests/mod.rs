//! The digests of the model's weights as they were first loaded, to which later copies are held.
//!
//! etcd keeps them as a log of batches under `digests/NUMBER`. A batch is written only by a node
//! that has read all earlier ones, so the first writer of a digest wins. Every node also remembers
//! the whole log: it checks copies while etcd is away, and writes back what etcd has lost.

mod check;
mod log;
mod state;
#[cfg(test)]
mod tests;

pub use check::WeightsCheck;
pub(crate) use log::{Log, PREFIX, next_key};
pub use state::DigestMismatch;
pub(crate) use state::Digests;

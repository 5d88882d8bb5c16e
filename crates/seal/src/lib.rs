//! Private mode: whom to trust, the evidence that a node deserves it, and requests that only such a
//! node can read. docs/security.md has the formats.

mod answer;
mod digest;
mod envelope;
mod evidence;
mod identity;
mod policy;
pub mod relay;
#[cfg(test)]
mod tests;
mod tpm;

pub use answer::{AnswerReader, AnswerWriter, CHUNK_BYTES};
pub use digest::Digest;
pub use envelope::{MAX_ENVELOPE_BYTES, Mailbox, Recipient};
pub use evidence::{Claims, Settings, Swap};
pub use identity::Identity;
pub use policy::{AttestationKey, Limits, ModelPolicy, Policy, Release};
pub use tpm::Tpm;

/// Every refusal says which check has failed.
fn failed(check: &str, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!("the {check} check failed: {cause}")
}

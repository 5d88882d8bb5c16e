//! Private mode: whom to trust, the evidence that a node deserves it, and requests that only such a
//! node can read. docs/security.md has the formats.
//!
//! - A [`Policy`] lists the machines, releases and model that a client trusts.
//! - A node's [`Identity`] has its [`Tpm`] sign its [`Claims`], which [`Policy::verify`] checks.
//! - A [`Recipient`] seals a request that only that track's [`Mailbox`] opens.
//! - [`AnswerWriter`] and [`AnswerReader`] carry the answer back.
//!
//! Start reading at `policy.rs`, and then at `envelope.rs`.

mod answer;
mod digest;
mod envelope;
mod evidence;
mod identity;
mod policy;
pub mod relay;
mod settings;
#[cfg(test)]
mod tests;
mod tpm;

pub use answer::{AnswerReader, AnswerWriter, CHUNK_BYTES};
pub use digest::Digest;
pub use envelope::{MAX_ENVELOPE_BYTES, Mailbox, Recipient};
pub use evidence::Claims;
pub use identity::Identity;
pub use policy::{AttestationKey, Limits, ModelPolicy, Policy, Release};
pub use settings::{Settings, Swap};
pub use tpm::Tpm;

/// Returns the error for a refusal, which always names the check that has failed.
fn failed(check: &str, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!("the {check} check failed: {cause}")
}

//! What a node claims to be, and the hardware's signature on that.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::tpm::Quote;
use crate::{Digest, Policy, Settings, failed};

const VERSION: u32 = 1;

/// What a node says that it runs, and its public keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claims {
    pub binary: Digest,
    /// The digest that a policy has as [`crate::ModelPolicy::checksums`].
    pub model: Digest,
    pub settings: Settings,
    /// The digest of the policy under which the node checks its peers.
    pub policy: Digest,
    #[serde(with = "hex")]
    pub hpke_key: Vec<u8>,
    /// The digest of the SubjectPublicKeyInfo of the node's TLS key.
    pub tls_key: Digest,
    /// The node's own clock, by which envelopes expire.
    pub age_ms: u64,
}

/// The hardware's signature. Another kind, such as a report of SEV-SNP or TDX, would carry the same
/// 32 bytes of [`binding`].
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Proof {
    Tpm2(Quote),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Evidence {
    version: u32,
    /// The [`Claims`] in JSON, which is signed as it stands.
    claims: String,
    proof: Proof,
}

pub(crate) fn binding(nonce: [u8; 32], claims: &str) -> Digest {
    Digest::of([b"trackyard evidence 1", &nonce[..], claims.as_bytes()].concat())
}

impl Evidence {
    pub fn new(claims: String, proof: Proof) -> Self {
        Self { version: VERSION, claims, proof }
    }
}

impl Policy {
    /// Checks evidence against this policy and the caller's nonce, and returns its claims.
    pub fn verify(&self, evidence: &[u8], nonce: [u8; 32]) -> Result<Claims> {
        let unreadable = |cause| failed("format", format!("the evidence is unreadable: {cause}"));
        let Evidence { version, claims, proof } =
            serde_json::from_slice(evidence).map_err(unreadable)?;
        ensure!(version == VERSION, failed("format", format!("it has version {version}")));
        let signed = match proof {
            Proof::Tpm2(quote) => quote.verify(&self.keys)?,
        };
        let cause = "the quote is stale, or was made for other claims";
        ensure!(signed == binding(nonce, &claims).0, failed("freshness", cause));
        let claims: Claims = serde_json::from_str(&claims).map_err(unreadable)?;
        self.admits(claims.binary, claims.model, &claims.settings)?;
        let cause = "it checks its peers under another policy";
        ensure!(claims.policy == self.digest(), failed("policy", cause));
        Ok(claims)
    }
}

//! A compute node's keys and claims, and how nodes check each other.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Mutex;
use trackyard_wire::{Attestor, Credentials};

use crate::evidence::{Evidence, Proof, binding};
use crate::{Claims, Digest, Mailbox, Policy, Settings, Tpm, failed};

/// A private compute node's keys, and its means to prove what it runs.
pub struct Identity {
    pub mailbox: Arc<Mailbox>,
    policy: Policy,
    claims: Claims,
    /// The lock makes quotes wait here, and not each on a blocking thread.
    tpm: Mutex<Tpm>,
}

impl Identity {
    /// Makes the node's keys. It fails if peers with this policy would refuse the node.
    pub fn new(
        policy: Policy,
        tpm: Tpm,
        binary: Digest,
        model: Digest,
        settings: Settings,
        shared: Credentials,
    ) -> Result<(Self, Credentials)> {
        let (mailbox, (credentials, tls_key)) = (Mailbox::new()?, shared.with_own_key()?);
        let claims = Claims {
            binary,
            model,
            settings,
            policy: policy.digest(),
            hpke_key: mailbox.recipient().key,
            tls_key: Digest::of(tls_key),
            age_ms: 0,
        };
        policy.verify(&attest(&tpm, &claims, [0; 32])?, [0; 32])?;
        Ok((Self { mailbox: mailbox.into(), policy, claims, tpm: tpm.into() }, credentials))
    }

    async fn attest(&self, nonce: [u8; 32]) -> Result<Bytes> {
        let turn = self.tpm.lock().await;
        let (tpm, claims) =
            (turn.clone(), Claims { age_ms: self.mailbox.age_ms(), ..self.claims.clone() });
        tokio::task::spawn_blocking(move || attest(&tpm, &claims, nonce)).await?
    }
}

fn attest(tpm: &Tpm, claims: &Claims, nonce: [u8; 32]) -> Result<Bytes> {
    let claims = serde_json::to_string(claims)?;
    let proof = Proof::Tpm2(tpm.quote(binding(nonce, &claims))?);
    Ok(serde_json::to_vec(&Evidence::new(claims, proof))?.into())
}

impl Attestor for Identity {
    fn evidence(&self, nonce: [u8; 32]) -> BoxFuture<'_, Result<Option<Bytes>, String>> {
        self.attest(nonce).map(|made| made.map(Some).map_err(|cause| format!("{cause:#}"))).boxed()
    }

    fn verify(&self, evidence: &[u8], nonce: [u8; 32], tls_key: &[u8]) -> Result<(), String> {
        Attestor::verify(&self.policy, evidence, nonce, tls_key)
    }
}

/// A router's attestor, which only checks others. Nobody relies on its checks, but they keep work
/// from nodes that others would refuse.
impl Attestor for Policy {
    fn evidence(&self, _: [u8; 32]) -> BoxFuture<'_, Result<Option<Bytes>, String>> {
        async { Ok(None) }.boxed()
    }

    fn verify(&self, evidence: &[u8], nonce: [u8; 32], tls_key: &[u8]) -> Result<(), String> {
        let verify = || {
            let is_own = Policy::verify(self, evidence, nonce)?.tls_key == Digest::of(tls_key);
            ensure!(is_own, failed("link", "it shows the quote of another node"));
            Ok(())
        };
        verify().map_err(|cause| cause.to_string())
    }
}

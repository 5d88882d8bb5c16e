//! In private mode, the two ends of a new link prove what they are before anything else travels.
//!
//! The nonce is exported from the link's TLS secrets, so it is fresh, and of no use on another
//! link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::future::BoxFuture;
use quinn::Connection;
use serde::{Deserialize, Serialize};

use crate::tls::peer_key;
use crate::{Channel, Error, Result};

pub(crate) type Verdict<T> = std::result::Result<T, String>;

/// Makes and checks evidence, of which this crate knows nothing.
pub trait Attestor: Send + Sync + 'static {
    /// Makes this node's evidence for a nonce. A node that only checks others returns `None`.
    fn evidence(&self, nonce: [u8; 32]) -> BoxFuture<'_, Verdict<Option<Bytes>>>;
    /// Checks a peer's evidence. `tls_key` is that of the peer, as a SubjectPublicKeyInfo.
    fn verify(&self, evidence: &[u8], nonce: [u8; 32], tls_key: &[u8]) -> Verdict<()>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Challenge {
    pub nonce: [u8; 32],
    /// The asker's own evidence, made for the link's nonce.
    pub evidence: Option<Bytes>,
}

pub(crate) type Proof = Verdict<Bytes>;

pub(crate) fn link_nonce(connection: &Connection) -> Result<[u8; 32]> {
    let mut nonce = [0; 32];
    let exported = connection.export_keying_material(&mut nonce, b"EXPORTER-trackyard-quote", b"");
    exported.map(|()| nonce).map_err(|_| Error::Tls("the link exports no nonce".into()))
}

pub(crate) fn verify(
    attestor: &dyn Attestor,
    connection: &Connection,
    evidence: &[u8],
) -> Result<()> {
    let verdict = attestor.verify(evidence, link_nonce(connection)?, &peer_key(connection)?);
    verdict.map_err(Error::Unattested)
}

/// A link that this node has accepted, and whether its peer has been attested.
pub(crate) struct InboundLink {
    pub connection: Connection,
    pub has_all_roles: bool,
    attestor: Option<Arc<dyn Attestor>>,
    is_attested: AtomicBool,
}

impl InboundLink {
    pub fn new(connection: Connection, attestor: Option<Arc<dyn Attestor>>) -> Self {
        let has_all_roles = crate::rights::has_all_roles(&connection);
        Self { connection, has_all_roles, is_attested: attestor.is_none().into(), attestor }
    }

    /// Fails if the peer may not open a stream that carries activations or weights.
    pub fn check(&self) -> Result<()> {
        let refusal = || Error::Unattested("this node is private, and that one unattested".into());
        self.is_attested.load(Ordering::Relaxed).then_some(()).ok_or_else(refusal)
    }

    async fn prove(&self, Challenge { nonce, evidence }: Challenge) -> Proof {
        let unattested = "it is unattested: it does not run with --private";
        let attestor = self.attestor.as_deref().ok_or(unattested)?;
        if let Some(evidence) = evidence {
            let verdict = verify(attestor, &self.connection, &evidence);
            verdict.map_err(|cause| format!("it refuses this node: {cause}"))?;
            self.is_attested.store(true, Ordering::Relaxed);
        }
        Ok(attestor.evidence(nonce).await?.ok_or(unattested)?)
    }

    pub async fn answer(&self, mut channel: Channel<Proof, Challenge>) -> Result<()> {
        let proof = self.prove(channel.expect().await?).await;
        channel.send(&proof).await.map(drop)
    }
}

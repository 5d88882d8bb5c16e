//! What a peer's certificate allows, and the keys that have been removed from the cluster.

use std::collections::BTreeSet;

use quinn::Connection;
use rustls::client::verify_server_name;
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::delegation::NODE_NAME;

/// The name in a joined machine's certificate, which allows only the expert role.
pub(crate) const EXPERT_NAME: &str = "expert.trackyard.internal";
pub(crate) const REMOVED: &str = "the machine has been removed from the cluster";

/// The SHA-256 of a SubjectPublicKeyInfo, in hex.
pub type KeyId = String;
pub type RemovedKeys = watch::Receiver<BTreeSet<KeyId>>;

pub(crate) fn key_id(public_key: &[u8]) -> KeyId {
    hex::encode(Sha256::digest(public_key))
}

/// Returns whether the peer may take any role, and not only that of an expert node.
pub(crate) fn has_all_roles(connection: &Connection) -> bool {
    let named = || {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        let own = ParsedCertificate::try_from(chain.first()?).ok()?;
        verify_server_name(&own, &NODE_NAME.try_into().ok()?).ok()
    };
    named().is_some()
}

/// Closes the connection once its peer's key has been removed, and then completes.
pub(crate) async fn close_when_removed(connection: &Connection, mut removed: RemovedKeys) {
    let key = crate::tls::peer_key(connection).map(|key| key_id(&key)).unwrap_or_default();
    if removed.wait_for(|keys| keys.contains(&key)).await.is_err() {
        std::future::pending().await
    }
    connection.close(0_u8.into(), REMOVED.as_bytes());
}

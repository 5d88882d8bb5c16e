//! Two nodes speak the newest version of the protocol that both know, which ALPN picks.

use std::ops::RangeInclusive;

use quinn::crypto::rustls::HandshakeData;
use quinn::{Connection, ConnectionError, TransportErrorCode};

use crate::Error;

pub(crate) type Versions = RangeInclusive<u16>;

/// The versions that this release speaks. A change to any frame needs a new version. The newest of
/// the release before must stay in the range, so that a cluster can be upgraded and rolled back
/// while it serves.
pub(crate) const VERSIONS: Versions = 1..=2;
/// The version that brought pages, seeds, tenants and sums that are packed in bits.
pub const SECOND_VERSION: u16 = 2;
const PREFIX: &str = "trackyard/";
/// TLS's alert `no_application_protocol`.
pub(crate) const NONE_IN_COMMON: u8 = 120;

/// Returns the ALPN names, newest first, since a server takes the first of its own that the client
/// has.
pub(crate) fn offer(versions: &Versions) -> Vec<Vec<u8>> {
    versions.clone().rev().map(|version| format!("{PREFIX}{version}").into()).collect()
}

pub(crate) fn agreed(connection: &Connection) -> Option<u16> {
    let protocol = connection.handshake_data()?.downcast::<HandshakeData>().ok()?.protocol?;
    str::from_utf8(&protocol).ok()?.strip_prefix(PREFIX)?.parse().ok()
}

pub(crate) fn explain(cause: ConnectionError, versions: &Versions) -> Error {
    match cause {
        ConnectionError::ConnectionClosed(close)
            if close.error_code == TransportErrorCode::crypto(NONE_IN_COMMON) =>
        {
            let (oldest, newest) = (versions.start(), versions.end());
            Error::Link(format!(
                "it speaks no wire version from {oldest} to {newest}; upgrade one release at a time"
            ))
        }
        cause => Error::link(cause),
    }
}

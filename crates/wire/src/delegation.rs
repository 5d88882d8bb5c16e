//! A private node's own TLS key, which the cluster's shared certificate vouches for.
//!
//! The CA's key is gone, so the node signs its certificate with `tls.key`, and sends it ahead of
//! `tls.crt`. That gives no more than the shared key does: what sets the node apart is its quote.

use std::sync::Arc;

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    RootCertStore, SignatureScheme,
};

use crate::rights::EXPERT_NAME;

/// A certificate for all roles carries this name, so that addresses are free to change.
pub(crate) const NODE_NAME: &str = "node.trackyard.internal";

/// The certificates that a peer has sent: its own, and then those that vouch for it.
#[derive(Clone, Copy)]
struct Chain<'a> {
    first: &'a CertificateDer<'a>,
    rest: &'a [CertificateDer<'a>],
}

pub(crate) fn node_params(name: &str) -> Result<CertificateParams, rcgen::Error> {
    let mut node = CertificateParams::new([name.into()])?;
    node.distinguished_name.push(DnType::CommonName, name);
    node.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(node)
}

/// Signs a certificate for `own` with the shared key. It names itself as its issuer, whatever the
/// subject of `tls.crt` is.
pub(crate) fn certify(
    own: &KeyPair,
    shared_key_pem: &str,
) -> Result<CertificateDer<'static>, rcgen::Error> {
    let issuer = Issuer::new(node_params(NODE_NAME)?, KeyPair::from_pem(shared_key_pem)?);
    Ok(node_params(NODE_NAME)?.signed_by(own, &issuer)?.into())
}

/// Checks the fixed names in both directions, and leaves the CA to rustls.
#[derive(Debug)]
pub(crate) struct Verifier {
    pub servers: Arc<dyn ServerCertVerifier>,
    pub clients: Arc<dyn ClientCertVerifier>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Checks that the key of `shared` has signed `own`.
    fn vouches(
        &self,
        own: &CertificateDer,
        shared: &CertificateDer,
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut anchors = RootCertStore::empty();
        anchors.add(own.clone())?;
        anchors.add(shared.clone())?;
        anchors.roots[1].subject = anchors.roots[0].subject.clone();
        anchors.roots.remove(0);
        let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&own, &anchors, &[], now, all)
    }

    fn verify<T>(
        &self,
        chain: Chain,
        now: UnixTime,
        by_ca: impl Fn(Chain, &ServerName) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // rustls checks only a client's issuer, and an authority may serve others besides this
        // cluster.
        let check = |chain: Chain, name: &str| {
            let name = name.try_into().map_err(|_| CertificateError::NotValidForName)?;
            let verified = by_ca(chain, &name)?;
            verify_server_name(&ParsedCertificate::try_from(chain.first)?, &name).map(|()| verified)
        };
        let direct = check(chain, NODE_NAME).or_else(|it| check(chain, EXPERT_NAME).or(Err(it)));
        // A joined machine vouches for no key, since it could give that key every role.
        direct.or_else(|cause| match chain.rest.split_first() {
            Some((shared, rest)) if self.vouches(chain.first, shared, now).is_ok() => {
                check(Chain { first: shared, rest }, NODE_NAME)
            }
            _ => Err(cause),
        })
    }
}

/// Implements the checks of signatures, for a verifier that has `algorithms`.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}
pub(crate) use handshake_signatures;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        first: &CertificateDer,
        rest: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(Chain { first, rest }, now, |Chain { first, rest }, name| {
            self.servers.verify_server_cert(first, rest, name, &[], now)
        })
    }

    handshake_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.clients.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        first: &CertificateDer,
        rest: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(Chain { first, rest }, now, |Chain { first, rest }, _| {
            self.clients.verify_client_cert(first, rest, now)
        })
    }

    handshake_signatures!();
}

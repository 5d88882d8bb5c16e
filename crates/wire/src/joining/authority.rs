//! A cluster's CA, and the certificates that it issues.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, PublicKeyData, SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::delegation::{NODE_NAME, node_params};
use crate::rights::{EXPERT_NAME, KeyId, key_id};
use crate::tls::invalid;
use crate::{Credentials, Error, Result};

/// The SHA-256 of a CA's certificate.
pub type Fingerprint = [u8; 32];

/// A CA's certificate and key, in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    certificate: String,
    key: String,
}

/// A P-256 public key, as an uncompressed point.
#[derive(Serialize, Deserialize)]
pub struct PublicKey(pub(super) Vec<u8>);

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}

impl PublicKey {
    pub fn id(&self) -> KeyId {
        key_id(&self.subject_public_key_info())
    }
}

pub(super) fn cannot_make(cause: rcgen::Error) -> Error {
    invalid("cannot make certificates", cause)
}

fn ca_params() -> CertificateParams {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, "Trackyard cluster CA");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    ca
}

impl Authority {
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate().map_err(cannot_make)?;
        let certificate = ca_params().self_signed(&key).map_err(cannot_make)?.pem();
        Ok(Self { certificate, key: key.serialize_pem() })
    }

    pub(super) fn der(&self) -> Result<CertificateDer<'static>> {
        CertificateDer::from_pem_slice(self.certificate.as_bytes())
            .map_err(|cause| invalid("the CA's certificate", cause))
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        Ok(Sha256::digest(self.der()?).into())
    }

    /// Returns the CA's certificate and a new one for the key, in PEM.
    fn issue(&self, name: &str, key: &impl PublicKeyData) -> Result<[String; 2]> {
        let issue = || {
            let mut params = node_params(name)?;
            params.use_authority_key_identifier_extension = true;
            params.signed_by(key, &Issuer::new(ca_params(), KeyPair::from_pem(&self.key)?))
        };
        Ok([self.certificate.clone(), issue().map_err(cannot_make)?.pem()])
    }

    /// Makes a key and a certificate that allows every role.
    pub fn credentials(&self) -> Result<Credentials> {
        let key = KeyPair::generate().map_err(cannot_make)?;
        let [ca, certificate] = self.issue(NODE_NAME, &key)?;
        Credentials::from_pems([ca, certificate, key.serialize_pem()])
    }

    /// Returns the CA's certificate, and one for the key that allows only the expert role.
    pub fn certify_expert(&self, key: &PublicKey) -> Result<[String; 2]> {
        self.issue(EXPERT_NAME, key)
    }
}

//! The cluster's certificates. A peer is whoever holds one with the fixed name from the cluster's
//! CA.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{KeyPair, PublicKeyData};
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{RootCertStore, version::TLS13};

use crate::delegation::{Verifier, certify};
use crate::joining::Authority;
use crate::version::{self, VERSIONS, Versions};
use crate::{Error, Result};

/// The files' names, which are those of a Kubernetes TLS secret.
const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

pub(crate) fn invalid(what: impl Display, cause: impl Display) -> Error {
    Error::Tls(format!("{what}: {cause}"))
}

/// Returns the key that the peer has proved to hold, as a SubjectPublicKeyInfo.
pub(crate) fn peer_key(connection: &quinn::Connection) -> Result<Vec<u8>> {
    let key = || {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        Some(ParsedCertificate::try_from(chain.first()?).ok()?.subject_public_key_info().to_vec())
    };
    key().ok_or_else(|| Error::Tls("it has no certificate".into()))
}

fn read_files(folder: &Path) -> Result<[String; 3]> {
    let [ca, certificate, key] = FILES.map(|name| {
        let path = folder.join(name);
        std::fs::read_to_string(&path).map_err(|cause| invalid(path.display(), cause))
    });
    Ok([ca?, certificate?, key?])
}

#[derive(Clone)]
pub struct Credentials {
    /// The CA's certificate, and this node's certificate and key.
    pems: [String; 3],
    /// The folder that the PEM files were read from.
    folder: Option<PathBuf>,
    /// A key of this process alone, which is used instead of the shared key.
    own_key: Option<Arc<KeyPair>>,
}

impl Credentials {
    /// Makes a new CA and a certificate from it. The CA's key is thrown away: all nodes share the
    /// one certificate.
    pub fn generate() -> Result<Self> {
        Authority::generate()?.credentials()
    }

    /// Takes the CA's certificate, a node's certificate and its key.
    pub fn from_pems(pems: [String; 3]) -> Result<Self> {
        let credentials = Self { pems, folder: None, own_key: None };
        credentials.configs(&VERSIONS).map(|_| credentials)
    }

    pub fn pems(&self) -> &[String; 3] {
        &self.pems
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let credentials =
            Self { pems: read_files(folder)?, folder: Some(folder.into()), own_key: None };
        credentials.configs(&VERSIONS).map_err(|cause| invalid(folder.display(), cause))?;
        Ok(credentials)
    }

    /// Adds a key that only this process has, and also returns its SubjectPublicKeyInfo.
    pub fn with_own_key(self) -> Result<(Self, Vec<u8>)> {
        let key = KeyPair::generate().map_err(|cause| invalid("cannot make a key", cause))?;
        let public = key.subject_public_key_info();
        Ok((Self { own_key: Some(key.into()), ..self }, public))
    }

    /// Returns the credentials that the folder has now, if they differ from these.
    pub(crate) fn renewed(&self) -> Result<Option<Self>> {
        match &self.folder {
            Some(folder) if read_files(folder)? != self.pems => {
                Ok(Some(Self { own_key: self.own_key.clone(), ..Self::read(folder)? }))
            }
            _ => Ok(None),
        }
    }

    /// Writes the files, but never over existing ones: new certificates would lock out every
    /// running node.
    pub fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).map_err(|cause| invalid(folder.display(), cause))?;
        let paths = FILES.map(|name| folder.join(name));
        if let Some(path) = paths.iter().find(|path| path.exists()) {
            return Err(invalid(path.display(), "it exists already; nothing was written"));
        }
        for ((path, pem), mode) in paths.iter().zip(&self.pems).zip([0o644, 0o644, 0o600]) {
            let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
            let written = file.and_then(|mut file| file.write_all(pem.as_bytes()));
            written.map_err(|cause| invalid(path.display(), cause))?;
        }
        Ok(())
    }

    fn certificates(&self, file: usize) -> Result<Vec<CertificateDer<'static>>> {
        let parsed = CertificateDer::pem_slice_iter(self.pems[file].as_bytes());
        match parsed.collect::<std::result::Result<Vec<_>, _>>() {
            Ok(found) if found.is_empty() => Err(invalid(FILES[file], "it holds no certificate")),
            result => result.map_err(|cause| invalid(FILES[file], cause)),
        }
    }

    pub(crate) fn roots(&self) -> Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates(0)? {
            roots.add(certificate).map_err(|cause| invalid(FILES[0], cause))?;
        }
        Ok(Arc::new(roots))
    }

    /// Returns the certificates that this node shows, and its key.
    pub(crate) fn identity(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let mut chain = self.certificates(1)?;
        let key = PrivateKeyDer::from_pem_slice(self.pems[2].as_bytes());
        let mut key = key.map_err(|cause| invalid(FILES[2], cause))?;
        if let Some(own) = &self.own_key {
            chain.insert(0, certify(own, &self.pems[2]).map_err(|cause| invalid(FILES[2], cause))?);
            key = PrivateKeyDer::Pkcs8(own.serialize_der().into());
        }
        Ok((chain, key))
    }

    pub(crate) fn configs(
        &self,
        versions: &Versions,
    ) -> Result<(QuicServerConfig, QuicClientConfig)> {
        let (roots, (chain, key)) = (self.roots()?, self.identity()?);
        let build = || {
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            let verifier = Arc::new(Verifier {
                clients: WebPkiClientVerifier::builder_with_provider(
                    roots.clone(),
                    provider.clone(),
                )
                .build()?,
                servers: WebPkiServerVerifier::builder_with_provider(roots, provider.clone())
                    .build()?,
                algorithms: provider.signature_verification_algorithms,
            });
            let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&TLS13])?
                .with_client_cert_verifier(verifier.clone())
                .with_single_cert(chain.clone(), key.clone_key())?;
            let mut client = rustls::ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&TLS13])?
                .dangerous()
                .with_custom_certificate_verifier(verifier)
                .with_client_auth_cert(chain, key)?;
            server.alpn_protocols = version::offer(versions);
            client.alpn_protocols = version::offer(versions);
            Ok((server.try_into()?, client.try_into()?))
        };
        build().map_err(|cause: Box<dyn std::error::Error>| invalid("tls.crt and tls.key", cause))
    }

    /// Returns these credentials, but showing the certificate of `other` as the one that vouches
    /// for them.
    #[cfg(test)]
    pub(crate) fn posing_as(mut self, other: &Self) -> Self {
        self.pems[1].clone_from(&other.pems[1]);
        self.trusting(other)
    }

    /// Returns these credentials, but trusting the CA of `other`.
    #[cfg(test)]
    pub(crate) fn trusting(mut self, other: &Self) -> Self {
        self.pems[0].clone_from(&other.pems[0]);
        self
    }
}

//! The cluster's certificates. A peer is whoever holds one with the fixed name from the cluster's CA.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{RootCertStore, client::verify_server_name, version::TLS13};

use crate::version::{self, VERSIONS, Versions};
use crate::{Error, Result};

/// Every node's certificate carries this name, so that addresses are free to change.
pub(crate) const NODE_NAME: &str = "node.trackyard.internal";

/// As in a Kubernetes TLS secret.
const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

fn invalid(what: impl Display, cause: impl Display) -> Error {
    Error::Tls(format!("{what}: {cause}"))
}

/// rustls checks only a client's issuer, and an authority may serve others besides this cluster.
pub(crate) fn check_client_name(connection: &quinn::Connection) -> Result<()> {
    let is_named = || {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        let certificate = ParsedCertificate::try_from(chain.first()?).ok()?;
        verify_server_name(&certificate, &NODE_NAME.try_into().ok()?).ok()
    };
    is_named().ok_or_else(|| Error::Tls(format!("its certificate is not for {NODE_NAME}")))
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
    /// Where they came from.
    folder: Option<PathBuf>,
}

impl Credentials {
    /// The CA's key is thrown away: all nodes share the one certificate.
    pub fn generate() -> Result<Self> {
        let generate = || {
            let mut ca = CertificateParams::default();
            ca.distinguished_name.push(DnType::CommonName, "Trackyard cluster CA");
            ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

            let mut node = CertificateParams::new([NODE_NAME.into()])?;
            node.distinguished_name.push(DnType::CommonName, NODE_NAME);
            node.use_authority_key_identifier_extension = true;
            node.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let key = KeyPair::generate()?;
            let pems = [ca.pem(), node.signed_by(&key, &ca)?.pem(), key.serialize_pem()];
            Ok(Self { pems, folder: None })
        };
        generate().map_err(|cause: rcgen::Error| invalid("cannot make certificates", cause))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let credentials = Self { pems: read_files(folder)?, folder: Some(folder.into()) };
        credentials.configs(&VERSIONS).map_err(|cause| invalid(folder.display(), cause))?;
        Ok(credentials)
    }

    /// What their folder has now, if that differs.
    pub(crate) fn renewed(&self) -> Result<Option<Self>> {
        match &self.folder {
            Some(folder) if read_files(folder)? != self.pems => Self::read(folder).map(Some),
            _ => Ok(None),
        }
    }

    /// Never overwrites: new certificates would lock out every running node.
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

    pub(crate) fn configs(
        &self,
        versions: &Versions,
    ) -> Result<(QuicServerConfig, QuicClientConfig)> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates(0)? {
            roots.add(certificate).map_err(|cause| invalid(FILES[0], cause))?;
        }
        let (roots, chain) = (Arc::new(roots), self.certificates(1)?);
        let key = PrivateKeyDer::from_pem_slice(self.pems[2].as_bytes());
        let key = key.map_err(|cause| invalid(FILES[2], cause))?;

        let build = || {
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                    .build()?;
            let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&TLS13])?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key())?;
            let mut client = rustls::ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&TLS13])?
                .with_root_certificates(roots)
                .with_client_auth_cert(chain, key)?;
            server.alpn_protocols = version::offer(versions);
            client.alpn_protocols = version::offer(versions);
            Ok((server.try_into()?, client.try_into()?))
        };
        build().map_err(|cause: Box<dyn std::error::Error>| invalid("tls.crt and tls.key", cause))
    }

    /// These credentials, but trusting the CA of `other`.
    #[cfg(test)]
    pub(crate) fn trusting(mut self, other: &Self) -> Self {
        self.pems[0].clone_from(&other.pems[0]);
        self
    }
}

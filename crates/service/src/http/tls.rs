//! HTTPS, with a certificate that is read again when it is renewed.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Reloading;

/// The first byte of every TLS connection.
const HANDSHAKE: u8 = 0x16;
const NOT_HTTPS: &[u8] = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n\
    connection: close\r\n\r\n{\"error\":{\"message\":\"this port takes HTTPS; use https://\"}}";

pub(super) type Tls = Arc<Reloading<ServerConfig>>;

fn config(certificates: &[u8], key: &[u8]) -> Result<ServerConfig> {
    let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|it| !it.is_empty());
    let chain = chain.context("--tls-cert holds no certificate in PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok();
    let key = key.context("--tls-key holds no private key in PEM, or one with a password")?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = builder.with_no_client_auth().with_single_cert(chain, key);
    config.map_err(|cause| anyhow!("--tls-key does not go with --tls-cert: {cause}"))
}

pub(super) fn open(certificate: &Path, key: &Path) -> Result<Tls> {
    let paths = vec![certificate.into(), key.into()];
    Reloading::open("HTTPS certificate", paths, |files| config(&files[0], &files[1]))
}

/// Fails for a client that speaks plain HTTP, after telling it so.
pub(super) async fn expect_handshake(stream: &mut TcpStream) -> Result<()> {
    let mut start = [0; 4096];
    ensure!(stream.peek(&mut start[..1]).await? > 0, "the client has left");
    if start[0] == HANDSHAKE {
        return Ok(());
    }
    stream.write_all(NOT_HTTPS).await?;
    stream.shutdown().await?;
    // Closing with unread bytes would reset the connection, and lose the answer.
    while stream.read(&mut start).await? > 0 {}
    Err(anyhow!("it speaks plain HTTP"))
}

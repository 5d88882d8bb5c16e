//! How to connect to etcd, and the time limit on each call to it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use tokio::time::timeout;

/// The time limit on one call, short enough to leave a frozen member for another within a lease.
pub(super) const CALL_LIMIT: Duration = Duration::from_millis(2500);

#[derive(Clone, Default)]
pub struct EtcdOptions {
    pub urls: Vec<String>,
    /// The certificate of etcd's CA. Without one, the system's authorities are trusted.
    pub ca: Option<PathBuf>,
    /// The name that etcd's certificate must have, instead of the URL's host.
    pub server_name: Option<String>,
    /// A client certificate, and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A user name, and its password.
    pub user: Option<(String, String)>,
}

impl EtcdOptions {
    pub(super) fn uses_tls(&self, url: &str) -> bool {
        self.ca.is_some() || self.identity.is_some() || url.starts_with("https:")
    }

    /// Returns the options for one connection. The files are read for each connection, so that
    /// renewed ones are used.
    pub(super) fn for_url(&self, url: &str) -> Result<ConnectOptions> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))
        };
        // A watch on a member without a leader would wait for ever.
        let mut options = ConnectOptions::new().with_require_leader(true);
        if let Some((name, password)) = &self.user {
            options = options.with_user(name, password).with_auto_token_refresh(true);
        }
        if !self.uses_tls(url) {
            return Ok(options);
        }
        let mut tls = match &self.ca {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &self.identity {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        if let Some(name) = &self.server_name {
            tls = tls.domain_name(name);
        }
        Ok(options.with_tls(tls))
    }

    /// Finds mistakes in the options, which no retry would mend. Without a user, the client makes
    /// no request yet.
    pub(super) async fn check(&self) -> Result<()> {
        ensure!(!self.urls.is_empty(), "--etcd names no URL");
        for url in &self.urls {
            let options = Self { user: None, ..self.clone() }.for_url(url)?;
            let client = call(Client::connect([url], Some(options))).await;
            client.map_err(|cause| anyhow!("etcd at {url}: {cause}"))?;
        }
        Ok(())
    }
}

/// Bounds a call, and keeps the innermost of the client's nested errors.
pub(super) async fn call<T>(
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T> {
    let cause = match timeout(CALL_LIMIT, call).await.map_err(|_| anyhow!("no answer"))? {
        Ok(value) => return Ok(value),
        Err(etcd_client::Error::GRpcStatus(status)) => match std::error::Error::source(&status) {
            Some(_) => anyhow::Error::from(status),
            None => bail!("{}", status.message()),
        },
        Err(etcd_client::Error::TransportError(cause)) => cause.into(),
        Err(cause) => cause.into(),
    };
    bail!("{}", cause.root_cause())
}

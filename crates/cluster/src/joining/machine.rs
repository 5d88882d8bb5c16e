//! Joins a cluster: gets a certificate with the token once, keeps it, and opens a session with it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use trackyard_service::Readiness;
use trackyard_wire::Credentials;
use trackyard_wire::joining::{Failure, Refusal, Session, enrol};

use super::{Token, files};
use crate::store::Remote;
use crate::{Backoff, Cluster, View};

const REMOVED: &str = "this machine has been removed from the cluster; it needs the new token";

/// What a joined machine keeps: the CA's certificate, its own, and its key.
#[derive(Serialize, Deserialize)]
struct Identity {
    pems: [String; 3],
}

/// A machine that the coordinator has admitted.
pub struct Joined {
    pub cluster: Cluster,
    store: Arc<Remote>,
}

impl Joined {
    fn new(token: Token, credentials: Credentials, session: Session) -> Self {
        let outage = Some("the first machine's records".into());
        let store = Arc::new(Remote {
            token,
            credentials,
            view: watch::Sender::new(Arc::new(View { outage, ..View::default() })),
            removed: watch::Sender::default(),
            session: watch::Sender::new(session),
            has_left: false.into(),
        });
        let cluster =
            Cluster::new(store.clone(), store.view.subscribe(), store.removed.subscribe());
        Self { cluster, store }
    }

    pub fn credentials(&self) -> Credentials {
        self.store.credentials.clone()
    }

    pub fn sessions(&self) -> watch::Receiver<Session> {
        self.store.session.subscribe()
    }

    /// Keeps [`Joined::cluster`] current. Completes if the machine is removed.
    pub async fn until_removed(&self) -> Error {
        self.store.follow().await;
        anyhow!(REMOVED)
    }
}

/// Waits until the coordinator admits this machine, and fails if it never will. The machine's
/// certificate is kept in `folder`.
pub async fn join(
    token: Token,
    folder: &Path,
    name: &str,
    readiness: &Readiness,
) -> Result<Joined> {
    files::make_folder(folder)?;
    // Machines that share a home folder each get a certificate of their own.
    let id = blake3::keyed_hash(&token.fingerprint, name.as_bytes()).to_hex();
    let path = folder.join(format!("joined-{id:.16}.json"));
    let stored = files::read(&path)?.map(|Identity { pems }| Credentials::from_pems(pems));
    let (mut known, mut was_removed, mut backoff) =
        (stored.transpose()?, false, Backoff::default());
    loop {
        let Token { addresses, fingerprint, secret } = &token;
        let failure = match &known {
            Some(credentials) => match Session::open(addresses, *fingerprint, credentials).await {
                Ok(session) => return Ok(Joined::new(token, credentials.clone(), session)),
                Err(failure) => failure,
            },
            None => match enrol(addresses, *fingerprint, *secret, name).await {
                Ok(credentials) => {
                    files::write(&path, &Identity { pems: credentials.pems().clone() })?;
                    known = Some(credentials);
                    continue;
                }
                Err(failure) => failure,
            },
        };
        match failure {
            Failure::Refused(_, Refusal::Removed) if !was_removed => {
                (known, was_removed) = (None, true);
            }
            Failure::Refused(_, Refusal::WrongToken) if was_removed => bail!(REMOVED),
            Failure::Refused(..) => bail!("cannot join: {failure}"),
            // A machine that has joined before waits, since its own coordinator may only be away.
            Failure::OtherCluster(_) if known.is_none() => bail!("cannot join: {failure}"),
            failure => readiness.wait_for(format!("the first machine: {failure}")),
        }
        backoff.wait().await;
    }
}

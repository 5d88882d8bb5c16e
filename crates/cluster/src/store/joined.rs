//! A joined machine's store, which is in its coordinator's memory. The session is its lease.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use tokio::sync::watch;
use trackyard_wire::joining::{Failure, Refusal, Session, Stored, Update, Write};
use trackyard_wire::{Credentials, KeyId};

use super::{Guard, Put, Store};
use crate::entries::Entries;
use crate::{Backoff, Token, View};

pub(crate) struct Remote {
    pub token: Token,
    pub credentials: Credentials,
    pub view: watch::Sender<Arc<View>>,
    pub removed: watch::Sender<BTreeSet<KeyId>>,
    /// The latest session, which may have ended.
    pub session: watch::Sender<Session>,
    pub has_left: AtomicBool,
}

/// The nodes on the coordinator's machine know no one address at which all others reach it, so
/// their records name the loopback address.
fn locate(view: &mut View, coordinator: IpAddr) {
    for member in view.members.iter_mut().filter(|_| !coordinator.is_loopback()) {
        let address = member.address.parse::<SocketAddr>().ok();
        if let Some(local) = address.filter(|it| it.ip().is_loopback()) {
            member.address = SocketAddr::new(coordinator, local.port()).to_string();
        }
    }
}

impl Remote {
    /// Keeps the view current, through any number of sessions. Returns once the machine has been
    /// removed from the cluster.
    pub async fn follow(&self) {
        loop {
            let session = self.session.borrow().clone();
            let Err(cause) = self.follow_session(&session).await;
            session.close();
            if self.has_left.load(Relaxed) {
                return std::future::pending().await;
            }
            self.note_outage(&cause);
            let mut backoff = Backoff::default();
            let session = loop {
                let Token { addresses, fingerprint, .. } = &self.token;
                match Session::open(addresses, *fingerprint, &self.credentials).await {
                    Ok(session) => break session,
                    Err(Failure::Refused(_, Refusal::Removed)) => return,
                    Err(cause) => self.note_outage(&cause),
                }
                backoff.wait().await;
            };
            tracing::info!("the first machine answers again at {}", session.coordinator());
            self.session.send_replace(session);
        }
    }

    fn note_outage(&self, cause: &dyn std::fmt::Display) {
        let outage = format!("the first machine ({cause})");
        if self.view.borrow().outage.as_ref() != Some(&outage) {
            tracing::warn!("no link to {outage}; keeping the shards, and trying again");
            self.view.send_modify(|view| Arc::make_mut(view).outage = Some(outage));
        }
    }

    async fn follow_session(&self, session: &Session) -> trackyard_wire::Result<Infallible> {
        let (mut updates, mut entries) = (session.records().await?, Entries::default());
        loop {
            let Update { deleted, written, removed_machines } = updates.expect().await?;
            self.removed.send_replace(removed_machines);
            deleted.iter().for_each(|key| entries.remove(key));
            for (key, Stored { value, created, modified }) in written {
                entries.put(&key, value.as_bytes(), created, modified);
            }
            let mut view = View::read(&entries);
            locate(&mut view, session.coordinator().ip());
            self.view.send_replace(Arc::new(view));
        }
    }
}

#[async_trait::async_trait]
impl Store for Remote {
    /// The coordinator knows from the key what is leased and what is cleared.
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        let value = put.value.context("a joined machine deletes no record")?;
        let mut write =
            Write { key: put.key.into(), value, if_created: Vec::new(), if_modified: Vec::new() };
        for guard in put.guards {
            match *guard {
                Guard::Created(key, at) => write.if_created.push((key.into(), at)),
                Guard::Modified(key, at) => write.if_modified.push((key.into(), at)),
            }
        }
        let session = self.session.borrow().clone();
        Ok(session.write(&write).await?)
    }

    async fn leave(&self) {
        self.has_left.store(true, Relaxed);
        self.session.borrow().close();
    }
}

//! The store in etcd. One member of etcd at a time serves the view and the lease, and after any
//! error the next one does.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use etcd_client::{
    Client, Compare, CompareOp, DeleteOptions, EventType, GetOptions, KeyValue, PutOptions, Txn,
    TxnOp, WatchOptions,
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::client::{EtcdOptions, call};
use super::{EtcdSpace, Guard, Put, Store, space};
use crate::entries::Entries;
use crate::view::View;
use crate::{Backoff, LEASE};

#[derive(Clone, Default)]
struct Session {
    client: Option<Client>,
    /// The lease outlives the client, since any member of etcd can renew it.
    lease: Option<i64>,
}

pub(crate) struct Etcd {
    options: EtcdOptions,
    space: Mutex<Option<EtcdSpace>>,
    prefix: String,
    session: watch::Receiver<Session>,
    task: AbortOnDropHandle<()>,
}

impl Etcd {
    /// Starts to connect in the background. The view says whether etcd answers.
    pub async fn new(
        options: EtcdOptions,
        name: &str,
        view: watch::Sender<Arc<View>>,
    ) -> Result<Self> {
        options.check().await?;
        let outage = Some(format!("etcd at {}", options.urls.join(",")));
        view.send_replace(Arc::new(View { outage, ..View::default() }));
        let (sender, session) = watch::channel(Session::default());
        let prefix = format!("/trackyard/{name}/");
        let keeper = SessionKeeper {
            options: options.clone(),
            prefix: prefix.clone(),
            view,
            session: sender,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.run()));
        Ok(Self { options, space: Mutex::default(), prefix, session, task })
    }
}

/// The background task that keeps the connection, the lease and the view.
struct SessionKeeper {
    options: EtcdOptions,
    prefix: String,
    view: watch::Sender<Arc<View>>,
    session: watch::Sender<Session>,
}

impl SessionKeeper {
    async fn run(self) {
        let (urls, mut backoff) = (&self.options.urls, Backoff::default());
        for url in urls.iter().cycle().skip(rand::random_range(0..urls.len())) {
            let Err(cause) = self.stay_with(url).await;
            let outage = format!("etcd at {url} ({cause})");
            if self.view.borrow().outage.is_none() {
                tracing::warn!("lost {outage}; going on with what it last said");
                backoff = Backoff::default();
            }
            self.session.send_modify(|session| session.client = None);
            self.view.send_modify(|view| Arc::make_mut(view).outage = Some(outage));
            backoff.wait().await;
        }
    }

    async fn stay_with(&self, url: &str) -> Result<Infallible> {
        let mut client = call(Client::connect([url], Some(self.options.for_url(url)?))).await?;
        let mut lease = self.session.borrow().lease;
        if let Some(id) = lease
            && call(client.lease_time_to_live(id, None)).await?.ttl() < 0
        {
            lease = None;
        }
        let lease = match lease {
            Some(id) => id,
            None => call(client.lease_grant(LEASE.as_secs() as i64, None)).await?.id(),
        };
        self.session.send_replace(Session { client: Some(client.clone()), lease: Some(lease) });
        tokio::select! {
            result = renew(client.clone(), lease) => result,
            result = self.follow(client) => result,
        }
    }

    /// Lists the keys and then watches them, to keep the view current. Compaction is an error like
    /// any other.
    async fn follow(&self, client: Client) -> Result<Infallible> {
        let prefix = self.prefix.as_str();
        let prefix_bytes = prefix.len();
        let key_of = move |stored: &KeyValue| {
            String::from_utf8_lossy(stored.key().get(prefix_bytes..).unwrap_or_default())
                .into_owned()
        };
        let put = move |entries: &mut Entries, it: &KeyValue| {
            entries.put(&key_of(it), it.value(), it.create_revision(), it.mod_revision());
        };
        let mut lister = client.kv_client().max_decoding_message_size(usize::MAX);
        let mut listed = call(lister.get(prefix, Some(GetOptions::new().with_prefix()))).await?;
        let next = listed.header().context("a reply without a header")?.revision() + 1;
        // A large model's records take long enough to parse to hold up tokens on this thread.
        let mut entries = tokio::task::spawn_blocking(move || {
            let (mut stored, mut entries) = (listed.take_kvs(), Entries::default());
            stored.sort_by_key(KeyValue::mod_revision);
            stored.iter().for_each(|stored| put(&mut entries, stored));
            entries
        })
        .await?;
        let options = WatchOptions::new().with_prefix().with_start_revision(next);
        let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
        let mut changes = call(watcher.watch(prefix, Some(options))).await?;
        loop {
            self.view.send_replace(Arc::new(View::read(&entries)));
            let change = changes.message().await.ok().flatten().context("the watch broke off")?;
            ensure!(change.compact_revision() == 0, "the watch fell behind a compaction");
            ensure!(!change.canceled(), "the watch was cancelled: {}", change.cancel_reason());
            for event in change.events() {
                let Some(stored) = event.kv() else { continue };
                match event.event_type() {
                    EventType::Put => put(&mut entries, stored),
                    EventType::Delete => entries.remove(&key_of(stored)),
                }
            }
        }
    }
}

/// Keeps the lease alive. Renewals also show that the member still answers.
async fn renew(mut client: Client, lease: i64) -> Result<Infallible> {
    let (mut keeper, mut replies) = call(client.lease_keep_alive(lease)).await?;
    loop {
        sleep(LEASE / 5).await;
        call(keeper.keep_alive()).await?;
        let reply = call(replies.message()).await?.context("the renewals broke off")?;
        ensure!(reply.ttl() > 0, "the lease ran out");
    }
}

#[async_trait::async_trait]
impl Store for Etcd {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        let Session { client, lease } = self.session.borrow().clone();
        let (mut client, lease) = client.zip(lease).context("etcd does not answer")?;
        let key = |key: &str| format!("{}{key}", self.prefix);
        let guards = put.guards.iter().map(|guard| match *guard {
            Guard::Created(name, at) => Compare::create_revision(key(name), CompareOp::Equal, at),
            Guard::Modified(name, at) => Compare::mod_revision(key(name), CompareOp::Equal, at),
        });
        let options = put.leased.then(|| PutOptions::new().with_lease(lease));
        let write = match put.value {
            Some(value) => TxnOp::put(key(put.key), value, options),
            None => TxnOp::delete(key(put.key), None),
        };
        let clear = |prefix| TxnOp::delete(key(prefix), Some(DeleteOptions::new().with_prefix()));
        let writes = Vec::from_iter([write].into_iter().chain(put.clears.map(clear)));
        let transaction = Txn::new().when(Vec::from_iter(guards)).and_then(writes);
        Ok(call(client.txn(transaction)).await?.succeeded())
    }

    async fn follow_space(&self) -> Infallible {
        space::follow(&self.options, &self.space).await
    }

    fn space(&self) -> Option<EtcdSpace> {
        *self.space.lock()
    }

    async fn leave(&self) {
        self.task.abort();
        let Session { client, lease } = self.session.borrow().clone();
        if let Some((mut client, lease)) = client.zip(lease) {
            // If this fails, the lease runs out by itself.
            let _ = call(client.lease_revoke(lease)).await;
        }
    }
}

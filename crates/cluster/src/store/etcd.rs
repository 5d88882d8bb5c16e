use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, EventType, GetOptions, KeyValue, PutOptions, Txn,
    TxnOp, WatchOptions,
};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Entries, Entry, Put, Store};
use crate::backoff::Backoff;
use crate::{LEASE, View};

const CALL_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct Etcd {
    client: Client,
    prefix: String,
    lease: watch::Receiver<Option<i64>>,
    lease_task: AbortOnDropHandle<()>,
    _watch_task: AbortOnDropHandle<()>,
}

/// Bounds a call, and keeps one line of the client's nested errors.
async fn call<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T> {
    match timeout(CALL_LIMIT, call).await.map_err(|_| anyhow!("no answer"))? {
        Err(etcd_client::Error::GRpcStatus(status)) => bail!("{}", status.message()),
        result => Ok(result?),
    }
}

impl Etcd {
    /// Returns at once. The view says whether etcd answers.
    pub async fn new(urls: &[String], name: &str, view: watch::Sender<Arc<View>>) -> Result<Self> {
        // Without these, a watch on a silent or leaderless member would wait for ever.
        let options = ConnectOptions::new()
            .with_connect_timeout(CALL_LIMIT)
            .with_keep_alive(2 * LEASE, CALL_LIMIT)
            .with_require_leader(true);
        let place = format!("etcd at {}", urls.join(","));
        let client = Client::connect(urls, Some(options)).await;
        let client = client.map_err(|cause| anyhow!("{place}: {cause}"))?;
        let prefix = format!("/trackyard/{name}/");
        view.send_replace(Arc::new(View { outage: Some(place.clone()), ..View::default() }));
        let watch = keep_watching(client.clone(), prefix.clone(), place, view);
        let (granted, lease) = watch::channel(None);
        let lease_task = AbortOnDropHandle::new(tokio::spawn(keep_leased(client.clone(), granted)));
        let _watch_task = AbortOnDropHandle::new(tokio::spawn(watch));
        Ok(Self { client, prefix, lease, lease_task, _watch_task })
    }
}

async fn keep_watching(
    mut client: Client,
    prefix: String,
    place: String,
    view: watch::Sender<Arc<View>>,
) {
    let mut backoff = Backoff::new();
    loop {
        let Err(cause) = follow(&mut client, &prefix, &view).await;
        if view.borrow().outage.is_none() {
            tracing::warn!("lost {place} ({cause}); going on with what it last said");
            backoff = Backoff::new();
        }
        view.send_modify(|view| Arc::make_mut(view).outage = Some(format!("{place} ({cause})")));
        backoff.wait().await;
    }
}

/// Lists, then watches. After any error, compaction included, the caller starts over.
async fn follow(
    client: &mut Client,
    prefix: &str,
    view: &watch::Sender<Arc<View>>,
) -> Result<Infallible> {
    let entry = |stored: &KeyValue| {
        let key = String::from_utf8_lossy(stored.key().get(prefix.len()..).unwrap_or_default());
        (
            key.into_owned(),
            Entry { value: stored.value().into(), created: stored.create_revision() },
        )
    };
    let mut lister = client.kv_client().max_decoding_message_size(usize::MAX);
    let listed = call(lister.get(prefix, Some(GetOptions::new().with_prefix()))).await?;
    let mut entries: Entries = listed.kvs().iter().map(entry).collect();
    let next = listed.header().context("a reply without a header")?.revision() + 1;
    let options = WatchOptions::new().with_prefix().with_start_revision(next);
    let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
    let mut changes = call(watcher.watch(prefix, Some(options))).await?;
    loop {
        view.send_replace(Arc::new(View::read(&entries)));
        let change = changes.message().await.ok().flatten().context("the watch broke off")?;
        ensure!(!change.canceled() && change.compact_revision() == 0, "the watch was cancelled");
        for event in change.events() {
            let Some((key, entry)) = event.kv().map(entry) else { continue };
            match event.event_type() {
                EventType::Put => entries.insert(key, entry),
                EventType::Delete => entries.remove(&key),
            };
        }
    }
}

async fn keep_leased(mut client: Client, lease: watch::Sender<Option<i64>>) {
    let mut backoff = Backoff::new();
    loop {
        match renew(&mut client, &lease).await {
            Ok(()) => backoff = Backoff::new(),
            Err(cause) => tracing::debug!("cannot renew the lease: {cause}"),
        }
        backoff.wait().await;
    }
}

/// Takes a lease if there is none, and renews it until it is lost.
async fn renew(client: &mut Client, lease: &watch::Sender<Option<i64>>) -> Result<()> {
    let held = *lease.borrow();
    let id = match held {
        Some(id) => id,
        None => call(client.lease_grant(LEASE.as_secs() as i64, None)).await?.id(),
    };
    lease.send_replace(Some(id));
    if call(client.lease_time_to_live(id, None)).await?.ttl() >= 0 {
        let (mut keeper, mut replies) = call(client.lease_keep_alive(id)).await?;
        loop {
            sleep(LEASE / 4).await;
            call(keeper.keep_alive()).await?;
            if call(replies.message()).await?.context("the renewals broke off")?.ttl() <= 0 {
                break;
            }
        }
    }
    lease.send_replace(None);
    Ok(())
}

#[async_trait::async_trait]
impl Store for Etcd {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        let mut options = PutOptions::new();
        if put.leased {
            options = options.with_lease(self.lease.borrow().context("no lease")?);
        }
        let guard = put.guard.map(|(key, created)| {
            Compare::create_revision(format!("{}{key}", self.prefix), CompareOp::Equal, created)
        });
        let write = TxnOp::put(format!("{}{}", self.prefix, put.key), put.value, Some(options));
        let transaction = Txn::new().when(Vec::from_iter(guard)).and_then([write]);
        Ok(call(self.client.clone().txn(transaction)).await?.succeeded())
    }

    async fn leave(&self) {
        self.lease_task.abort();
        let lease = *self.lease.borrow();
        if let Some(id) = lease {
            // If this fails, the lease runs out by itself.
            let _ = call(self.client.clone().lease_revoke(id)).await;
        }
    }
}

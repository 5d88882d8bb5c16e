//! Reads and writes a cluster's records: registration, the model, election and the placement.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use tokio::sync::watch;
use trackyard_placement::Placement;
use trackyard_service::Readiness;
use trackyard_wire::RemovedKeys;

use crate::backoff::Backoff;
use crate::changes::{self, Changing};
use crate::digests::{self, Digests};
use crate::entries::StoredMember;
use crate::records::{
    self, ADAPTERS_KEY, CONTROLLER_KEY, Controller, MEMBER_PREFIX, MODEL_KEY, PLACEMENT_KEY,
};
use crate::store::{Etcd, Guard, Memory, Put, Store};
use crate::updates::changed;
use crate::{Adapters, EtcdOptions, EtcdSpace, Leadership, Member, ModelRecord, Role, View};

/// A process's handle on its cluster's records.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) store: Arc<dyn Store>,
    view: watch::Receiver<Arc<View>>,
    pub(crate) digests: Arc<Digests>,
    /// The machines that have been removed from a cluster without etcd.
    pub(crate) removed: RemovedKeys,
}

fn none_removed() -> RemovedKeys {
    watch::Sender::default().subscribe()
}

impl Cluster {
    pub(crate) fn new(
        store: Arc<dyn Store>,
        view: watch::Receiver<Arc<View>>,
        removed: RemovedKeys,
    ) -> Self {
        Self { store, view, digests: Arc::default(), removed }
    }

    pub async fn etcd(options: EtcdOptions, name: &str) -> Result<Self> {
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(plain && !name.is_empty(), "a cluster's name takes letters, digits, -, _ and .");
        let (sender, view) = watch::channel(Arc::default());
        let store = Arc::new(Etcd::new(options, name, sender).await?);
        Ok(Self::new(store, view, none_removed()))
    }

    pub fn in_memory() -> Self {
        Self::with_memory(none_removed()).0
    }

    pub(crate) fn with_memory(removed: RemovedKeys) -> (Self, Arc<Memory>) {
        let (sender, view) = watch::channel(Arc::default());
        let store = Arc::new(Memory::new(sender));
        (Self::new(store.clone(), view, removed), store)
    }

    /// Returns the latest view, and marks it as seen for [`Cluster::changed`].
    pub fn view(&mut self) -> Arc<View> {
        self.view.borrow_and_update().clone()
    }

    /// Returns the latest view without marking it as seen.
    pub fn peek(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Completes when there is a view that this handle has not seen.
    pub async fn changed(&mut self) {
        changed(&mut self.view).await;
    }

    /// Returns how full etcd is. Only a router knows, and only while etcd answers.
    pub fn etcd_space(&self) -> Option<EtcdSpace> {
        self.store.space()
    }

    /// Keeps a member's record and the weights' digests stored. On a router, also watches etcd's
    /// size.
    pub(crate) async fn announce(self, member: watch::Receiver<Member>) -> Infallible {
        let is_router = member.borrow().role == Role::Router;
        tokio::select! {
            never = self.clone().keep_digests(member.clone()) => never,
            never = self.clone().keep_registered(member) => never,
            never = self.store.follow_space(), if is_router => never,
        }
    }

    /// Keeps a member's record as it is in `member`, through lost leases and lost data.
    async fn keep_registered(mut self, mut member: watch::Receiver<Member>) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let (record, view) = (member.borrow_and_update().stored(), self.view());
            if view.outage.is_none() {
                if let Err(cause) = self.register(record, &view).await {
                    tracing::warn!("cannot register: {cause}");
                    backoff.wait().await;
                    continue;
                }
                backoff = Backoff::default();
            }
            tokio::select! { () = self.changed() => {}, () = changed(&mut member) => {} }
        }
    }

    /// Writes a member's record if the stored one differs. A write that finds `view` outdated is
    /// dropped, since the next view brings another try.
    pub(crate) async fn register(&self, member: Member, view: &View) -> Result<()> {
        let is_misread = |key: &str| view.needs_whole_records && view.position(key).changes > 0;
        // Any node does this, since the controller may be the one that reads only whole records.
        if is_misread(PLACEMENT_KEY) && !view.unreadable.contains_key(PLACEMENT_KEY) {
            self.update(PLACEMENT_KEY, &*view.placement, None::<()>, view, None).await?;
        }
        let (key, stored) = (format!("{MEMBER_PREFIX}{}", member.id), view.member(&member.id));
        if stored != Some(&member) || is_misread(&key) {
            let change = stored.and_then(|stored| stored.change_to(&member));
            let whole = StoredMember { member, reads_changes: true };
            self.update(&key, &whole, change, view, None).await?;
        }
        Ok(())
    }

    pub(crate) async fn put(
        &self,
        key: &str,
        record: &impl Serialize,
        leased: bool,
        guards: &[Guard<'_>],
    ) -> Result<bool> {
        let value = Some(records::encode(record)?);
        self.store.put(Put { key, value, leased, guards, clears: None }).await
    }

    /// Writes a record's change if that will do, and else the whole record. Returns false if the
    /// record has changed since `view`, or `fence` does not hold.
    async fn update(
        &self,
        key: &str,
        whole: &impl Serialize,
        change: Option<impl Serialize>,
        view: &View,
        fence: Option<Guard<'_>>,
    ) -> Result<bool> {
        let (position, leased) = (view.position(key), key.starts_with(MEMBER_PREFIX));
        let (change_key, all_changes) = (position.next_key(key), changes::prefix_of(key));
        let unchanged = [Guard::Modified(key, position.revision), Guard::Created(&change_key, 0)];
        let guards = &Vec::from_iter(unchanged.into_iter().chain(fence));
        let takes_changes = !view.needs_whole_records && !view.unreadable.contains_key(key);
        let change = change.filter(|_| takes_changes).map(|it| records::encode(&it)).transpose()?;
        let (key, value, clears) = match change.filter(|it| it.len() <= position.spare_bytes) {
            Some(change) => (&change_key[..], change, None),
            None => (key, records::encode(whole)?, Some(&all_changes[..])),
        };
        self.store.put(Put { key, value: Some(value), leased, guards, clears }).await
    }

    pub async fn wait_for_model(&mut self, readiness: &Readiness) -> Result<ModelRecord> {
        loop {
            let view = self.view();
            if let Some(cause) = view.unreadable.get(MODEL_KEY) {
                bail!("cannot read the cluster's model record: {cause}");
            }
            match (&view.model, &view.outage) {
                (Some(model), _) => return Ok(model.clone()),
                (None, Some(outage)) => readiness.wait_for(outage),
                (None, None) => readiness.wait_for("a router to publish the model"),
            }
            self.changed().await;
        }
    }

    /// Returns once the cluster serves `model`. Fails if the cluster serves another model, unless
    /// `replace` is set.
    pub async fn publish_model(
        &mut self,
        model: &ModelRecord,
        replace: bool,
        readiness: &Readiness,
    ) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let view = self.view();
            let unreadable = view.unreadable.get(MODEL_KEY);
            match (&view.model, &view.outage, unreadable) {
                (Some(found), ..) if found == model => return Ok(()),
                (Some(found), ..) if !replace => bail!(
                    "the cluster serves {found}, not {model}; use another --cluster, or \
                     --replace-model to change it"
                ),
                (.., Some(cause)) if !replace => {
                    bail!("cannot read the cluster's model record: {cause}")
                }
                (_, Some(outage), _) => readiness.wait_for(outage),
                _ => {
                    let guards = &[Guard::Modified(MODEL_KEY, view.position(MODEL_KEY).revision)];
                    let is_other = |found: &ModelRecord| found.identity() != model.identity();
                    let clears =
                        view.model.as_ref().is_some_and(is_other).then_some(digests::PREFIX);
                    let value = Some(records::encode(model)?);
                    let put = Put { key: MODEL_KEY, value, leased: false, guards, clears };
                    if let Err(cause) = self.store.put(put).await {
                        readiness.wait_for(format!("etcd to take the model record ({cause})"));
                    }
                }
            }
            tokio::select! { () = self.changed() => {}, () = backoff.wait() => {} }
        }
    }

    /// Stands for controller if there is none. A win shows in a later view.
    pub async fn campaign(&self, view: &View, id: &str) -> Result<Option<Leadership>> {
        if view.controller.is_some() {
            return Ok(view.leadership_of(id));
        }
        let record = Controller { id: id.into() };
        self.put(CONTROLLER_KEY, &record, true, &[Guard::Created(CONTROLLER_KEY, 0)]).await?;
        Ok(None)
    }

    pub async fn resign(&self, leadership: Leadership) -> Result<()> {
        let guards = &[Guard::Created(CONTROLLER_KEY, leadership.0)];
        self.store.put(Put { key: CONTROLLER_KEY, guards, ..Put::default() }).await.map(drop)
    }

    /// Stores a placement. Returns false if this router is no longer the controller, or the
    /// placement has changed since `view`.
    pub async fn write_placement(
        &self,
        placement: &Placement,
        view: &View,
        by: Leadership,
    ) -> Result<bool> {
        let (change, fence) =
            (view.placement.change_to(placement), Guard::Created(CONTROLLER_KEY, by.0));
        self.update(PLACEMENT_KEY, placement, change, view, Some(fence)).await
    }

    /// Stores the list of adapters. Returns false if the list has changed since `view`.
    pub async fn write_adapters(&self, adapters: &Adapters, view: &View) -> Result<bool> {
        if let Some(cause) = view.unreadable.get(ADAPTERS_KEY) {
            bail!("cannot read the cluster's adapters: {cause}");
        }
        let unchanged = Guard::Modified(ADAPTERS_KEY, view.position(ADAPTERS_KEY).revision);
        self.put(ADAPTERS_KEY, adapters, false, &[unchanged]).await
    }

    /// Gives up this process's records, without waiting for the lease to run out.
    pub async fn leave(&self) {
        self.store.leave().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::tests::MODEL;

    #[tokio::test]
    async fn one_router_leads_and_only_its_writes_count() {
        let mut cluster = Cluster::in_memory();
        let empty = cluster.view();
        for id in ["a", "b"] {
            assert!(cluster.campaign(&empty, id).await.unwrap().is_none());
        }
        let view = cluster.view();
        assert!(cluster.campaign(&view, "b").await.unwrap().is_none());
        let leadership = cluster.campaign(&view, "a").await.unwrap().unwrap();
        let write = async |view: &View, by| {
            cluster.write_placement(&Placement::default(), view, by).await.unwrap()
        };
        assert!(!write(&view, Leadership(leadership.0 + 1)).await);
        assert!(write(&view, leadership).await);
        assert!(!write(&view, leadership).await && write(&cluster.peek(), leadership).await);
    }

    #[tokio::test]
    async fn another_model_is_published_only_when_asked() {
        let (mut cluster, readiness) = (Cluster::in_memory(), Readiness::new("test"));
        let first: ModelRecord = records::decode(MODEL.as_bytes()).unwrap();
        let second = ModelRecord { weights: "q4".into(), ..first.clone() };
        cluster.publish_model(&first, false, &readiness).await.unwrap();
        assert!(cluster.publish_model(&second, false, &readiness).await.is_err());
        assert_eq!(cluster.view().model, Some(first));
        cluster.publish_model(&second, true, &readiness).await.unwrap();
        assert_eq!(cluster.wait_for_model(&readiness).await.unwrap(), second);
    }
}

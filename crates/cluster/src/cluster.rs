use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::sync::watch;
use trackyard_placement::Placement;
use trackyard_service::Readiness;

use crate::backoff::Backoff;
use crate::records::{
    self, ADAPTERS_KEY, CONTROLLER_KEY, Controller, MEMBER_PREFIX, MODEL_KEY, PLACEMENT_KEY,
};
use crate::store::{Etcd, Guard, Memory, Put, Store};
use crate::{Adapters, EtcdOptions, Member, ModelRecord, View};

/// Proof that a router was the controller. Writes made with it fail once it no longer is.
#[derive(Clone, Copy, PartialEq)]
pub struct Leadership(pub(crate) i64);

/// A process's handle on its cluster's records.
#[derive(Clone)]
pub struct Cluster {
    store: Arc<dyn Store>,
    view: watch::Receiver<Arc<View>>,
}

/// A change never comes where the sender is gone.
pub(crate) async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}

impl Cluster {
    pub async fn etcd(options: EtcdOptions, name: &str) -> Result<Self> {
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(plain && !name.is_empty(), "a cluster's name takes letters, digits, -, _ and .");
        let (sender, view) = watch::channel(Arc::default());
        Ok(Self { store: Arc::new(Etcd::new(options, name, sender).await?), view })
    }

    pub fn in_memory() -> Self {
        let (sender, view) = watch::channel(Arc::default());
        Self { store: Arc::new(Memory::new(sender)), view }
    }

    /// The latest view, which counts as seen.
    pub fn view(&mut self) -> Arc<View> {
        self.view.borrow_and_update().clone()
    }

    /// The latest view, for a reader that does not wait for changes.
    pub fn peek(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Completes when there is a view that this handle has not seen.
    pub async fn changed(&mut self) {
        changed(&mut self.view).await;
    }

    /// Keeps a member's record as it is in `member`, through lost leases and lost data.
    pub(crate) async fn announce(mut self, mut member: watch::Receiver<Member>) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let (record, view) = (member.borrow_and_update().clone(), self.view());
            if view.outage.is_none() && view.member(&record.id) != Some(&record) {
                let key = format!("{MEMBER_PREFIX}{}", record.id);
                if let Err(cause) = self.put(&key, &record, true, &[]).await {
                    tracing::warn!("cannot register: {cause}");
                    backoff.wait().await;
                    continue;
                }
                backoff = Backoff::default();
            }
            tokio::select! { () = self.changed() => {}, () = changed(&mut member) => {} }
        }
    }

    async fn put(
        &self,
        key: &str,
        record: &impl serde::Serialize,
        leased: bool,
        guards: &[Guard],
    ) -> Result<bool> {
        self.store.put(Put { key, value: Some(records::encode(record)?), leased, guards }).await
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

    /// Returns once the cluster serves `model`. It fails if another is there, unless `replace`.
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
                    let guard = (!replace).then_some(Guard::Created(MODEL_KEY, 0));
                    if let Err(cause) = self.put(MODEL_KEY, model, false, guard.as_slice()).await {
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
        self.store
            .put(Put { key: CONTROLLER_KEY, value: None, leased: false, guards })
            .await
            .map(drop)
    }

    /// False if this router is no longer the controller, or the placement has changed since `view`.
    pub async fn write_placement(
        &self,
        placement: &Placement,
        view: &View,
        by: Leadership,
    ) -> Result<bool> {
        let unchanged = Guard::Modified(PLACEMENT_KEY, view.placement_revision);
        self.put(
            PLACEMENT_KEY,
            placement,
            false,
            &[Guard::Created(CONTROLLER_KEY, by.0), unchanged],
        )
        .await
    }

    /// False if they have changed since `view`.
    pub async fn write_adapters(&self, adapters: &Adapters, view: &View) -> Result<bool> {
        if let Some(cause) = view.unreadable.get(ADAPTERS_KEY) {
            bail!("cannot read the cluster's adapters: {cause}");
        }
        let unchanged = Guard::Modified(ADAPTERS_KEY, view.adapters_revision);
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

//! Brings adapters' parts to the shards that the node holds: from a peer, else from the source.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use trackyard_cluster::{AdapterRecord, AdapterWatch, Member, View};
use trackyard_experts::Parts;
use trackyard_kernels::Device;
use trackyard_model::{Adapter, LayerId};
use trackyard_placement::{ShardId, ShardSet};

use crate::supply::Supply;

/// For one layer's parts. New shards wait for theirs before they are offered.
const LAYER_LIMIT: Duration = Duration::from_secs(20);

pub(crate) struct Adapters<'a, D: Device> {
    supply: &'a Supply<D>,
    watch: AdapterWatch,
    opened: BTreeMap<u32, Arc<Adapter>>,
    /// Those of which every offered shard has its part.
    whole: BTreeSet<u32>,
}

impl<'a, D: Device> Adapters<'a, D> {
    pub fn new(supply: &'a Supply<D>) -> Self {
        let (watch, opened, whole) = Default::default();
        Self { supply, watch, opened, whole }
    }

    /// Those that were whole become so again. New ones load until `deadline`, so that they never
    /// hold up a repair for long.
    pub async fn catch_up(
        &mut self,
        (view, own): (&View, &Member),
        offered: &ShardSet,
        deadline: Instant,
    ) -> Result<()> {
        let dropped = self.watch.follow(view, own, |_| false);
        self.watch.wanted.retain(|_, wanted| wanted.record.has_experts);
        for id in dropped {
            self.opened.remove(&id);
            self.whole.remove(&id);
            let shards = self.supply.parcels.shards.clone();
            spawn_blocking(move || shards.drop_parts(id)).await?;
        }
        let due = self.watch.wanted.iter().filter(|(_, wanted)| wanted.is_due());
        for (id, record) in due.map(|(&id, it)| (id, it.record.clone())).collect::<Vec<_>>() {
            let deadline = (!self.whole.remove(&id)).then_some(deadline);
            let is_whole = self.load(&record, offered, deadline).await;
            self.watch.wanted.get_mut(&id).into_iter().for_each(|wanted| wanted.note(&is_whole));
            self.whole.extend(is_whole.unwrap_or(false).then_some(id));
        }
        Ok(())
    }

    async fn load(
        &mut self,
        record: &AdapterRecord,
        offered: &ShardSet,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        for (layer, mut experts) in self.supply.parcels.shards.lacking(record.id()) {
            experts
                .retain(|&it| offered.contains(&ShardId::on_track(layer.track, layer.layer, it)));
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) && !experts.is_empty() {
                return Ok(false);
            }
            let loading = timeout(LAYER_LIMIT, self.load_layer(record, layer, experts)).await;
            loading.with_context(|| format!("{} has stalled", record.source))??;
        }
        Ok(true)
    }

    async fn load_layer(
        &mut self,
        record: &AdapterRecord,
        layer: LayerId,
        experts: Vec<usize>,
    ) -> Result<()> {
        let (id, parcels, mut rest) = (record.id(), self.supply.parcels.clone(), Vec::new());
        for expert in experts {
            let shard = ShardId::on_track(layer.track, layer.layer, expert);
            rest.extend((!self.supply.load_from_peer((shard, Some(id))).await?).then_some(expert));
        }
        if rest.is_empty() {
            return Ok(());
        }
        let adapter = match self.opened.remove(&id) {
            Some(adapter) => adapter,
            None => {
                let manifest = self.supply.manifest.as_deref();
                Adapter::pinned((&record.source, &record.pin), manifest, parcels.spec.clone())
                    .await?
                    .into()
            }
        };
        let read = move || {
            let read = parcels.shards.read_parts((id, &adapter), &parcels.spec, (layer, &rest));
            read.map(|()| adapter)
        };
        self.opened.insert(id, spawn_blocking(read).await??);
        Ok(())
    }

    /// A source is checked against its pin again when it is next needed.
    pub fn rest(&mut self) {
        self.opened.clear();
    }

    pub fn is_settled(&self) -> bool {
        self.whole.len() == self.watch.wanted.len()
    }

    pub fn describe(&self, member: &mut Member) {
        self.watch.describe(self.whole.clone(), member);
    }
}

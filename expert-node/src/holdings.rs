//! Brings what the node holds in line with the placement.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use prometheus::IntGauge;
use tokio::time::{Instant, sleep_until};
use trackyard_cluster::Node;
use trackyard_experts::Shards;
use trackyard_kernels::Device;
use trackyard_model::{LayerId, MlpSpec, Model};
use trackyard_placement::{ShardId, ShardSet};

/// A withdrawn shard is dropped once no track has used it for this long.
const QUIET: Duration = Duration::from_millis(500);
/// Loaded between two looks at the placement, and published together.
const ROUND_BYTES: u64 = 128 << 20;

fn layer_of(id: &ShardId) -> LayerId {
    LayerId { track: id.track.into(), layer: id.layer.into() }
}

pub(crate) struct Holdings<D: Device> {
    node: Node,
    model: Arc<Model>,
    shards: Arc<Shards<D>>,
    /// Loaded and published.
    held: ShardSet,
    /// Loaded but no longer published: when to look again, and its token count until then.
    withdrawn: BTreeMap<ShardId, (Instant, Option<u64>)>,
    held_gauge: IntGauge,
    bytes_gauge: IntGauge,
}

impl<D: Device> Holdings<D> {
    pub fn new(node: Node, model: Arc<Model>, shards: Arc<Shards<D>>) -> Result<Self> {
        let held_gauge = node.metrics.gauge("shards_held", "Shards that this node offers")?;
        let bytes_gauge = node.metrics.gauge("shard_bytes", "Memory that loaded shards take")?;
        let (held, withdrawn) = Default::default();
        Ok(Self { node, model, shards, held, withdrawn, held_gauge, bytes_gauge })
    }

    pub async fn follow_placement(mut self) -> Result<()> {
        let mut cluster = self.node.cluster.clone();
        let mut wanted = None;
        loop {
            // Without an assignment the last one stands: a missing record drops no shard.
            if let Some(assignment) = cluster.view().placement.nodes.get(&self.node.id) {
                let mut assigned = assignment.wanted.clone();
                assigned.retain(|id| self.spec(id).is_some());
                wanted = Some(assigned);
            }
            let Some(wanted) = &wanted else {
                self.node.readiness.wait_for("the controller to reach it and give it shards");
                cluster.changed().await;
                continue;
            };
            self.withdraw(wanted);
            self.drop_unused()?;
            if !wanted.is_subset(&self.held) && self.held.is_empty() {
                self.node.readiness.wait_for("its shards to load");
            }
            let loaded = self.load_some(wanted).await?;
            self.publish();
            if wanted.is_subset(&self.held) {
                self.node.readiness.set(None);
            }
            if !loaded {
                let next_look = self.withdrawn.values().map(|(at, _)| *at).min();
                tokio::select! {
                    () = cluster.changed() => {}
                    () = sleep_until(next_look.unwrap_or_else(Instant::now)), if next_look.is_some() => {}
                }
            }
        }
    }

    fn spec(&self, id: &ShardId) -> Option<&MlpSpec> {
        let layer = self.model.spec.experts.get(&layer_of(id))?;
        layer.experts.get(usize::from(id.expert))
    }

    fn bytes(&self, id: &ShardId) -> u64 {
        self.spec(id).map_or(0, MlpSpec::bytes)
    }

    fn loaded_bytes(&self) -> u64 {
        self.held.iter().chain(self.withdrawn.keys()).map(|id| self.bytes(id)).sum()
    }

    fn withdraw(&mut self, wanted: &ShardSet) {
        self.held
            .extend(self.withdrawn.extract_if(.., |id, _| wanted.contains(id)).map(|(id, _)| id));
        for id in self.held.extract_if(.., |id| !wanted.contains(id)) {
            let tokens = self.shards.tokens(layer_of(&id), id.expert.into());
            self.withdrawn.insert(id, (Instant::now() + QUIET, tokens));
        }
    }

    fn drop_unused(&mut self) -> Result<()> {
        let now = Instant::now();
        let due: Vec<_> =
            self.withdrawn.extract_if(.., |_, (look_at, _)| now >= *look_at).collect();
        for (id, (_, tokens)) in due {
            let (layer, expert) = (layer_of(&id), id.expert.into());
            match self.shards.tokens(layer, expert) {
                used if used == tokens => self.shards.unload(layer, expert)?,
                used => drop(self.withdrawn.insert(id, (now + QUIET, used))),
            }
        }
        Ok(())
    }

    /// False if nothing was missing, or there was no room.
    async fn load_some(&mut self, wanted: &ShardSet) -> Result<bool> {
        let room = self.node.member.borrow().memory_bytes.saturating_sub(self.loaded_bytes());
        let (mut round, mut bytes) = (Vec::new(), 0);
        for id in wanted.difference(&self.held) {
            if bytes < ROUND_BYTES && bytes + self.bytes(id) <= room {
                bytes += self.bytes(id);
                round.push(*id);
            }
        }
        if round.is_empty() {
            return Ok(false);
        }
        let (shards, ids) = (self.shards.clone(), round.clone());
        let load =
            move || ids.iter().try_for_each(|id| shards.load(layer_of(id), id.expert.into()));
        tokio::task::spawn_blocking(load).await??;
        self.held.extend(round);
        Ok(true)
    }

    fn publish(&self) {
        self.held_gauge.set(self.held.len() as i64);
        self.bytes_gauge.set(self.loaded_bytes() as i64);
        self.node.member.send_if_modified(|member| {
            let changed = member.shards != self.held;
            if changed {
                member.shards = self.held.clone();
            }
            changed
        });
    }
}

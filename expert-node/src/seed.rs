//! Sends shards from this machine's copy of the checkpoint, to expert nodes that have none.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::FutureExt;
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;
use trackyard_cluster::{Cluster, ModelRecord, Node};
use trackyard_kernels::cpu::Cpu;
use trackyard_model::{Adapter, Checkpoint, Fetch, Model};
use trackyard_placement::{ShardId, WeightsId};

use crate::ids::layer_and_expert;
use crate::packed::{ShardCodec, append_part};
use crate::transfer::{Sender, Supply};

struct Seed {
    cluster: Cluster,
    checkpoint: Checkpoint,
    /// Shards are packed as a CPU packs them, whatever the node's own device is.
    codec: ShardCodec<Cpu>,
    /// The files are opened at the first request, which most seeds never get.
    model: OnceCell<Arc<Model>>,
    adapters: Mutex<HashMap<u32, Arc<Adapter>>>,
}

impl Seed {
    async fn adapter(&self, id: u32) -> Result<Arc<Adapter>> {
        let (listed, mut opened) =
            (self.cluster.peek().adapters.clone(), self.adapters.lock().await);
        let listed = || listed.iter().flat_map(|adapters| adapters.by_name.values());
        opened.retain(|id, _| listed().any(|record| record.id() == *id));
        if let Some(adapter) = opened.get(&id) {
            return Ok(adapter.clone());
        }
        let record = listed().find(|record| record.id() == id).context("no such adapter")?;
        let spec = self.codec.spec.clone();
        let adapter = Adapter::pinned(&record.source, &record.pin, None, spec).await?;
        Ok(opened.entry(id).or_insert(Arc::new(adapter)).clone())
    }
}

impl Supply for Seed {
    /// Reading and packing a shard takes about as long as sending it on a fast link.
    const AT_ONCE: usize = 8;

    async fn pack(self: Arc<Self>, weights: WeightsId) -> Result<Vec<u8>> {
        self.codec.spec_of(weights.shard).context("the model has no such shard")?;
        let (layer, expert) = layer_and_expert(weights.shard);
        let Some(id) = weights.adapter else {
            let open = || async { self.checkpoint.weights(Fetch::Ranges).await.map(Arc::new) };
            let model = self.model.get_or_try_init(open).await?.clone();
            let pack = move || {
                let read = |out: &mut _| {
                    Ok(self.codec.shards.read(&model, layer, expert, out).map(drop)?)
                };
                self.codec.pack_with(weights, read)
            };
            return spawn_blocking(pack).await?;
        };
        let adapter = self.adapter(id).await?;
        let pack = move || {
            self.codec.pack_with(weights, |out| {
                let parts = adapter.parts(&self.codec.spec, layer, &[expert])?;
                parts.iter().for_each(|part| append_part(part, out));
                Ok(())
            })
        };
        spawn_blocking(pack).await?
    }

    /// While a shard has no copy, tokens wait for it.
    fn competes_with_tokens(&self, shard: ShardId) -> bool {
        let view = self.cluster.peek();
        let placed = view.members.iter().filter(|it| view.placement.nodes.contains_key(&it.id));
        placed.into_iter().any(|member| member.shards.contains(&shard))
    }
}

pub(crate) async fn model_of(node: &Node) -> ModelRecord {
    let mut cluster = node.cluster.clone();
    loop {
        match cluster.view().model.clone() {
            Some(record) => return record,
            None => cluster.changed().await,
        }
    }
}

async fn offer(node: &Node, bytes_per_second: u64) -> Result<()> {
    let record = model_of(node).await;
    let checkpoint = crate::pinned(&record)?;
    if !checkpoint.is_on_disk() || checkpoint.spec.experts.is_empty() {
        return Ok(());
    }
    let seed = Seed {
        cluster: node.cluster.clone(),
        codec: ShardCodec::on_host(&record, checkpoint.spec.clone())?,
        checkpoint,
        model: OnceCell::new(),
        adapters: Mutex::default(),
    };
    let sent =
        node.metrics.counter("seeded_bytes_total", "Bytes sent from this node's checkpoint")?;
    let numerics = seed.codec.numerics.to_string();
    let sender = Sender::new(seed, bytes_per_second, sent);
    node.seed_with(
        numerics,
        Box::new(move |channel| {
            let sender = sender.clone();
            async move { sender.answer(channel).await }.boxed()
        }),
    );
    Ok(())
}

/// Makes a node of any role a seed, if its machine has the model's files. A private node sends only
/// what it has loaded and verified.
pub async fn seed(node: &Node, bytes_per_second: u64) -> Infallible {
    if node.privacy.trusts_unverified_sources()
        && let Err(cause) = offer(node, bytes_per_second).await
    {
        tracing::warn!("{} sends no shards from its checkpoint: {cause:#}", node.id);
    }
    std::future::pending().await
}

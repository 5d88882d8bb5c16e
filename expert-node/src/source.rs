//! Fetches shards from the expert nodes that hold them, for a track's expert cache.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use trackyard_cluster::Node;
use trackyard_experts::ShardSource;
use trackyard_kernels::Error;
use trackyard_kernels::cpu::Cpu;
use trackyard_model::LayerId;
use trackyard_placement::ShardId;

use crate::packed::ShardCodec;
use crate::seed::model_of;
use crate::transfer::{Receiver, Supplier};

struct PeerSource(Arc<Peers>);

struct Peers {
    node: Node,
    runtime: Handle,
    /// This is made at the first request, which a track without an expert cache never makes.
    receiver: OnceCell<Receiver<Cpu>>,
}

impl Peers {
    async fn fetch(&self, id: ShardId) -> Result<Vec<u8>> {
        let open = || async {
            let record = model_of(&self.node).await;
            let codec = ShardCodec::on_host(&record, crate::pinned(&record)?.spec)?;
            anyhow::Ok(Receiver::new(&self.node, codec))
        };
        let (receiver, view) =
            (self.receiver.get_or_try_init(open).await?, self.node.cluster.peek());
        for holder in receiver.holders(&view, id.into()) {
            let supplier = Supplier { id: holder.id.clone(), is_seed: false };
            let check = move |codec: &ShardCodec<Cpu>, packed: &[u8]| {
                Ok(codec.open(id.into(), packed)?.1.to_vec())
            };
            if let Some(payload) = receiver.fetch(supplier, id.into(), check).await? {
                return Ok(payload);
            }
        }
        bail!("no expert node sends {id}")
    }
}

impl ShardSource for PeerSource {
    fn export(&self, layer: LayerId, expert: usize, out: &mut dyn Write) -> Result<(), Error> {
        let id = ShardId::on_track(layer.track, layer.layer, expert);
        // The task ends with the runtime, where a future on this thread would outlive its timers.
        let source = self.0.clone();
        let fetching = self.0.runtime.spawn(async move { source.fetch(id).await });
        let fetched = futures::executor::block_on(fetching).map_err(Into::into).flatten();
        out.write_all(&fetched.map_err(|cause| Error::Device(cause.to_string()))?)
            .map_err(Error::Export)
    }
}

/// Returns the source of a track whose experts are on expert nodes.
pub fn shard_source(node: &Node) -> Arc<dyn ShardSource> {
    let peers = Peers { node: node.clone(), runtime: Handle::current(), receiver: OnceCell::new() };
    Arc::new(PeerSource(peers.into()))
}

//! Runs a set of shards on device buffers, for an expert node or inside a track.

use std::sync::Arc;

use parking_lot::RwLock;
use prometheus::{IntCounter, IntCounterVec};
use trackyard_kernels::{Device, Routes};
use trackyard_model::Model;
use trackyard_service::Metrics;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model has no expert {expert} in layer {layer}")]
    NoSuchShard { layer: usize, expert: usize },
    #[error("expert {expert} of layer {layer} is not held here")]
    NotHeld { layer: usize, expert: usize },
    #[error(transparent)]
    Model(#[from] trackyard_model::Error),
    #[error(transparent)]
    Device(#[from] trackyard_kernels::Error),
}

struct Shard<D: Device> {
    mlp: D::Mlp,
    tokens: IntCounter,
}

/// One slot for each expert of a layer.
type Layer<D> = RwLock<Vec<Option<Shard<D>>>>;

/// The shards that one node holds. They can come and go while others run.
pub struct Shards<D: Device> {
    device: Arc<D>,
    model: Arc<Model>,
    layers: Vec<Layer<D>>,
    tokens: IntCounterVec,
}

impl<D: Device> Shards<D> {
    pub fn new(device: Arc<D>, model: Arc<Model>, metrics: &Metrics) -> prometheus::Result<Self> {
        let help = "Tokens that each expert has run on this node";
        let tokens = metrics.counters("expert_tokens_total", help, &["layer", "expert"])?;
        let slots = |layer| model.spec.experts(layer).map_or(0, |spec| spec.experts.len());
        let empty = |layer| RwLock::new((0..slots(layer)).map(|_| None).collect());
        let layers = (0..model.spec.layers.len()).map(empty).collect();
        Ok(Self { device, model, layers, tokens })
    }

    /// Reads and packs one shard, which takes a while.
    pub fn load(&self, layer: usize, expert: usize) -> Result<(), Error> {
        let spec = self.model.spec.experts(layer).and_then(|spec| spec.experts.get(expert));
        let spec = spec.ok_or(Error::NoSuchShard { layer, expert })?;
        let mlp = self.model.load_mlp(&*self.device, spec)?;
        let tokens = self.tokens.with_label_values(&[layer.to_string(), expert.to_string()]);
        self.layers[layer].write()[expert] = Some(Shard { mlp, tokens });
        Ok(())
    }

    pub fn unload(&self, layer: usize, expert: usize) {
        let removed = self.layers.get(layer).and_then(|l| l.write().get_mut(expert)?.take());
        drop(removed);
    }

    /// Tokens that a held shard has run.
    pub fn tokens(&self, layer: usize, expert: usize) -> Option<u64> {
        Some(self.layers.get(layer)?.read().get(expert)?.as_ref()?.tokens.get())
    }

    /// Runs all pairs or none.
    pub fn run(
        &self,
        layer: usize,
        input: &D::Operand,
        routes: &D::Routes,
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<(), Error> {
        let shards = self.layers.get(layer).ok_or(Error::NoSuchShard { layer, expert: 0 })?.read();
        let (_, host_routes) = self.device.download_call(input, routes)?;
        let Routes { pairs, .. } = &*host_routes;
        let used = pairs.iter().map(|pair| {
            let expert = pair.expert as usize;
            let slot = shards.get(expert).ok_or(Error::NoSuchShard { layer, expert })?;
            slot.as_ref().ok_or(Error::NotHeld { layer, expert })
        });
        let used = used.collect::<Result<Vec<_>, _>>()?;
        let mlps: Vec<_> = shards.iter().map(|slot| Some(&slot.as_ref()?.mlp)).collect();
        self.device.run_experts(&mlps, input, routes, scratch, out)?;
        used.iter().for_each(|shard| shard.tokens.inc());
        Ok(())
    }
}

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::RwLock;
use prometheus::IntCounterVec;
use trackyard_kernels::{Device, Pair};
use trackyard_model::{LayerId, Model};
use trackyard_service::Metrics;

use crate::Error;

struct Layer<D: Device> {
    experts: D::Experts,
    held: Vec<bool>,
}

/// The shards that one node holds. They can come and go while others run.
pub struct Shards<D: Device> {
    pub(crate) device: Arc<D>,
    model: Arc<Model>,
    layers: BTreeMap<LayerId, RwLock<Layer<D>>>,
}

impl<D: Device> Shards<D> {
    /// With none loaded.
    pub fn new(device: Arc<D>, model: Arc<Model>, metrics: &Metrics) -> Result<Arc<Self>, Error> {
        let mut layers = BTreeMap::new();
        for (&layer, spec) in &model.spec.experts {
            let (experts, held) =
                (device.new_experts(spec.experts.len())?, vec![false; spec.experts.len()]);
            layers.insert(layer, RwLock::new(Layer { experts, held }));
        }
        let shards = Arc::new(Self { device, model, layers });
        let (weak, help) =
            (Arc::downgrade(&shards), "Tokens that each expert has run on this node");
        metrics.scraped_counters(
            "expert_tokens_total",
            help,
            &["track", "layer", "expert"],
            move |counters| {
                weak.upgrade().inspect(|shards| shards.count_tokens(counters));
            },
        )?;
        Ok(shards)
    }

    /// Reads and packs one shard, which takes a while.
    pub fn load(&self, layer: LayerId, expert: usize) -> Result<(), Error> {
        let spec = self.model.spec.experts.get(&layer).and_then(|spec| spec.experts.get(expert));
        let spec = spec.ok_or(Error::NoSuchShard { layer, expert })?;
        self.set(layer, expert, Some(self.model.load_mlp(&*self.device, spec)?))
    }

    pub fn load_all(&self, tracks: Range<usize>) -> Result<(), Error> {
        let mut shards =
            self.model.spec.shards().filter(|(layer, ..)| tracks.contains(&layer.track));
        shards.try_for_each(|(layer, expert, _)| self.load(layer, expert))
    }

    pub fn unload(&self, layer: LayerId, expert: usize) -> Result<(), Error> {
        self.set(layer, expert, None)
    }

    fn set(&self, layer: LayerId, expert: usize, mlp: Option<D::Mlp>) -> Result<(), Error> {
        let mut layer =
            self.layers.get(&layer).ok_or(Error::NoSuchShard { layer, expert })?.write();
        let held = mlp.is_some();
        self.device.set_expert(&mut layer.experts, expert, mlp)?;
        layer.held[expert] = held;
        Ok(())
    }

    /// Tokens that a held shard has run.
    pub fn tokens(&self, layer: LayerId, expert: usize) -> Option<u64> {
        // Unlike `read`, this does not queue behind a loader that waits for a long call.
        let layer = self.layers.get(&layer)?.read_recursive();
        layer.held.get(expert)?.then(|| self.device.expert_tokens(&layer.experts, expert))
    }

    fn count_tokens(&self, counters: &IntCounterVec) {
        for (layer, expert, _) in self.model.spec.shards() {
            let tokens =
                self.device.expert_tokens(&self.layers[&layer].read_recursive().experts, expert);
            if tokens > 0 || self.tokens(layer, expert).is_some() {
                let counter = counters.with_label_values(
                    &[layer.track, layer.layer, expert].map(|label| label.to_string()),
                );
                counter.inc_by(tokens.saturating_sub(counter.get()));
            }
        }
    }

    /// Runs nothing unless the experts of `required` are all held.
    pub fn run(
        &self,
        layer: LayerId,
        required: &[Pair],
        (input, routes): (&D::Operand, &D::Routes),
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<(), Error> {
        let shards = self.layers.get(&layer).ok_or(Error::NoSuchShard { layer, expert: 0 })?.read();
        for expert in required.iter().map(|pair| pair.expert as usize) {
            if !*shards.held.get(expert).ok_or(Error::NoSuchShard { layer, expert })? {
                return Err(Error::NotHeld { layer, expert });
            }
        }
        Ok(self.device.run_experts(&shards.experts, input, routes, scratch, out)?)
    }
}

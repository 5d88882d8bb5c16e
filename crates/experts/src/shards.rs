//! Loads, runs and counts the expert shards that one node holds.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use parking_lot::{Mutex, RwLock};
use trackyard_kernels::{Device, MlpShape, Pair, Result as KernelResult};
use trackyard_metrics::Metrics;
use trackyard_model::{Digest, LayerId, Model, ModelSpec};

use crate::error::Error;
use crate::sampled_counts::SampledCounts;

/// The most shards that are read at a time. Each takes twice its size while it is packed, and more
/// threads would only wait for memory.
const MAX_LOADERS: usize = 32;

/// Reads the token count of each shard that is held or has run here, by track, layer and expert.
pub type TokenCounts = Arc<dyn Fn() -> Vec<([usize; 3], u64)> + Send + Sync>;

/// Where a track gets the weights of the experts that it copies to its own device.
pub trait ShardSource: Send + Sync {
    /// Writes a shard as its device exports it. This may take long, and blocks only the caller.
    fn export(&self, layer: LayerId, expert: usize, out: &mut dyn Write) -> KernelResult<()>;
}

impl<D: Device> ShardSource for Shards<D> {
    fn export(&self, layer: LayerId, expert: usize, out: &mut dyn Write) -> KernelResult<()> {
        let shards =
            self.layers.get(&layer).ok_or(trackyard_kernels::Error::Absent(expert))?.read();
        self.device.export_expert(&shards.experts, expert, out)
    }
}

/// One layer's rows and their chosen experts, in a device's buffers.
pub struct DeviceCall<'a, D: Device> {
    pub layer: LayerId,
    /// Each row's adapter, if it has one that changes experts.
    pub adapters: &'a [Option<u32>],
    pub input: &'a D::Operand,
    pub routes: &'a D::Routes,
}

/// One adapter's weights for the experts of one layer.
pub(crate) struct LayerLora<D: Device> {
    pub weights: D::LoraWeights,
    /// Whether each expert's part has been loaded.
    pub is_set: Vec<bool>,
}

pub(crate) struct Layer<D: Device> {
    experts: D::Experts,
    pub held: Vec<bool>,
    /// The LoRA weights, by their adapter's id.
    pub loras: BTreeMap<u32, LayerLora<D>>,
}

/// The shards that one node holds. They can come and go while others run.
pub struct Shards<D: Device> {
    pub(crate) device: Arc<D>,
    pub(crate) layers: BTreeMap<LayerId, RwLock<Layer<D>>>,
    /// Private mode shows these counts in place of the exact ones.
    sampled: Option<Mutex<SampledCounts>>,
}

impl<D: Device> Shards<D> {
    /// Makes an empty set of shards, and registers its token counts as a metric.
    pub fn new(device: Arc<D>, spec: &ModelSpec, metrics: &Metrics) -> Result<Arc<Self>, Error> {
        let mut layers = BTreeMap::new();
        for (&layer, spec) in &spec.experts {
            let experts = device.new_experts(spec.experts.len())?;
            let held = vec![false; spec.experts.len()];
            layers.insert(layer, RwLock::new(Layer { experts, held, loras: BTreeMap::new() }));
        }
        let is_sampled = !metrics.privacy().shows_exact_counts();
        let shards = Arc::new(Self { device, layers, sampled: is_sampled.then(Mutex::default) });
        let counts = shards.counts();
        let help = "Tokens that each expert has run on this node";
        let has_series_per_shard = spec.shards().count() <= metrics.shard_series;
        metrics.scraped("expert_tokens_total", help, ["track", "layer", "expert"], move || {
            let counts = counts().into_iter().map(|(id, tokens)| (id, tokens as f64));
            match has_series_per_shard {
                true => counts.map(|(id, tokens)| (id.map(|n| n.to_string()), tokens)).collect(),
                false => vec![(["all"; 3].map(String::from), counts.fold(0.0, |sum, c| sum + c.1))],
            }
        })?;
        Ok(shards)
    }

    /// Reads and packs one shard, which takes a while.
    pub fn load(&self, model: &Model, layer: LayerId, expert: usize) -> Result<(), Error> {
        self.insert(layer, expert, model.load_own_shard(&*self.device, layer, expert)?)
    }

    /// Loads the shards of `tracks`, several at a time. The error is that of the first bad shard.
    pub fn load_all(&self, model: &Model, tracks: Range<usize>) -> Result<(), Error> {
        let shards = model.spec.shards().filter(|(layer, ..)| tracks.contains(&layer.track));
        let shards: Vec<_> = shards.map(|(layer, expert, _)| (layer, expert)).collect();
        let (next, loaders) = (AtomicUsize::new(0), thread::available_parallelism());
        let load_some = || loop {
            let index = next.fetch_add(1, Relaxed);
            let &(layer, expert) = shards.get(index)?;
            if let Err(error) = self.load(model, layer, expert) {
                next.store(shards.len(), Relaxed);
                return Some((index, error));
            }
        };
        let failures = thread::scope(|scope| {
            // A thread that cannot start leaves its share to the others.
            let start = |_| thread::Builder::new().spawn_scoped(scope, load_some).ok();
            let others = 1..loaders.map_or(1, usize::from).min(MAX_LOADERS);
            let others: Vec<_> = others.filter_map(start).collect();
            let own = load_some();
            let others =
                others.into_iter().map(|it| it.join().unwrap_or_else(|e| resume_unwind(e)));
            others.chain([own]).flatten().collect::<Vec<_>>()
        });
        failures.into_iter().min_by_key(|(index, _)| *index).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Reads a shard without loading it, and appends it to `out` as [`ShardSource::export`] would.
    /// Returns the digest of the checkpoint's bytes.
    pub fn read(
        &self,
        model: &Model,
        layer: LayerId,
        expert: usize,
        out: &mut Vec<u8>,
    ) -> Result<Digest, Error> {
        let (mlp, digest) = model.load_shard(&*self.device, layer, expert)?;
        let mut aside = self.device.new_experts(1)?;
        self.device.set_expert(&mut aside, 0, Some(mlp))?;
        self.device.export_expert(&aside, 0, out)?;
        Ok(digest)
    }

    /// Loads the bytes that [`ShardSource::export`] gave on a device of the same numerics class. No call
    /// can use the result before [`Shards::insert`].
    pub fn import(&self, shape: MlpShape, packed: &[u8]) -> Result<D::Mlp, Error> {
        Ok(self.device.import_mlp(shape, packed)?)
    }

    pub fn insert(&self, layer: LayerId, expert: usize, mlp: D::Mlp) -> Result<(), Error> {
        self.set(layer, expert, Some(mlp))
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
        for lora in layer.loras.values_mut().filter(|_| !held) {
            self.device.set_lora(&mut lora.weights, expert, Default::default())?;
            lora.is_set[expert] = false;
        }
        Ok(())
    }

    pub fn holds(&self, layer: LayerId, expert: usize) -> bool {
        self.tokens(layer, expert).is_some()
    }

    /// Returns the number of tokens that a shard has run, if it is held.
    pub fn tokens(&self, layer: LayerId, expert: usize) -> Option<u64> {
        // Unlike `read`, this does not queue behind a loader that waits for a long call.
        let layer = self.layers.get(&layer)?.read_recursive();
        layer.held.get(expert)?.then(|| self.device.expert_tokens(&layer.experts, expert))
    }

    /// Returns a reader of the token counts, which does not keep the shards alive.
    pub fn counts(self: &Arc<Self>) -> TokenCounts {
        let weak = Arc::downgrade(self);
        Arc::new(move || weak.upgrade().map_or(Vec::new(), |shards| shards.token_counts()))
    }

    fn token_counts(&self) -> Vec<([usize; 3], u64)> {
        // This lock is taken first, so that two readers cannot bring their counts out of order.
        let sampled = self.sampled.as_ref().map(Mutex::lock);
        let (mut counts, mut held) = (Vec::new(), Vec::new());
        for (id, layer) in &self.layers {
            let layer = layer.read_recursive();
            let tokens = |expert| self.device.expert_tokens(&layer.experts, expert);
            counts.extend((0..layer.held.len()).map(|it| ([id.track, id.layer, it], tokens(it))));
            held.extend_from_slice(&layer.held);
        }
        if let Some(mut sampled) = sampled {
            sampled.blur(&mut counts);
        }
        let shown = counts.into_iter().zip(held).filter(|((_, tokens), held)| *tokens > 0 || *held);
        shown.map(|(count, _)| count).collect()
    }

    /// Runs a call into `out`. It fails without running anything unless every expert in `required`
    /// is held, along with its part of the row's adapter.
    pub fn run(
        &self,
        call: &DeviceCall<D>,
        required: &[Pair],
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<(), Error> {
        let &DeviceCall { layer, adapters, input, routes } = call;
        let shards = self.layers.get(&layer).ok_or(Error::NoSuchShard { layer, expert: 0 })?.read();
        let lora = |id: u32| shards.loras.get(&id).ok_or(Error::NoPart(layer));
        for (row, expert) in required.iter().map(|pair| (pair.row as usize, pair.expert as usize)) {
            if !*shards.held.get(expert).ok_or(Error::NoSuchShard { layer, expert })? {
                return Err(Error::NotHeld { layer, expert });
            }
            if let Some(&Some(id)) = adapters.get(row)
                && !lora(id)?.is_set[expert]
            {
                return Err(Error::NoPart(layer));
            }
        }
        let mut row_loras = Vec::new();
        if adapters.iter().any(Option::is_some) {
            for id in adapters {
                row_loras.push(id.map(lora).transpose()?.map(|lora| &lora.weights));
            }
        }
        Ok(self.device.run_experts(&shards.experts, &row_loras, input, routes, scratch, out)?)
    }
}

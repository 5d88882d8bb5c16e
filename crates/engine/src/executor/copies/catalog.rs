//! Numbers the experts that a track may copy, and copies and counts them by those numbers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use trackyard_experts::hot::LayerSizes;
use trackyard_experts::{DeviceCall, ShardSource};
use trackyard_kernels::{Device, MlpShape, Pair, Result};
use trackyard_model::{LayerId, ModelSpec};

use crate::executor::call::LocalShards;

pub(super) struct Entry {
    layer: LayerId,
    expert: usize,
    pub shape: MlpShape,
    /// The rows that copies of the expert have run.
    tokens: AtomicU64,
}

/// A layer's index among the catalog's layers, and the number of its first expert.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub index: usize,
    pub first: usize,
}

pub(super) struct Catalog<D: Device> {
    pub device: Arc<D>,
    source: Arc<dyn ShardSource>,
    pub entries: Vec<Entry>,
    pub places: BTreeMap<LayerId, Place>,
    pub sizes: Vec<LayerSizes>,
}

/// Returns whether a copy can run a pair. Copies have no adapters' parts.
pub(super) fn is_plain<D: Device>(call: &DeviceCall<D>, pair: &Pair) -> bool {
    call.adapters[pair.row as usize].is_none()
}

impl<D: Device> Catalog<D> {
    pub fn new(
        device: &Arc<D>,
        spec: &ModelSpec,
        tracks: Range<usize>,
        source: &Arc<dyn ShardSource>,
    ) -> Arc<Self> {
        let (mut entries, mut places, mut sizes) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (&layer, own) in spec.experts.iter().filter(|(id, _)| tracks.contains(&id.track)) {
            places.insert(layer, Place { index: sizes.len(), first: entries.len() });
            let bytes = own.experts.iter().map(|mlp| mlp.bytes()).collect();
            sizes.push(LayerSizes { top_k: own.gating.top_k, bytes });
            let entry = |(expert, shape)| Entry { layer, expert, shape, tokens: AtomicU64::new(0) };
            entries.extend(own.experts.iter().map(|mlp| mlp.shape()).enumerate().map(entry));
        }
        Arc::new(Self { device: device.clone(), source: source.clone(), entries, places, sizes })
    }

    pub fn copy(
        &self,
        copier: &mut D::Copier,
        number: usize,
        spare: Option<D::Mlp>,
    ) -> Result<D::Mlp> {
        let &Entry { layer, expert, shape, .. } = &self.entries[number];
        self.device.copy_mlp(copier, shape, spare, &|out| self.source.export(layer, expert, out))
    }

    /// Counts pairs as run, and turns their experts into indices of the numbers that it returns.
    pub fn renumber(&self, layer: LayerId, pairs: &mut [Pair]) -> Vec<usize> {
        pairs.sort_by_key(|pair| pair.expert);
        let renumber = |(index, pairs): (u32, &mut [Pair])| {
            let number = self.places[&layer].first + pairs[0].expert as usize;
            self.entries[number].tokens.fetch_add(pairs.len() as u64, Relaxed);
            pairs.iter_mut().for_each(|pair| pair.expert = index);
            number
        };
        (0..).zip(pairs.chunk_by_mut(|a, b| a.expert == b.expert)).map(renumber).collect()
    }

    pub fn local_shards(self: &Arc<Self>) -> LocalShards {
        let weak = Arc::downgrade(self);
        let counts = move || {
            let all = weak.upgrade();
            let count =
                |it: &Entry| ([it.layer.track, it.layer.layer, it.expert], it.tokens.load(Relaxed));
            all.iter().flat_map(|all| &all.entries).map(count).filter(|it| it.1 > 0).collect()
        };
        LocalShards { token_counts: Arc::new(counts), lora_parts: None }
    }
}

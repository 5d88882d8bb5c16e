//! Reduces a model's spec to the sizes that `trackyard plan` predicts from.

use trackyard_kernels::{Encoding, PageLayout};
use trackyard_model::{LayerCache, ModelSpec, Slice};
use trackyard_placement::{LayerOutline, Outline};

/// Returns the bytes of a row's activations going out and of its sums coming back. Most sums fit
/// in two bytes.
fn row_bytes(encoding: Encoding, width: usize) -> u64 {
    (encoding.row_bytes(width) + 2 * width) as u64
}

fn weight_count<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> u64 {
    slices.into_iter().map(|slice| (slice.outputs() * slice.inputs()) as u64).sum()
}

pub fn outline(spec: &ModelSpec) -> Outline {
    let tracks = 0..spec.tracks();
    let layers = spec.experts.values().map(|layer| {
        let count = layer.experts.len();
        LayerOutline {
            experts: count,
            top_k: layer.gating.top_k,
            shard_bytes: layer.experts.iter().map(|mlp| mlp.bytes()).sum::<u64>() / count as u64,
            shard_weights: weight_count(layer.experts.iter().flat_map(|mlp| mlp.parts()))
                / count as u64,
            row_bytes: row_bytes(layer.encoding, spec.width),
        }
    });
    let layers: Vec<_> = layers.collect();
    let matrices = tracks.clone().flat_map(|track| spec.matrices(track)).flat_map(|m| &m.parts);
    let dense = tracks.clone().flat_map(|track| spec.dense_mlps(track)).flat_map(|mlp| mlp.parts());
    let logit_weights = weight_count(&spec.embedding.parts);
    let attentions = || tracks.clone().flat_map(|track| spec.attentions(track));
    let caches = tracks.clone().flat_map(|track| spec.caches(track)).filter_map(LayerCache::own);
    let token_bytes = caches.map(|cache| match cache.format.layout {
        PageLayout::Attention(shape) => {
            (shape.cached_width() * cache.format.element.bytes()) as u64
        }
        PageLayout::Recurrent(_) => 0,
    });
    let chosen: u64 = layers.iter().map(|layer| layer.top_k as u64 * layer.shard_bytes).sum();
    Outline {
        track_bytes: spec.track_bytes(tracks.clone()),
        track_read_bytes: spec.bytes_per_token() - chosen,
        track_weights: weight_count(matrices.chain(dense))
            - logit_weights * (1 + u64::from(spec.output.is_some())),
        logit_weights,
        kv_bytes_per_token: token_bytes.sum(),
        attention_operations: attentions()
            .map(|a| (2 * a.shape.heads * (a.shape.head_width + a.shape.value_width())) as u64)
            .sum(),
        syncs: spec.blocks.iter().filter(|block| block.tracks.len() > 1).count(),
        state_bytes: (spec.width * size_of::<f32>()) as u64,
        expert_tracks: spec.experts.keys().map(|layer| layer.track + 1).max().unwrap_or(0),
        layers,
    }
}

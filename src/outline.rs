//! Reduces a model's spec to the sizes that `trackyard plan` predicts from.

use trackyard_kernels::{
    AttentionShape, Element, Encoding, KvFormat, PAGE_TOKENS, PageFormat, PageLayout,
};
use trackyard_model::{CacheSpec, LayerCache, ModelSpec, Retention, Slice};
use trackyard_placement::{LayerOutline, Outline};

/// Returns the bytes of a row's activations going out and of its sums coming back. Most sums fit
/// in two bytes.
fn row_bytes(encoding: Encoding, width: usize) -> u64 {
    (encoding.row_bytes(width) + 2 * width) as u64
}

fn weight_count<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> u64 {
    slices.into_iter().map(|slice| (slice.outputs() * slice.inputs()) as u64).sum()
}

fn token_bytes(format: PageFormat) -> usize {
    let bytes = format.element.bytes();
    match format.layout {
        // Two scales and a sum take eight bytes for each head.
        PageLayout::Attention(shape) if format.element == Element::Q8 => {
            shape.cached_width() + 8 * shape.kv_heads
        }
        PageLayout::Attention(shape) | PageLayout::Sparse(shape) => shape.cached_width() * bytes,
        // A page has room for at least one row.
        PageLayout::Rows(rows) => rows.width() * bytes / rows.ratio.min(PAGE_TOKENS),
        PageLayout::Recurrent(_) => 0,
    }
}

/// Returns the outline for sequences of about `context` tokens.
pub fn outline(spec: &ModelSpec, context: usize, kv_format: KvFormat) -> Outline {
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
    let attended = |cost: &dyn Fn(AttentionShape) -> usize| {
        let all = tracks.clone().flat_map(|track| spec.attentions(track));
        let costs = all.map(|it| cost(it.shape) as f64 * it.reach().at(context) / context as f64);
        costs.sum::<f64>() as u64
    };
    let caches = tracks.clone().flat_map(|track| spec.caches(track)).filter_map(LayerCache::own);
    let caches: Vec<_> = caches.collect();
    let keeps_all = |cache: &CacheSpec| cache.retention == Retention::All;
    let growing = caches.iter().filter(|cache| keeps_all(cache) || !caches.iter().any(keeps_all));
    let chosen: u64 = layers.iter().map(|layer| layer.top_k as u64 * layer.shard_bytes).sum();
    Outline {
        track_bytes: spec.track_bytes(tracks.clone()),
        track_read_bytes: spec.bytes_per_token() - chosen,
        track_weights: weight_count(matrices.chain(dense))
            - logit_weights * (1 + u64::from(spec.output.is_some())),
        logit_weights,
        table_weights: weight_count(spec.tables()),
        kv_bytes_per_token: growing.map(|it| token_bytes(kv_format.apply(it.format)) as u64).sum(),
        kv_read_bytes: attended(&|shape| {
            token_bytes(kv_format.apply(PageFormat::attention(shape)))
        }),
        attention_operations: attended(&|it| 2 * it.heads * (it.head_width + it.value_width())),
        syncs: spec.blocks.iter().filter(|block| block.tracks.len() > 1).count(),
        state_bytes: (spec.width * size_of::<f32>()) as u64,
        expert_tracks: spec.experts.keys().map(|layer| layer.track + 1).max().unwrap_or(0),
        layers,
    }
}

//! A model's sizes, for predictions.

use std::path::Path;

use trackyard_kernels::Encoding;
use trackyard_placement::{LayerOutline, Outline};

use crate::hub::Snapshot;
use crate::source::is_hub_id;
use crate::{ModelSpec, Result, Slice, Weights};

/// A key or value in the cache.
const KV_BYTES: u64 = 2;

/// The activations out, and sums back, nearly all of which fit two bytes.
fn row_bytes(encoding: Encoding, width: usize) -> u64 {
    (encoding.row_bytes(width) + 2 * width) as u64
}

fn weights<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> u64 {
    slices.into_iter().map(|slice| (slice.outputs() * slice.inputs()) as u64).sum()
}

fn of_spec(spec: &ModelSpec) -> Outline {
    let tracks = 0..spec.tracks();
    let layers = spec.experts.values().map(|layer| {
        let count = layer.experts.len();
        LayerOutline {
            experts: count,
            top_k: layer.gating.top_k,
            shard_bytes: layer.experts.iter().map(|mlp| mlp.bytes()).sum::<u64>() / count as u64,
            shard_weights: weights(layer.experts.iter().flat_map(|mlp| mlp.parts())) / count as u64,
            row_bytes: row_bytes(layer.encoding, spec.width),
        }
    });
    let layers: Vec<_> = layers.collect();
    let matrices = tracks.clone().flat_map(|track| spec.matrices(track)).flat_map(|m| &m.parts);
    let dense = tracks.clone().flat_map(|track| spec.dense_mlps(track)).flat_map(|mlp| mlp.parts());
    let logit_weights = weights(&spec.embedding.parts);
    let attentions = || tracks.clone().flat_map(|track| spec.attentions(track));
    let states = attentions().filter(|attention| attention.has_own_state());
    let chosen: u64 = layers.iter().map(|layer| layer.top_k as u64 * layer.shard_bytes).sum();
    Outline {
        track_bytes: spec.track_bytes(tracks.clone()),
        track_read_bytes: spec.bytes_per_token() - chosen,
        track_weights: weights(matrices.chain(dense))
            - logit_weights * (1 + u64::from(spec.output.is_some())),
        logit_weights,
        kv_bytes_per_token: states
            .map(|attention| KV_BYTES * attention.shape.cached_width() as u64)
            .sum(),
        attention_operations: attentions()
            .map(|a| (2 * a.shape.heads * (a.shape.head_width + a.shape.value_width())) as u64)
            .sum(),
        syncs: spec.blocks.iter().filter(|block| block.tracks.len() > 1).count(),
        state_bytes: (spec.width * size_of::<f32>()) as u64,
        expert_tracks: spec.experts.keys().map(|layer| layer.track + 1).max().unwrap_or(0),
        layers,
    }
}

/// `model` is a `config.json`, its folder or a hub id. `tracks` nodes make a group.
pub async fn outline(
    model: &str,
    weights: Option<Weights>,
    tracks: usize,
) -> Result<(Outline, ModelSpec)> {
    let path = match Path::new(model) {
        path if path.is_dir() => path.join("config.json"),
        path if path.exists() || !is_hub_id(model) || model.ends_with(".json") => path.into(),
        _ => Snapshot::open(model, "main", "config.json").await?.folder.join("config.json"),
    };
    let spec = ModelSpec::read(&path, weights)?.for_group(tracks)?;
    Ok((of_spec(&spec), spec))
}

//! `qwen35` and `qwen35moe`: `qwen3next` with separate projections, and value heads in another order.
//!
//! The original has the value heads of one key head together. The file has them tiled: the first
//! value head of every key head, then every second one, and so on.

use std::ops::Range;

use serde_json::Value;
use trackyard_kernels::DeltaShape;

use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{names, qwen3, qwen3next};
use crate::config::merged;
use crate::kept_formats::FormatOf;
use crate::{BodySpec, DeltaSpec, MatrixSpec, ModelSpec};

const RENAMED: [(&str, &str); 4] = [
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
];

pub(super) fn dense(keys: &Keys) -> Result<Value, String> {
    qwen3next::hybrid(keys, "qwen3_5_text")
}

pub(super) fn sparse(keys: &Keys) -> Result<Value, String> {
    Ok(merged([qwen3next::hybrid(keys, "qwen3_5_moe_text")?, qwen3::experts(keys)?]))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    let place = names::renamed(wanted, &RENAMED).or_else(|| qwen3next::place(wanted))?;
    let Some(module) = wanted.module.strip_prefix("linear_attn.") else { return Some(place) };
    let key_heads = wanted.size("linear_num_key_heads");
    let group = wanted.size("linear_num_value_heads").div_ceil(key_heads);
    // The value heads start at index `first`, and take `width` indices each.
    let tiled = |first: usize, width: usize| {
        move |index: usize| {
            let Some(offset) = index.checked_sub(first) else { return index };
            let head = offset / width;
            first + (head % group * key_heads + head / group) * width + offset % width
        }
    };
    let queries_and_keys = 2 * key_heads * wanted.size("linear_key_head_dim");
    let width = wanted.size("linear_value_head_dim");
    let heads = key_heads * group;
    let channels = queries_and_keys + heads * width;
    // Later converters stack the projections in pairs.
    let wide =
        |place, first| wanted.or_stacked(place, "attn_qkv_gate", first, channels + heads * width);
    let narrow = |place, first| wanted.or_stacked(place, "ssm_beta_alpha", first, 2 * heads);
    Some(match module {
        "in_proj_qkv" => wide(place.with_rows(tiled(queries_and_keys, width)), 0),
        "in_proj_z" => wide(place.with_rows(tiled(0, width)), channels),
        "in_proj_b" => narrow(place.with_rows(tiled(0, 1)), 0),
        "in_proj_a" => narrow(place.with_rows(tiled(0, 1)), heads),
        "conv1d" => place.with_rows(tiled(queries_and_keys, width)),
        "A_log" | "dt_bias" => place.with_outputs(tiled(0, 1)),
        "out_proj" => place.with_columns(tiled(0, width)),
        _ => place,
    })
}

/// Tiles the value heads of the spec too, if the columns of some output projection cannot be put
/// back. That happens where a block of quantized weights spans two heads.
pub(super) fn follow_file_order(spec: &mut ModelSpec, format_of: FormatOf) {
    if spec.deltas(0).flat_map(|delta| &delta.output.parts).all(|part| format_of(part).is_ok()) {
        return;
    }
    let tracks = spec.blocks.iter_mut().flat_map(|block| &mut block.tracks);
    for part in tracks.flat_map(|track| &mut track.parts) {
        if let BodySpec::Delta(delta) = &mut part.body {
            tile_value_heads(delta);
        }
    }
}

/// The kernels share a key head only among neighbouring value heads. So in the tiled order, each
/// value head gets a copy of its key head.
fn tile_value_heads(delta: &mut DeltaSpec) {
    let shape = delta.shape;
    let DeltaShape { key_heads, key_width, value_heads, value_width, .. } = shape;
    let runs = |first: usize, width: usize, head_at: &dyn Fn(usize) -> usize| -> Vec<_> {
        let starts = (0..value_heads).map(|at| first + head_at(at) * width);
        starts.map(|start| start..start + width).collect()
    };
    let key_head = |at| at % key_heads;
    let value_head = |at| at % key_heads * (value_heads / key_heads) + at / key_heads;
    let keys = key_heads * key_width;
    let channels = [
        runs(0, key_width, &key_head),
        runs(keys, key_width, &key_head),
        runs(2 * keys, value_width, &value_head),
    ]
    .concat();
    let logits = [0, value_heads].map(|after| runs(shape.channels() + after, 1, &value_head));
    let (values, heads) = (runs(0, value_width, &value_head), runs(0, 1, &value_head));

    let pick_outputs = |matrix: &mut MatrixSpec, runs: &[Range<usize>]| {
        matrix.parts = runs.iter().flat_map(|run| matrix.outputs(run.clone())).collect();
    };
    pick_outputs(&mut delta.input, &[channels.clone(), logits.concat()].concat());
    pick_outputs(&mut delta.gate, &values);
    delta.output.parts.iter_mut().for_each(|part| part.pick_inputs(&values));
    delta.convolution.iter_mut().for_each(|part| part.pick_inputs(&channels));
    delta.log_rates.pick_inputs(&heads);
    delta.biases.pick_inputs(&heads);
    delta.shape.key_heads = value_heads;
}

//! Spends a budget of bits on the palette tensors that gain most from them.

use anyhow::{Result, ensure};
use trackyard_kernels::WeightFormat;
use trackyard_model::{MlpSpec, ModelSpec};

use crate::importance::Importance;
use crate::inputs::Recipe;
use crate::palette::ERRORS;
use crate::sizes::{stored_bytes, weight_count};

/// The size of all feed-forward matrices at two bits, the narrowest width.
struct SmallestSize {
    weights: f64,
    bytes: f64,
}

/// One more bit for one half of an MLP.
struct Upgrade {
    gain_per_byte: f64,
    bytes: f64,
    layer: usize,
    /// The half's index among those of all the layer's MLPs.
    half: usize,
}

fn smallest_size(spec: &ModelSpec, recipe: Recipe) -> SmallestSize {
    let mut size = SmallestSize { weights: 0.0, bytes: 0.0 };
    for half in spec.feed_forwards().flatten().flat_map(MlpSpec::halves) {
        size.weights += weight_count(&half) as f64;
        size.bytes += stored_bytes(&half, WeightFormat::Palette2, recipe.recovery_rank) as f64;
    }
    size
}

pub(crate) fn check_budget(spec: &ModelSpec, recipe: Recipe) -> Result<()> {
    let SmallestSize { weights, bytes } = smallest_size(spec, recipe);
    let needed = (800.0 * bytes / weights).ceil() / 100.0;
    ensure!(
        8.0 * bytes <= recipe.bits * weights,
        "--bits is {}, but this model needs at least {needed}",
        recipe.bits
    );
    Ok(())
}

/// Returns the widths in the form of [`trackyard_model::Compression::widths`].
///
/// A tensor's next bit always gains less than the one before, so a greedy choice is enough.
pub(crate) fn choose(spec: &ModelSpec, recipe: Recipe, importance: Importance) -> Vec<String> {
    let mut upgrades = Vec::new();
    for (layer, (mlps, importance)) in spec.feed_forwards().zip(&importance).enumerate() {
        let halves = mlps.iter().flat_map(MlpSpec::halves).zip(importance.as_flattened());
        for (half, (parts, importance)) in halves.enumerate() {
            let sizes = WeightFormat::PALETTES.map(|format| stored_bytes(&parts, format, 0) as f64);
            for step in 0..2 {
                let bytes = sizes[step + 1] - sizes[step];
                let gain_per_byte = importance * (ERRORS[step] - ERRORS[step + 1]) / bytes;
                upgrades.push(Upgrade { gain_per_byte, bytes, layer, half });
            }
        }
    }
    upgrades.sort_by(|a, b| b.gain_per_byte.total_cmp(&a.gain_per_byte));
    let mut widths: Vec<_> = importance.iter().map(|mlps| vec![b'2'; 2 * mlps.len()]).collect();
    let smallest = smallest_size(spec, recipe);
    let mut spare_bytes = recipe.bits * smallest.weights / 8.0 - smallest.bytes;
    for Upgrade { bytes, layer, half, .. } in upgrades {
        if bytes <= spare_bytes {
            spare_bytes -= bytes;
            widths[layer][half] += 1;
        }
    }
    widths.into_iter().map(|digits| digits.into_iter().map(char::from).collect()).collect()
}

//! What tensors take, and how a budget of bits is spent on them.

use anyhow::{Result, ensure};
use trackyard_kernels::{Palette, WeightFormat};
use trackyard_model::{MlpSpec, ModelSpec, Slice};

use crate::Recipe;
use crate::palette::ERRORS;
use crate::survey::Importance;

pub(crate) fn weights_of(slices: &[&Slice]) -> usize {
    slices.iter().map(|slice| slice.outputs() * slice.inputs()).sum()
}

/// Of one of [`MlpSpec::halves`], with its recovery.
pub(crate) fn stored_bytes(half: &[&Slice], format: WeightFormat, rank: usize) -> usize {
    let (outputs, inputs) = (half.len() * half[0].outputs(), half[0].inputs());
    let palettes = if format.is_palette() { half.len() * size_of::<Palette>() } else { 0 };
    outputs * format.stored_row_bytes(inputs) + palettes + 2 * rank * (outputs + inputs)
}

/// The weights, and their bytes at the least width.
fn least(spec: &ModelSpec, recipe: Recipe) -> [f64; 2] {
    let halves = spec.feed_forwards().flatten().flat_map(MlpSpec::halves);
    halves.fold([0.0; 2], |[weights, bytes], half| {
        let own = stored_bytes(&half, WeightFormat::Palette2, recipe.recovery_rank);
        [weights + weights_of(&half) as f64, bytes + own as f64]
    })
}

pub(crate) fn check_budget(spec: &ModelSpec, recipe: Recipe) -> Result<()> {
    let [weights, bytes] = least(spec, recipe);
    let needed = (800.0 * bytes / weights).ceil() / 100.0;
    ensure!(
        8.0 * bytes <= recipe.bits * weights,
        "--bits is {}, but this model needs at least {needed}",
        recipe.bits
    );
    Ok(())
}

/// As [`trackyard_model::Compression::widths`] has them. A further bit always gains less than the
/// one before, so the best are simply bought first.
pub(crate) fn choose(spec: &ModelSpec, recipe: Recipe, importance: Importance) -> Vec<String> {
    let mut offers = Vec::new();
    for (layer, (mlps, importance)) in spec.feed_forwards().zip(&importance).enumerate() {
        let halves = mlps.iter().flat_map(MlpSpec::halves).zip(importance.as_flattened());
        for (place, (half, importance)) in halves.enumerate() {
            let bytes = WeightFormat::PALETTES.map(|format| stored_bytes(&half, format, 0) as f64);
            for step in 0..2 {
                let price = bytes[step + 1] - bytes[step];
                offers.push((
                    importance * (ERRORS[step] - ERRORS[step + 1]) / price,
                    price,
                    layer,
                    place,
                ));
            }
        }
    }
    offers.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut widths: Vec<_> = importance.iter().map(|mlps| vec![b'2'; 2 * mlps.len()]).collect();
    let [weights, bytes] = least(spec, recipe);
    let mut left = recipe.bits * weights / 8.0 - bytes;
    for (_, price, layer, place) in offers {
        if price <= left {
            (left, widths[layer][place]) = (left - price, widths[layer][place] + 1);
        }
    }
    widths.into_iter().map(|digits| digits.into_iter().map(char::from).collect()).collect()
}

//! Makes a config's `rope_parameters` from a file's keys, or from its tensor of factors.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::keys::Keys;
use crate::files::Location;
use crate::stored::{float_type, to_floats};

/// The tensor with the number that divides each pair's frequency.
pub(super) const FACTORS: &str = "rope_freqs.weight";
/// A pair whose frequency is divided by this much never rotates.
const STOPPING_FACTOR: f32 = 1e20;
const MAX_PAIRS: usize = 1 << 11;
/// Llama 3's original context. Factors fix only its ratios to the two bounds, so any would do.
const ORIGINAL_CONTEXT: u32 = 8192;
/// The relative error that a fitted factor may have, given that the converter computes in f32.
const TOLERANCE: f64 = 2e-5;

/// Returns the parameters for heads of which `rotated` columns are rotated.
pub(super) fn parameters(keys: &Keys, rotated: usize) -> Result<Value, String> {
    let theta = keys.optional_number("rope.freq_base")?.unwrap_or(10_000.0);
    let factor = keys.optional_number("rope.scaling.factor")?;
    let factor = factor.or(keys.optional_number("rope.scale_linear")?).unwrap_or(1.0);
    let kind = keys.text("rope.scaling.type")?.unwrap_or("linear");
    let is_plain = kind == "none" || (kind == "linear" && factor == 1.0);
    let mut parameters = match (kind, keys.tensor(FACTORS)) {
        (_, None) if is_plain => json!({"rope_type": "default"}),
        (_, Some(tensor)) if is_plain => fit(&read_factors(tensor, rotated / 2)?, theta.into())
            .ok_or(format!("{FACTORS} has other factors than Llama 3's scaling can give"))?,
        ("linear", None) => json!({"rope_type": "linear", "factor": factor}),
        ("yarn", None) => yarn(keys, factor)?,
        _ => return Err(keys.unsupported("rope.scaling.type")),
    };
    parameters["rope_theta"] = theta.into();
    Ok(parameters)
}

/// Returns `partial_rotary_factor`. Families multiply it by the width and round down, so it must
/// not be too small.
pub(super) fn share(rotated: usize, width: usize) -> f64 {
    let share = rotated as f64 / width as f64;
    if share * (width as f64) < rotated as f64 { share.next_up() } else { share }
}

/// Returns the parameters of proportional RoPE, whose last pairs have a factor that stops them.
pub(super) fn proportional(keys: &Keys, width: usize) -> Result<Value, String> {
    let tensor = keys.tensor(FACTORS).ok_or(format!("it has no tensor {FACTORS}"))?;
    let factors = read_factors(tensor, width / 2)?;
    let rotated = factors.iter().take_while(|factor| **factor == 1.0).count();
    if factors[rotated..].iter().any(|factor| *factor < STOPPING_FACTOR) {
        return Err(format!("{FACTORS} has other factors than proportional RoPE can give"));
    }
    Ok(json!({
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base")?,
        "partial_rotary_factor": share(2 * rotated, width),
    }))
}

/// Leaves out `yarn_attn_factor`, as llama.cpp does. The converter also fills that key from a
/// setting that transformers ignores.
fn yarn(keys: &Keys, factor: f32) -> Result<Value, String> {
    let original = keys.optional_size("rope.scaling.original_context_length")?;
    Ok(json!({
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original.unwrap_or(keys.size("context_length")?),
        "beta_fast": keys.optional_number("rope.scaling.yarn_beta_fast")?,
        "beta_slow": keys.optional_number("rope.scaling.yarn_beta_slow")?,
        "truncate": keys.flag("rope.scaling.yarn_truncate")?,
    }))
}

fn read_factors(tensor: &Location, pairs: usize) -> Result<Vec<f32>, String> {
    let dtype = float_type(&tensor.dtype).filter(|_| tensor.shape == [pairs] && pairs <= MAX_PAIRS);
    let dtype = dtype.ok_or(format!("{FACTORS} must have {pairs} floats"))?;
    let bytes = tensor.read_whole().map_err(|cause| format!("reading {FACTORS}: {cause}"))?;
    to_floats(dtype, bytes).map_err(|cause| format!("{FACTORS}: {cause}"))
}

/// Finds the settings of Llama 3's scaling that give these factors.
///
/// A pair's share of its unscaled frequency rises in a straight line with its number of rotations
/// within the original context. That line is zero at the low bound, and one at the high bound.
pub(super) fn fit(factors: &[f32], theta: f64) -> Option<Value> {
    let factor = factors.iter().copied().reduce(f32::max).map(f64::from)?;
    if factors.iter().all(|it| f64::from(*it) == factor) {
        return Some(json!({"rope_type": "linear", "factor": factor}));
    }
    let rotations = |pair: usize| {
        f64::from(ORIGINAL_CONTEXT) / TAU / libm::pow(theta, pair as f64 / factors.len() as f64)
    };
    let share = |pair: usize| (factor / f64::from(factors[pair]) - 1.0) / (factor - 1.0);
    let first_scaled = factors.iter().position(|it| *it != 1.0)?;
    let first_full = factors.iter().position(|it| f64::from(*it) == factor)?;
    let last = first_full.checked_sub(1)?;
    let slope_to =
        |other: usize| (share(other) - share(last)) / (rotations(other) - rotations(last));
    // With fewer than two pairs on the line, any line will do that leaves the others off it.
    let slope = match first_scaled < last {
        true => slope_to(first_scaled),
        false => slope_to(first_full).max(slope_to(last.saturating_sub(1))),
    };
    let low = rotations(last) - share(last) / slope;
    let exact = [low, low + 1.0 / slope];
    let fits = |bounds: &[f64; 2]| {
        let [low, high] = *bounds;
        factors.iter().enumerate().all(|(pair, &stored)| {
            let share = ((rotations(pair) - low) / (high - low)).clamp(0.0, 1.0);
            (((1.0 - share) / factor + share) * f64::from(stored) - 1.0).abs() < TOLERANCE
        })
    };
    // Round bounds are tried first, since they give the original config's bits.
    let round = exact.map(|bound| (bound * 100.0).round() / 100.0);
    let [low, high] = [round, exact].into_iter().find(fits)?;
    Some(json!({
        "rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
    }))
}

//! Samples a token and its log-probability from each row of logits.

use std::cmp::Ordering;

use super::handle::Cpu;
use super::isa::Isa;
use super::math::{exp, max_lanes, sum_lanes};
use super::pool::Disjoint;
use super::rows::Rows;
use super::simd::{LANES, kernel};
use crate::operand::largest_magnitude;
use crate::sampling::check_draws;
use crate::{Draw, Pick, Result, Sampler, Scored};

/// Orders larger values first, and lower ids first among equal values.
fn by_rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    // Adding zero makes -0.0 equal to 0.0.
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// Keeps the `count` largest, in order.
pub(super) fn keep_largest(entries: &mut Vec<(u32, f32)>, count: usize) {
    if count < entries.len() {
        entries.select_nth_unstable_by(count, by_rank);
        entries.truncate(count);
    }
    entries.sort_unstable_by(by_rank);
}

kernel! {
    /// Scales a row into `out`, and returns whether the result is finite.
    fn scale_into(_simd, row: &[f32], scale: f32, out: &mut [f32]) -> bool {
        for (out, value) in out.iter_mut().zip(row) {
            *out = value * scale;
        }
        largest_magnitude(&out[..row.len()]).is_finite()
    }
}

kernel! {
    fn largest(simd, logits: &[f32]) -> f32 {
        let mut largest = simd.splat(f32::MIN);
        for values in logits.as_chunks().0 {
            largest = simd.max(simd.load(values), largest);
        }
        max_lanes(simd, largest)
    }
}

kernel! {
    /// Writes `exp((logit - largest) / temperature)` and returns the sum.
    fn exponentiate(simd, logits: &[f32], largest: f32, temperature: f32, out: &mut [f32]) -> f32 {
        let mut total = simd.splat(0.0);
        for (out, values) in out.as_chunks_mut().0.iter_mut().zip(logits.as_chunks().0) {
            let below = simd.sub(simd.load(values), simd.splat(largest));
            let weights = exp(simd, simd.div(below, simd.splat(temperature)));
            total = simd.add(total, weights);
            *out = simd.store(weights);
        }
        sum_lanes(simd, total)
    }
}

/// Returns the first candidate at which the weights so far exceed `share` of `total`, or else the
/// last.
fn reach(candidates: &[(u32, f32)], share: f64, total: f64) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        sum > share * total
    });
    reached.unwrap_or(candidates.len() - 1)
}

fn total_weight(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

fn choose(isa: Isa, mut logits: Vec<f32>, sampler: &Sampler, weights: &mut [f32]) -> u32 {
    for adjustment in &sampler.adjustments {
        let logit = &mut logits[adjustment.token as usize];
        let penalized =
            if *logit > 0.0 { *logit / adjustment.penalty } else { *logit * adjustment.penalty };
        // An extreme penalty can overflow.
        *logit = (penalized + adjustment.bias).clamp(f32::MIN, f32::MAX);
    }
    for (logits, word) in logits.chunks_mut(32).zip(&sampler.allowed) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
    let largest = largest(isa, &logits);
    let likeliest = logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32;
    if sampler.temperature == 0.0 {
        return likeliest;
    }

    // The likeliest token has weight 1, so it survives every filter.
    exponentiate(isa, &logits, largest, sampler.temperature, weights);
    let mut candidates: Vec<(u32, f32)> = (0..).zip(weights.iter().copied()).collect();
    candidates.retain(|&(_, weight)| weight > 0.0);
    if sampler.top_k > 0 && sampler.top_k < candidates.len() {
        keep_largest(&mut candidates, sampler.top_k);
    }
    if sampler.top_p < 1.0 && !candidates.is_empty() {
        // Tokens below this floor cannot add up to the part that is cut, so they need no sorting.
        let (share, total) = (f64::from(sampler.top_p), total_weight(&candidates));
        let floor = ((1.0 - share) * total / candidates.len() as f64).min(1.0);
        candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
        candidates.sort_unstable_by(by_rank);
        candidates.truncate(reach(&candidates, share, total) + 1);
    }
    candidates.retain(|&(_, weight)| weight >= sampler.min_p);
    if candidates.is_empty() {
        return likeliest;
    }
    candidates[reach(&candidates, sampler.uniform, total_weight(&candidates))].0
}

fn sample_row(isa: Isa, row: &[f32], scale: f32, draw: &Draw) -> Option<Scored> {
    let mut logits = vec![f32::NEG_INFINITY; row.len().next_multiple_of(LANES)];
    if !scale_into(isa, row, scale, &mut logits) {
        return None;
    }
    let mut weights = vec![0.0; logits.len()];
    let largest = largest(isa, &logits);
    let log_total = libm::logf(exponentiate(isa, &logits, largest, 1.0, &mut weights));
    let logprob = |token: u32| logits[token as usize] - largest - log_total;

    let token = match &draw.pick {
        Pick::Given(token) => *token,
        Pick::Sampled(sampler) => choose(isa, logits.clone(), sampler, &mut weights),
    };
    let mut alternatives = Vec::new();
    if draw.alternatives > 0 {
        let mut ranked = (0..).zip(logits[..row.len()].iter().copied()).collect();
        keep_largest(&mut ranked, draw.alternatives);
        alternatives.extend(ranked.iter().map(|&(token, _)| (token, logprob(token))));
    }
    Some(Scored { token, logprob: logprob(token), alternatives })
}

pub(super) fn sample(
    cpu: &Cpu,
    logits: &Rows,
    scale: f32,
    draws: &[Draw],
) -> Result<Vec<Option<Scored>>> {
    check_draws(draws, logits.shape())?;
    let mut results = vec![None; draws.len()];
    let out = Disjoint::new(&mut results);
    cpu.pool.run(draws.len(), |rows| {
        for row in rows {
            let result = sample_row(cpu.isa, logits.row(row), scale, &draws[row]);
            // SAFETY: each row belongs to one task.
            unsafe { out.slice(row, 1)[0] = result };
        }
    });
    Ok(results)
}

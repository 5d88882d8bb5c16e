//! Samples a token and its log-probability from each row of logits.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::handle::Cpu;
use super::isa::Isa;
use super::math::{exp, sum_lanes};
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
        simd.max_lanes(largest)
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

/// Returns the index and the token of the first candidate at which the weights so far exceed
/// `share` of `total`, or else of the last.
fn reach(
    candidates: impl Iterator<Item = (u32, f32)>,
    share: f64,
    total: f64,
) -> Option<(usize, u32)> {
    let (mut sum, mut last) = (0.0, None);
    for (index, (token, weight)) in candidates.enumerate() {
        (sum, last) = (sum + f64::from(weight), Some((index, token)));
        if sum > share * total {
            break;
        }
    }
    last
}

fn total_weight(candidates: impl Iterator<Item = (u32, f32)>) -> f64 {
    candidates.map(|(_, weight)| f64::from(weight)).sum()
}

/// Draws among the candidates that `min_p` leaves.
fn draw(candidates: impl Iterator<Item = (u32, f32)> + Clone, sampler: &Sampler) -> Option<u32> {
    let left = candidates.filter(|&(_, weight)| weight >= sampler.min_p);
    reach(left.clone(), sampler.uniform, total_weight(left)).map(|(_, token)| token)
}

/// Keeps the candidates that `top_k` and `top_p` leave.
fn keep_likeliest(candidates: &mut Vec<(u32, f32)>, sampler: &Sampler) {
    if sampler.top_k > 0 && sampler.top_k < candidates.len() {
        keep_largest(candidates, sampler.top_k);
    }
    if sampler.top_p < 1.0 {
        // Tokens below this floor cannot add up to the part that is cut, so they need no sorting.
        let (share, total) = (f64::from(sampler.top_p), total_weight(candidates.iter().copied()));
        let floor = ((1.0 - share) * total / candidates.len() as f64).min(1.0);
        candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
        candidates.sort_unstable_by(by_rank);
        let last = reach(candidates.iter().copied(), share, total);
        candidates.truncate(last.map_or(0, |(index, _)| index + 1));
    }
}

fn adjusted<'a>(logits: &'a [f32], sampler: &Sampler) -> Cow<'a, [f32]> {
    let mut logits = Cow::Borrowed(logits);
    for adjustment in &sampler.adjustments {
        let logit = &mut logits.to_mut()[adjustment.token as usize];
        let penalized =
            if *logit > 0.0 { *logit / adjustment.penalty } else { *logit * adjustment.penalty };
        // An extreme penalty can overflow.
        *logit = (penalized + adjustment.bias).clamp(f32::MIN, f32::MAX);
    }
    if !sampler.allowed.is_empty() {
        for (logits, word) in logits.to_mut().chunks_mut(32).zip(&sampler.allowed) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    logits
}

/// `weights` come in as those of `logits` at temperature 1.
fn choose(isa: Isa, logits: &[f32], sampler: &Sampler, weights: &mut [f32]) -> u32 {
    let logits = adjusted(logits, sampler);
    let largest = largest(isa, &logits);
    let likeliest = || logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32;
    if sampler.temperature == 0.0 {
        return likeliest();
    }

    // The likeliest token has weight 1, so it survives every filter.
    if sampler.temperature != 1.0 || matches!(logits, Cow::Owned(_)) {
        exponentiate(isa, &logits, largest, sampler.temperature, weights);
    }
    let candidates = (0..).zip(weights.iter().copied()).filter(|&(_, weight)| weight > 0.0);
    // A list of a whole vocabulary takes longer to make than all the rest.
    let token = if sampler.top_k > 0 || sampler.top_p < 1.0 {
        let mut listed = candidates.collect();
        keep_likeliest(&mut listed, sampler);
        draw(listed.iter().copied(), sampler)
    } else {
        draw(candidates, sampler)
    };
    token.unwrap_or_else(likeliest)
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
        Pick::Sampled(sampler) => choose(isa, &logits, sampler, &mut weights),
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

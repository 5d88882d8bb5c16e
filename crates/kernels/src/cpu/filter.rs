//! Makes each row's result from the cached rows up to its own: by pooling, or by a convolution.

use super::handle::Cpu;
use super::math::exp;
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use super::sparse::RowsCache;
use crate::{Filter, Paged, Result};

/// One cached row's share in a result.
struct Tap<'a> {
    values: &'a [[u16; LANES]],
    logits: &'a [[u16; LANES]],
    /// The weights of a convolution, or the biases of the logits.
    terms: &'a [f32],
}

/// Loads the vector with this index, which the end of `values` may cut short.
#[inline(always)]
fn load_padded<S: Simd>(simd: S, values: &[f32], index: usize) -> S::F32 {
    let (rest, mut lanes) = (&values[index * LANES..], [0.0; LANES]);
    if let Some(whole) = rest.first_chunk() {
        return simd.load(whole);
    }
    lanes[..rest.len()].copy_from_slice(rest);
    simd.load(&lanes)
}

#[inline(always)]
fn logits<S: Simd>(simd: S, tap: &Tap, index: usize) -> S::F32 {
    simd.add(simd.load_f16(&tap.logits[index]), load_padded(simd, tap.terms, index))
}

kernel! {
    fn blend(simd, filter: &Filter<Vec<f32>>, taps: &[Tap], out: &mut [f32]) {
        for (index, out) in out.chunks_mut(LANES).enumerate() {
            let [mut sum, mut total] = [simd.splat(0.0); 2];
            let mut largest = simd.splat(f32::MIN);
            for tap in taps.iter().filter(|tap| !tap.logits.is_empty()) {
                largest = simd.max(logits(simd, tap, index), largest);
            }
            for tap in taps {
                let weight = match filter {
                    Filter::Mean { .. } => simd.splat(1.0),
                    Filter::Softmax { .. } => exp(simd, simd.sub(logits(simd, tap, index), largest)),
                    Filter::Convolution { .. } => load_padded(simd, tap.terms, index),
                };
                sum = simd.fma(weight, simd.load_f16(&tap.values[index]), sum);
                total = simd.add(total, weight);
            }
            let is_weighted_mean = !matches!(filter, Filter::Convolution { .. });
            let result = simd.store(if is_weighted_mean { simd.div(sum, total) } else { sum });
            out.copy_from_slice(&result[..out.len()]);
        }
    }
}

pub(super) fn filter(
    cpu: &Cpu,
    rows: &Paged<Cpu>,
    filter: &Filter<Vec<f32>>,
    out: &mut Rows,
) -> Result<()> {
    let rows = RowsCache::of(rows)?;
    filter.check(rows.layout, filter.vector().map(Vec::len))?;
    rows.batch.check_pages("filter", rows.cache.pages)?;
    let (width, ratio, (count, distance)) = (rows.layout.part_width, filter.ratio(), filter.taps());
    out.reshape(rows.batch.rows.len(), width);
    out.update(cpu, |row, out| {
        let position = rows.batch.rows[row].position;
        if !(position + 1).is_multiple_of(ratio) {
            return out.fill(0.0);
        }
        let tap = |index: usize| {
            let at = position.checked_sub((count - 1 - index) * distance)?;
            let part = |part| rows.part(row, at, part);
            Some(match filter {
                Filter::Mean { .. } => Tap { values: part(0), logits: &[], terms: &[] },
                Filter::Convolution { weights, .. } => {
                    Tap { values: part(0), logits: &[], terms: &weights[index * width..][..width] }
                }
                Filter::Softmax { biases, .. } => {
                    let (half, halves) = (index / ratio, count / ratio);
                    let terms = &biases[(index % ratio * halves + half) * width..][..width];
                    Tap { values: part(half), logits: part(halves + half), terms }
                }
            })
        };
        blend(cpu.isa, filter, &(0..count).filter_map(tap).collect::<Vec<_>>(), out);
    });
    Ok(())
}

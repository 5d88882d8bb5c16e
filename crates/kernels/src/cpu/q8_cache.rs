//! Keys, values and queries as 8-bit codes, and the layout of their pages.
//!
//! A head's page is a list of [`Quads`]. The first has each position's key scale and value scale as
//! a pair of bf16, and the second the number that a sum of products with its key starts from. Then
//! come the keys, with a position per lane and four columns per word, and then the values, with a
//! column per lane and four positions per word.
//!
//! Keys and queries are first turned by a Hadamard matrix. That keeps their products, and spreads
//! the few large columns that would otherwise set the scale.

use super::simd::{LANES, Quads, RUN, kernel};

/// A query's codes have seven bits and no sign, so they are this much too large.
const QUERY_OFFSET: i32 = 64;
/// The most that a sum of codes may be before rounding, if eight of them share a 16-bit sum of
/// products. Rounding adds at most 4, and 258 × 127 < 2^15.
pub(super) const SHORT_SUM_LIMIT: f32 = 254.0;
/// Smaller scales would make products subnormal, which is slow.
const LEAST_SCALE: f32 = 1e-18;
const HEADER_QUADS: usize = 2;

/// One head's part of a page.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    pub scales: &'a Quads,
    pub starts: &'a Quads,
    /// Each run has sixteen columns.
    pub keys: &'a [[Quads; RUN]],
    pub values: &'a [[Quads; RUN]],
}

pub(super) fn runs(head_width: usize) -> usize {
    head_width.div_ceil(LANES)
}

pub(super) fn head_bytes(head_width: usize) -> usize {
    (HEADER_QUADS + 2 * RUN * runs(head_width)) * size_of::<Quads>()
}

impl<'a> Head<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Self {
        let (header, rest) = bytemuck::cast_slice::<_, Quads>(bytes).split_at(HEADER_QUADS);
        let runs = rest.as_chunks().0;
        let (keys, values) = runs.split_at(runs.len() / 2);
        Self { scales: &header[0], starts: &header[1], keys, values }
    }
}

/// Returns the size of the Hadamard matrix, by which turning both sides multiplies a product.
fn turned_columns(head_width: usize) -> usize {
    1 << head_width.trailing_zeros()
}

/// Turns `values` into `out`, and pads them with zeros.
#[inline(always)]
fn turn(values: &[f32], out: &mut [[f32; LANES]]) {
    let (turned, padding) = out.as_flattened_mut().split_at_mut(values.len());
    turned.copy_from_slice(values);
    padding.fill(0.0);
    for half in (0..values.len().trailing_zeros()).map(|step| 1 << step) {
        for both in turned.chunks_exact_mut(2 * half) {
            let (low, high) = both.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

/// Returns the largest magnitude, or NaN if a value is not finite.
#[inline(always)]
fn magnitude(values: &[f32]) -> f32 {
    let largest = f32::from_bits(values.iter().fold(0, |most, it| most.max(it.abs().to_bits())));
    if largest.is_finite() { largest } else { f32::NAN }
}

/// Returns the largest sum of those values of one sign that share a 16-bit sum of products.
#[inline(always)]
fn largest_short_sum(runs: &[[f32; LANES]]) -> f32 {
    let mut largest = 0_f32;
    for run in runs {
        let mut sums = [[0_f32; 2]; 2];
        for (column, value) in run.iter().enumerate() {
            let [positive, negative] = &mut sums[column / 2 % 2];
            (*positive, *negative) = (*positive + value.max(0.0), *negative - value.min(0.0));
        }
        largest = sums.as_flattened().iter().fold(largest, |most, &sum| most.max(sum));
    }
    largest
}

/// Rounds a scale up to bf16. NaN becomes the least scale.
#[inline(always)]
fn stored_scale(least: f32) -> f32 {
    f32::from_bits((least.max(LEAST_SCALE).to_bits() + 0xffff) & 0xffff_0000)
}

#[inline(always)]
fn code(value: f32, inverse_scale: f32) -> i8 {
    (value * inverse_scale).round_ties_even() as i8
}

kernel! {
    /// Writes one position into a head's page. `scratch` has a vector for each run.
    pub(super) fn store(
        _simd, key: &[f32], value: &[f32], slot: usize, scratch: &mut [[f32; LANES]], page: &mut [u8],
    ) {
        turn(key, scratch);
        let [key_size, value_size] = [magnitude(scratch.as_flattened()), magnitude(value)];
        let key_scale =
            stored_scale((key_size / 127.0).max(largest_short_sum(scratch) / SHORT_SUM_LIMIT));
        let value_scale = stored_scale(value_size / 127.0);
        let (header, rest) = page.split_at_mut(HEADER_QUADS * size_of::<Quads>());
        let quads: &mut [[[i8; 4]; LANES]] = bytemuck::cast_slice_mut(rest);
        let (keys, values) = quads.split_at_mut(quads.len() / 2);

        let (mut sum, inverse) = (0, 1.0 / key_scale);
        for (quads, columns) in keys.iter_mut().zip(scratch.as_flattened().as_chunks::<4>().0) {
            for (stored, &column) in quads[slot].iter_mut().zip(columns) {
                *stored = code(column, inverse);
                sum += i32::from(*stored);
            }
        }
        let inverse = 1.0 / value_scale;
        for (run, columns) in values.chunks_exact_mut(RUN).zip(value.chunks(LANES)) {
            for (stored, &column) in run[slot / 4].iter_mut().zip(columns) {
                stored[slot % 4] = code(column, inverse);
            }
        }
        // Only the key's scale can be NaN, since a mask hides scores but multiplies value scales.
        let key_scale = if (key_size + value_size).is_nan() { f32::NAN } else { key_scale };
        let header: &mut [Quads] = bytemuck::cast_slice_mut(header);
        header[0][slot] = key_scale.to_bits() >> 16 | value_scale.to_bits();
        header[1][slot] = (-QUERY_OFFSET * sum).cast_unsigned();
    }
}

/// Writes a query's codes, and returns the factor that its products with keys need.
#[inline(always)]
pub(super) fn code_query<'a>(
    query: &[f32],
    scratch: &mut [[f32; LANES]],
    runs: impl Iterator<Item = &'a mut [u32; RUN]>,
) -> f32 {
    turn(query, scratch);
    let size = magnitude(scratch.as_flattened());
    let scale = (size / (QUERY_OFFSET - 1) as f32).max(LEAST_SCALE);
    for (run, values) in runs.zip(&*scratch) {
        for (stored, &value) in bytemuck::cast_slice_mut(run).iter_mut().zip(values) {
            *stored = (i32::from(code(value, 1.0 / scale)) + QUERY_OFFSET) as u8;
        }
    }
    if size.is_nan() { size } else { scale / turned_columns(query.len()) as f32 }
}

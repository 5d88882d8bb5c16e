//! A panel of an affine format is a stored row in which each field has become sixteen, one for each
//! lane. A field is a factor of two bytes, a byte of multipliers, or a word of codes.

use crate::Affine;
use crate::cpu::isa::LANES;

#[inline(always)]
fn scatter<const BYTES: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
    let lanes = panel.as_chunks_mut::<BYTES>().0.as_chunks_mut::<LANES>().0;
    for (field, lanes) in row.as_chunks().0.iter().zip(lanes) {
        lanes[lane] = *field;
    }
}

#[inline(always)]
fn gather<const BYTES: usize>(panel: &[u8], lane: usize, row: &mut [u8]) {
    let lanes = panel.as_chunks::<BYTES>().0.as_chunks::<LANES>().0;
    for (field, lanes) in row.as_chunks_mut().0.iter_mut().zip(lanes) {
        *field = lanes[lane];
    }
}

/// Copies a stored row into one lane of a panel.
pub(in crate::cpu) fn pack_row(format: Affine, row: &[u8], lane: usize, panel: &mut [u8]) {
    let ([factors, multipliers, _], bytes) = (format.layout().parts(), format.super_block_bytes());
    let codes = factors + multipliers;
    for (row, panel) in row.chunks_exact(bytes).zip(panel.chunks_exact_mut(LANES * bytes)) {
        scatter::<2>(&row[..factors], lane, panel);
        scatter::<1>(&row[factors..codes], lane, &mut panel[LANES * factors..]);
        scatter::<4>(&row[codes..], lane, &mut panel[LANES * codes..]);
    }
}

/// Dequantizes one lane of a panel.
pub(in crate::cpu) fn read_row(format: Affine, panel: &[u8], lane: usize, out: &mut [f32]) {
    let ([factors, multipliers, _], bytes) = (format.layout().parts(), format.super_block_bytes());
    let (codes, mut row) = (factors + multipliers, vec![0; panel.len() / LANES]);
    for (row, panel) in row.chunks_exact_mut(bytes).zip(panel.chunks_exact(LANES * bytes)) {
        gather::<2>(panel, lane, &mut row[..factors]);
        gather::<1>(&panel[LANES * factors..], lane, &mut row[factors..codes]);
        gather::<4>(&panel[LANES * codes..], lane, &mut row[codes..]);
    }
    format.dequantize(&row, out);
}

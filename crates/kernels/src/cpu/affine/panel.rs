//! A panel of an affine format is a stored row in which each field has become sixteen, one for each
//! lane. A field is a factor, a single byte, or a word of codes.

use crate::Affine;
use crate::affine::{Layout, for_affine};
use crate::cpu::isa::LANES;

#[inline(always)]
fn scatter<const BYTES: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
    let lanes = panel.as_chunks_mut::<BYTES>().0.as_chunks_mut::<LANES>().0;
    for (field, lanes) in row.as_chunks().0.iter().zip(lanes) {
        lanes[lane % LANES] = *field;
    }
}

#[inline(always)]
fn gather<const BYTES: usize>(panel: &[u8], lane: usize, row: &mut [u8]) {
    let lanes = panel.as_chunks::<BYTES>().0.as_chunks::<LANES>().0;
    for (field, lanes) in row.as_chunks_mut().0.iter_mut().zip(lanes) {
        *field = lanes[lane];
    }
}

#[inline(always)]
fn scatter_row(layout: Layout, row: &[u8], lane: usize, panel: &mut [u8]) {
    let ([factors, bytes, _], all) = (layout.parts(), layout.bytes());
    let (words, end) = (factors + bytes, row.len() - layout.row_factor_bytes());
    for (row, panel) in row[..end].chunks_exact(all).zip(panel.chunks_exact_mut(LANES * all)) {
        scatter::<2>(&row[..factors], lane, panel);
        scatter::<1>(&row[factors..words], lane, &mut panel[LANES * factors..]);
        scatter::<4>(&row[words..], lane, &mut panel[LANES * words..]);
    }
    scatter::<4>(&row[end..], lane, &mut panel[LANES * end..]);
}

/// Copies a stored row into one lane of a panel. Returns `None` if a weight is not finite.
pub(in crate::cpu) fn pack_row(
    format: Affine,
    row: &[u8],
    lane: usize,
    panel: &mut [u8],
) -> Option<()> {
    for_affine!(format, FORMAT => {
        scatter_row(const { FORMAT.layout() }, row, lane, panel);
        FORMAT.is_finite(row).then_some(())
    })
}

/// Dequantizes one lane of a panel.
pub(in crate::cpu) fn read_row(format: Affine, panel: &[u8], lane: usize, out: &mut [f32]) {
    let (layout, mut row) = (format.layout(), vec![0; panel.len() / LANES]);
    let ([factors, bytes, _], all) = (layout.parts(), layout.bytes());
    let (words, end) = (factors + bytes, row.len() - layout.row_factor_bytes());
    for (row, panel) in row[..end].chunks_exact_mut(all).zip(panel.chunks_exact(LANES * all)) {
        gather::<2>(panel, lane, &mut row[..factors]);
        gather::<1>(&panel[LANES * factors..], lane, &mut row[factors..words]);
        gather::<4>(&panel[LANES * words..], lane, &mut row[words..]);
    }
    gather::<4>(&panel[LANES * end..], lane, &mut row[end..]);
    format.dequantize(&row, out);
}

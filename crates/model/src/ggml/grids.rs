//! Reads the blocks of the IQ1, IQ2 and IQ3 types, whose codes index a grid of four or eight weights
//! each. A run is eight weights, and a span is four runs or two.

use std::array::from_fn;

use half::f16;
use trackyard_kernels::SuperBlock;

use super::blocks::f16_at;

/// Returns field `index` of `bytes`, whose fields have `bits` bits and start at the lowest bit.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> u16 {
    let (first, last) = (index * bits / 8, (index * bits + bits - 1) / 8);
    let both = u32::from(bytes[first]) | u32::from(bytes[last]) << 8;
    (both >> (index * bits % 8) & ((1 << bits) - 1)) as u16
}

#[inline(always)]
fn set_indices(out: &mut SuperBlock, count: usize, index: impl Fn(usize) -> u16) {
    out.indices[..count].iter_mut().enumerate().for_each(|(at, out)| *out = index(at));
}

/// Reads the words that the XXS types have for each 32 weights, `stride` bytes apart: seven signs
/// for each run, and then the multiplier.
#[inline(always)]
fn signs_and_multipliers(words: &[u8], stride: usize, out: &mut SuperBlock) {
    for (span, signs) in out.signs.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let word = u32::from_le_bytes(from_fn(|at| words[span * stride + at]));
        *signs = from_fn(|run| (word >> (7 * run)) as u8 & 0x7f);
        out.scale_multipliers[span] = (word >> 28) as i8;
    }
}

pub(super) fn iq2_xxs(block: &[u8; 66], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    set_indices(out, 32, |run| block[2 + run / 4 * 8 + run % 4].into());
    signs_and_multipliers(&block[6..], 8, out);
}

pub(super) fn iq2_xs(block: &[u8; 74], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    set_indices(out, 32, |run| field(&block[2..], 16, run) & 0x1ff);
    out.signs = from_fn(|run| block[3 + 2 * run] >> 1);
    out.scale_multipliers = from_fn(|span| field(&block[66..], 4, span) as i8);
}

pub(super) fn iq2_s(block: &[u8; 82], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    set_indices(out, 32, |run| u16::from(block[2 + run]) | field(&block[66..], 2, run) << 8);
    out.signs.copy_from_slice(&block[34..66]);
    out.scale_multipliers = from_fn(|span| field(&block[74..], 4, span) as i8);
}

pub(super) fn iq3_xxs(block: &[u8; 98], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    set_indices(out, 64, |at| block[2 + at].into());
    signs_and_multipliers(&block[66..], 4, out);
}

pub(super) fn iq3_s(block: &[u8; 110], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    set_indices(out, 64, |at| u16::from(block[2 + at]) | field(&block[66..], 1, at) << 8);
    out.signs.copy_from_slice(&block[74..106]);
    out.scale_multipliers = from_fn(|span| field(&block[106..], 4, span % 8) as i8);
}

pub(super) fn iq1_s(block: &[u8; 50], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    let word = |span: usize| field(&block[34..], 16, span % 8);
    set_indices(out, 32, |run| {
        u16::from(block[2 + run]) | (word(run / 4) >> (run % 4 * 3) & 7) << 8
    });
    out.signs = from_fn(|run| (word(run / 4) >> 15) as u8);
    out.scale_multipliers = from_fn(|span| (word(span) >> 12 & 7) as i8);
}

/// The factor has no place of its own. It is the top nibbles of the four words of multipliers.
pub(super) fn iq1_m(block: &[u8; 56], out: &mut SuperBlock) {
    let word = |at: usize| field(&block[48..], 16, at);
    out.scale = f16::from_bits((0..4).map(|at| word(at) >> 12 << (4 * at)).sum());
    set_indices(out, 32, |run| u16::from(block[run]) | (field(&block[32..], 4, run) & 7) << 8);
    out.signs = from_fn(|run| (field(&block[32..], 4, run) >> 3) as u8);
    out.scale_multipliers = from_fn(|span| (word(span / 4) >> (span % 4 * 3) & 7) as i8);
}

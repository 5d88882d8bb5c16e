//! Dequantizes the IQ1, IQ2 and IQ3 types, whose codes index a grid of four or eight weights each.
//!
//! `tests/fixtures/make_ggml_types.py` takes the grids from llama.cpp's `gguf` package. An entry is
//! 16 bits, which give the rank of each of its weights among the grid's levels.

use std::array::from_fn;

use half::f16;

use super::blocks::f16_at;

const ENTRIES: &[[u8; 2]] = include_bytes!("grids.bin").as_chunks().0;

/// The weights of a block, as eight spans of four runs of eight.
type Weights = [[[f32; 8]; 4]; 8];

struct Grid {
    /// The place of its first entry in [`ENTRIES`].
    first: usize,
    levels: &'static [i8],
}

const IQ2_XXS: Grid = Grid { first: 0, levels: &[8, 25, 43] };
const IQ2_XS: Grid = Grid { first: IQ2_XXS.first + 256, ..IQ2_XXS };
const IQ2_S: Grid = Grid { first: IQ2_XS.first + 512, ..IQ2_XXS };
const IQ3_XXS: Grid = Grid { first: IQ2_S.first + 1024, levels: &[4, 12, 20, 28, 36, 44, 52, 62] };
const IQ3_S: Grid = Grid { first: IQ3_XXS.first + 256, levels: &[1, 3, 5, 7, 9, 11, 13, 15] };
const IQ1: Grid = Grid { first: IQ3_S.first + 512, levels: &[-1, 0, 1] };

impl Grid {
    fn entry<const N: usize>(&self, index: usize) -> [f32; N] {
        let (ranks, bits) = (usize::from(u16::from_le_bytes(ENTRIES[self.first + index])), 16 / N);
        from_fn(|at| self.levels[ranks >> (at * bits) & ((1 << bits) - 1)].into())
    }

    fn two_entries(&self, indices: [usize; 2]) -> [f32; 8] {
        bytemuck::cast(indices.map(|index| self.entry::<4>(index)))
    }
}

/// Returns field `index` of `bytes`, whose fields have `bits` bits and start at the lowest bit.
fn field(bytes: &[u8], bits: usize, index: usize) -> usize {
    let (first, last) = (index * bits / 8, (index * bits + bits - 1) / 8);
    let both = usize::from(bytes[first]) | usize::from(bytes[last]) << 8;
    both >> (index * bits % 8) & ((1 << bits) - 1)
}

/// Scales eight magnitudes, and negates those whose bit of `signs` is set.
fn signed(magnitudes: [f32; 8], signs: usize, scale: f32) -> [f32; 8] {
    from_fn(|at| scale * magnitudes[at] * if signs >> at & 1 == 0 { 1.0 } else { -1.0 })
}

/// Adds to seven signs the eighth, which makes the number of negative weights even.
fn with_parity(signs: usize) -> usize {
    signs | (signs.count_ones() as usize % 2) << 7
}

/// Returns the factor that starts a block, times the odd number `2 × multiplier + 1`.
fn odd_scale(block: &[u8], multiplier: usize) -> f32 {
    f16_at(block, 0).to_f32() * (2 * multiplier + 1) as f32
}

/// Moves a run of IQ1 by an eighth, up or down, and scales it.
fn shifted(levels: [f32; 8], is_down: bool, scale: f32) -> [f32; 8] {
    levels.map(|level| scale * (level + if is_down { -0.125 } else { 0.125 }))
}

fn iq2_xxs(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let (indices, rest) = block[2 + 8 * span..].split_at(4);
    let scale = odd_scale(block, field(rest, 4, 7)) / 8.0;
    signed(IQ2_XXS.entry(indices[run].into()), with_parity(field(rest, 7, run)), scale)
}

fn iq2_xs(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let code = field(&block[2..], 16, 4 * span + run);
    let scale = odd_scale(block, field(&block[66..], 4, 2 * span + run / 2)) / 8.0;
    signed(IQ2_XS.entry(code & 0x1ff), with_parity(code >> 9), scale)
}

fn iq2_s(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let at = 4 * span + run;
    let index = usize::from(block[2 + at]) | field(&block[66..], 2, at) << 8;
    let scale = odd_scale(block, field(&block[74..], 4, at / 2)) / 8.0;
    signed(IQ2_S.entry(index), block[34 + at].into(), scale)
}

fn iq3_xxs(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let indices = from_fn(|half| block[2 + 8 * span + 2 * run + half].into());
    let rest = &block[66 + 4 * span..];
    let scale = odd_scale(block, field(rest, 4, 7)) / 4.0;
    signed(IQ3_XXS.two_entries(indices), with_parity(field(rest, 7, run)), scale)
}

fn iq3_s(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let index = |at: usize| usize::from(block[2 + at]) | field(&block[66..], 1, at) << 8;
    let indices = from_fn(|half| index(8 * span + 2 * run + half));
    let scale = odd_scale(block, field(&block[106..], 4, span));
    signed(IQ3_S.two_entries(indices), block[74 + 4 * span + run].into(), scale)
}

fn iq1_s(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let rest = &block[34 + 2 * span..];
    let index = usize::from(block[2 + 4 * span + run]) | field(rest, 3, run) << 8;
    shifted(IQ1.entry(index), field(rest, 1, 15) == 1, odd_scale(block, field(rest, 3, 4)))
}

/// The factor has no place of its own. It is the top nibbles of the four words of multipliers.
fn iq1_m(block: &[u8], span: usize, run: usize) -> [f32; 8] {
    let (at, words) = (4 * span + run, &block[48..]);
    let factor: usize = (0..4).map(|word| field(words, 4, 4 * word + 3) << (4 * word)).sum();
    let multiplier = field(&words[span / 2 * 2..], 3, at / 2 % 4);
    let scale = f16::from_bits(factor as u16).to_f32() * (2 * multiplier + 1) as f32;
    let nibble = field(&block[32..], 4, at);
    shifted(IQ1.entry(usize::from(block[at]) | (nibble & 7) << 8), nibble >= 8, scale)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum GridType {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

impl GridType {
    /// Returns the weights of blocks of `block_bytes` bytes, as the bytes of f32 values.
    pub fn dequantize(self, blocks: &[u8], block_bytes: usize) -> Vec<u8> {
        let decode_run = match self {
            Self::Iq1S => iq1_s,
            Self::Iq1M => iq1_m,
            Self::Iq2Xxs => iq2_xxs,
            Self::Iq2Xs => iq2_xs,
            Self::Iq2S => iq2_s,
            Self::Iq3Xxs => iq3_xxs,
            Self::Iq3S => iq3_s,
        };
        let mut out = Vec::with_capacity(blocks.len() / block_bytes * size_of::<Weights>());
        for block in blocks.chunks_exact(block_bytes) {
            let weights: Weights = from_fn(|span| from_fn(|run| decode_run(block, span, run)));
            out.extend_from_slice(bytemuck::bytes_of(&weights));
        }
        out
    }
}

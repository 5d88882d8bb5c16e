//! Unpacks one block of an affine panel into the form that all affine formats share.

use bytemuck::cast;

use super::grid;
use crate::Affine;
use crate::affine::{Codes, Layout, Levels, Scales};
use crate::cpu::blocks::Q8Block;
use crate::cpu::multiply::groups;
use crate::cpu::simd::{LANES, Simd, unpack_group};

/// One block of a panel, with a byte for each level and floats for each of its one or two spans.
#[repr(C, align(64))]
pub(super) struct Unpacked {
    pub scales: [[f32; LANES]; 2],
    pub offsets: [[f32; LANES]; 2],
    /// Each level plus the format's [`zero_point`]. Its own scales are unused.
    pub levels: Q8Block,
}

/// Returns whether a format's levels span more than the 127 that every instruction set can take as
/// unsigned bytes. They then stay signed.
#[inline(always)]
pub(super) const fn is_wide(layout: Layout) -> bool {
    layout.level_range()[1] - layout.level_range()[0] > i8::MAX as i32
}

/// Returns what is added to a format's levels to make them unsigned.
#[inline(always)]
pub(super) const fn zero_point(layout: Layout) -> i32 {
    if is_wide(layout) { 0 } else { -layout.level_range()[0] }
}

/// Returns a format's table of levels plus its zero point, once for each quarter of the lanes.
const fn shifted_table(layout: Layout) -> [[i8; 16]; 4] {
    let Levels::Table(&(mut table)) = layout.levels else { return [[0; 16]; 4] };
    let mut code = 0;
    while code < table.len() {
        table[code] += zero_point(layout) as i8;
        code += 1;
    }
    [table; 4]
}

/// One super-block of a panel, with what its blocks share already in registers. `FORMAT` is the
/// format's place in [`Affine::ALL`].
pub(super) struct SuperBlock<'a, S: Simd, const FORMAT: usize> {
    /// The factors of the scales and of the offsets.
    factors: [S::F32; 2],
    bytes: &'a [[u8; LANES]],
    words: &'a [[u8; 4 * LANES]],
}

impl<'a, S: Simd, const FORMAT: usize> SuperBlock<'a, S, FORMAT> {
    const LAYOUT: Layout = Affine::ALL[FORMAT].layout();

    #[inline(always)]
    pub fn new(simd: S, panel: &'a [u8], index: usize) -> Self {
        let (layout, all) = (Self::LAYOUT, LANES * Self::LAYOUT.bytes());
        let (factors, rest) = panel[index * all..][..all].split_at(LANES * layout.parts()[0]);
        let (bytes, words) = rest.split_at(LANES * layout.parts()[1]);
        let factors: &[[u8; 2 * LANES]] = factors.as_chunks().0;
        let (bytes, words): (&[[u8; LANES]], _) = (bytes.as_chunks().0, words.as_chunks().0);
        let factors = match (layout.scales, layout.codes) {
            (Scales::Bf16, _) => {
                [simd.bits_as_floats(simd.shift_left(simd.widen(&cast(factors[0])), 16)); 2]
            }
            (Scales::Wide, _) => {
                let byte = simd.widen_bytes(&bytes[0]);
                let low = simd.shift_left(simd.and(byte, simd.words(Scales::WIDE_MASK)), 8);
                let high = simd.shift_left(simd.widen(&cast(factors[0])), 16);
                let scales = simd.bits_as_floats(simd.xor(high, low));
                let zero_points = simd.to_floats(simd.and(byte, simd.words(0xf)));
                [scales, simd.mul(scales, simd.mul(zero_points, simd.splat(-1.0)))]
            }
            (Scales::Fp8, _) => {
                let own: [u8; 4 * LANES] = panel.last_chunk().copied().unwrap_or([0; 4 * LANES]);
                [simd.mul(simd.load(&cast(own)), simd.splat(Scales::FP8_UNIT)); 2]
            }
            (_, Codes::Indices(grid)) => {
                [simd.mul(simd.load_f16(&cast(factors[0])), simd.splat(grid.unit)); 2]
            }
            _ => {
                [simd.load_f16(&cast(factors[0])), simd.load_f16(&cast(factors[factors.len() - 1]))]
            }
        };
        Self { factors, bytes, words }
    }

    /// Unpacks the super-block's block number `block`.
    #[inline(always)]
    pub fn unpack(&self, simd: S, block: usize, out: &mut Unpacked) {
        let layout = Self::LAYOUT;
        let bytes = &self.bytes[block * layout.block_bytes()..][..layout.block_bytes()];
        let words = &self.words[block * layout.block_words()..][..layout.block_words()];
        let (codes, multipliers) = match layout.codes {
            Codes::Planes(_) => (groups!(|group| unpack_group(simd, words, group)), simd.words(0)),
            Codes::Indices(grid) => grid::unpack(simd, grid, words, bytes),
        };
        let table = cast(const { shifted_table(Self::LAYOUT) });
        out.levels.groups = groups!(|group| cast(match layout.levels {
            Levels::Table(_) => simd.look_up(table, codes[group]),
            Levels::Unsigned | Levels::Centered | Levels::Signed => codes[group],
        }));
        self.unpack_span(simd, 0, bytes, multipliers, out);
        if layout.spans() == 2 {
            self.unpack_span(simd, 1, bytes, multipliers, out);
        }
    }

    #[inline(always)]
    fn unpack_span(
        &self,
        simd: S,
        span: usize,
        bytes: &[[u8; LANES]],
        multipliers: S::Words,
        out: &mut Unpacked,
    ) {
        out.scales[span] = simd.store(self.multiplied(simd, span, 0, bytes, multipliers));
        if Self::LAYOUT.has_offsets() {
            out.offsets[span] = simd.store(self.multiplied(simd, span, 1, bytes, multipliers));
        }
    }

    /// Returns a span's scales (`part` 0) or its offsets (`part` 1).
    #[inline(always)]
    fn multiplied(
        &self,
        simd: S,
        span: usize,
        part: usize,
        bytes: &[[u8; LANES]],
        odd_multipliers: S::Words,
    ) -> S::F32 {
        let nibble = simd.words(0xf);
        let multipliers = match Self::LAYOUT.scales {
            Scales::F16 | Scales::Bf16 | Scales::Wide => return self.factors[part],
            Scales::Fp8 => {
                let mut halves = [0; LANES];
                for (half, &byte) in halves.iter_mut().zip(&bytes[span]) {
                    *half = Scales::fp8_as_f16(byte);
                }
                return simd.mul(simd.load_f16(&halves), self.factors[part]);
            }
            Scales::Bytes => {
                simd.widen_signed(&cast(bytes[Self::LAYOUT.multiplier_at(span, part)]))
            }
            Scales::Nibbles => {
                simd.and(simd.shift_right(simd.widen_bytes(&bytes[span]), 4 * part as u32), nibble)
            }
            Scales::Odd => {
                let own = simd.and(simd.shift_right(odd_multipliers, 4 * span as u32), nibble);
                simd.xor(simd.shift_left(own, 1), simd.words(1))
            }
        };
        simd.mul(self.factors[part], simd.to_floats(multipliers))
    }
}

impl Unpacked {
    pub const ZERO: Self = Self {
        scales: [[0.0; LANES]; 2],
        offsets: [[0.0; LANES]; 2],
        levels: Q8Block { groups: [[[0; 4]; LANES]; 8], scales: [0; LANES] },
    };
}

//! A row of an affine format as a tensor holds it: its super-blocks, and then its factor if it has
//! one.

use std::array::from_fn;

use half::{bf16, f16};

use super::layout::{Codes, Layout, Levels, Scales};
use super::{Affine, for_affine};
use crate::block::BLOCK;
use crate::planes;

/// The most columns in a super-block.
const MAX_COLUMNS: usize = 256;
/// The most spans in a super-block.
const MAX_SPANS: usize = 16;
/// The most bits in a code.
const MAX_BITS: usize = 8;

/// The parts of a super-block, unpacked. A format ignores those that it does not have, and the bits
/// that it has no room for.
#[derive(Clone)]
pub struct SuperBlock {
    pub scale: f16,
    pub offset: f16,
    /// The scale of a format for INT4 or INT8. It must be an f16 or a bf16 value.
    pub group_scale: f32,
    /// The code that stands for zero, in a format for INT4 that has no fixed one.
    pub zero_point: u8,
    /// The multiplier of the scale in each span. For NVFP4 it is the bits of an E4M3 value, and for
    /// a grid it is the `m` of `2m + 1`.
    pub scale_multipliers: [i8; MAX_SPANS],
    /// The multiplier of the offset in each span.
    pub offset_multipliers: [i8; MAX_SPANS],
    pub codes: [u8; MAX_COLUMNS],
    /// The indices that a format with a grid has in place of codes.
    pub indices: [u16; MAX_COLUMNS / 4],
    /// The signs of each eight weights of a grid, with the first in the lowest bit. A sign that
    /// several weights share is that of the first.
    pub signs: [u8; MAX_COLUMNS / 8],
}

impl Default for SuperBlock {
    fn default() -> Self {
        Self {
            scale: f16::ZERO,
            offset: f16::ZERO,
            group_scale: 0.0,
            zero_point: 0,
            scale_multipliers: [1; MAX_SPANS],
            offset_multipliers: [1; MAX_SPANS],
            codes: [0; MAX_COLUMNS],
            indices: [0; MAX_COLUMNS / 4],
            signs: [0; MAX_COLUMNS / 8],
        }
    }
}

impl SuperBlock {
    /// Returns a super-block of noise, for checks of the kernels. Any format can store it, and its
    /// weights are finite and about one in size or less.
    pub fn from_noise(mut byte: impl FnMut() -> u8) -> Self {
        let mut factor = |divisor: f32| f16::from_f32(f32::from(byte().cast_signed()) / divisor);
        let (scale, offset, group_scale) = (factor(2e6), factor(2e5), factor(2e4).to_f32());
        // This leaves out the two bytes that are not a number in E4M3.
        let mut multiplier =
            || Some(byte()).filter(|it| it & 0x7f != 0x7f).unwrap_or(0).cast_signed();
        let (scale_multipliers, offset_multipliers) =
            (from_fn(|_| multiplier()), from_fn(|_| multiplier()));
        Self {
            scale,
            offset,
            group_scale,
            zero_point: byte(),
            scale_multipliers,
            offset_multipliers,
            codes: from_fn(|_| byte()),
            indices: from_fn(|_| u16::from_le_bytes([byte(), byte()])),
            signs: from_fn(|_| byte()),
        }
    }
}

/// The three parts of a stored super-block.
struct Parts<'a> {
    factors: &'a [[u8; 2]],
    bytes: &'a [u8],
    words: &'a [[u8; 4]],
}

impl<'a> Parts<'a> {
    #[inline(always)]
    fn of(layout: Layout, stored: &'a [u8]) -> Self {
        let (factors, rest) = stored.split_at(layout.parts()[0]);
        let (bytes, words) = rest.split_at(layout.parts()[1]);
        Self { factors: factors.as_chunks().0, bytes, words: words.as_chunks().0 }
    }

    #[inline(always)]
    fn dequantize(&self, layout: Layout, block: usize, row_factor: f32, out: &mut [f32; BLOCK]) {
        let bytes = &self.bytes[block * layout.block_bytes()..][..layout.block_bytes()];
        let words = &self.words[block * layout.block_words()..][..layout.block_words()];
        let (codes, multipliers, unit) = match layout.codes {
            Codes::Planes(bits) => {
                let mut planes = [0; MAX_BITS];
                planes.iter_mut().zip(words).for_each(|(out, raw)| *out = u32::from_le_bytes(*raw));
                (planes::unpack(&planes[..bits]), 0, 1.0)
            }
            Codes::Indices(grid) => {
                let (codes, multipliers) = grid.unpack(words, bytes);
                (codes, multipliers, grid.unit)
            }
        };
        let factor = |part: usize| f16::from_le_bytes(self.factors[part]).to_f32();
        let upper_half = || u32::from(u16::from_le_bytes(self.factors[0])) << 16;
        for (span, out) in out.chunks_exact_mut(layout.span).enumerate() {
            // Part 0 is the scale, and part 1 the offset.
            let value = |part: usize| match layout.scales {
                Scales::F16 => factor(part),
                Scales::Bf16 => f32::from_bits(upper_half()),
                Scales::Bytes => {
                    factor(part) * f32::from(bytes[layout.multiplier_at(span, part)].cast_signed())
                }
                Scales::Nibbles => factor(part) * f32::from(bytes[span] >> (4 * part) & 0xf),
                Scales::Wide => {
                    let byte = u32::from(self.bytes[0]);
                    let scale = f32::from_bits(upper_half() | (byte & Scales::WIDE_MASK) << 8);
                    scale * [1.0, -((byte & 0xf) as f32)][part]
                }
                Scales::Fp8 => {
                    let own = f16::from_bits(Scales::fp8_as_f16(bytes[span])).to_f32();
                    own * (row_factor * Scales::FP8_UNIT)
                }
                Scales::Odd => {
                    factor(0) * unit * (2 * (multipliers >> (4 * span) & 0xf) + 1) as f32
                }
            };
            let (scale, offset) = (value(0), if layout.has_offsets() { value(1) } else { 0.0 });
            for (out, &code) in out.iter_mut().zip(&codes[span * layout.span..]) {
                *out = match layout.levels {
                    Levels::Unsigned => scale * f32::from(code) + offset,
                    Levels::Centered => scale * (i32::from(code) + layout.level_range()[0]) as f32,
                    Levels::Signed => scale * f32::from(code.cast_signed()),
                    Levels::Table(table) => scale * f32::from(table[usize::from(code & 0xf)]),
                };
            }
        }
    }
}

impl Affine {
    /// Stores a super-block in `out`, which must be [`Affine::super_block_bytes`] long.
    #[inline(always)]
    pub fn write(self, parts: &SuperBlock, out: &mut [u8]) {
        let layout = self.layout();
        let (factors, rest) = out.split_at_mut(layout.parts()[0]);
        let (bytes, words) = rest.split_at_mut(layout.parts()[1]);
        let wide = parts.group_scale.to_bits();
        let first = match layout.scales {
            Scales::Bf16 | Scales::Wide => (wide >> 16) as u16,
            _ => parts.scale.to_bits(),
        };
        for (out, factor) in
            factors.as_chunks_mut().0.iter_mut().zip([first, parts.offset.to_bits()])
        {
            *out = factor.to_le_bytes();
        }
        for span in 0..layout.columns / layout.span {
            let scale = parts.scale_multipliers[span].cast_unsigned();
            let offset = parts.offset_multipliers[span].cast_unsigned();
            match layout.scales {
                Scales::F16 | Scales::Bf16 | Scales::Odd => {}
                Scales::Bytes if layout.has_offsets() => {
                    bytes.as_chunks_mut().0[span] = [scale, offset];
                }
                Scales::Bytes | Scales::Fp8 => bytes[span] = scale,
                Scales::Nibbles => bytes[span] = scale & 0xf | offset << 4,
                Scales::Wide => {
                    bytes[0] = (wide >> 8 & Scales::WIDE_MASK) as u8 | parts.zero_point & 0xf
                }
            }
        }
        let blocks = words.as_chunks_mut().0.chunks_exact_mut(layout.block_words());
        for (block, out) in blocks.enumerate() {
            match layout.codes {
                Codes::Planes(bits) => {
                    let mut words = [0; MAX_BITS];
                    planes::pack(&parts.codes.as_chunks().0[block], &mut words[..bits]);
                    out.iter_mut().zip(words).for_each(|(out, word)| *out = word.to_le_bytes());
                }
                Codes::Indices(grid) => grid.pack(
                    &parts.indices[block * grid.indices..][..grid.indices],
                    &parts.signs.as_chunks().0[block],
                    &parts.scale_multipliers[block * layout.spans()..][..layout.spans()],
                    out,
                    &mut bytes[block * grid.extra_bytes..][..grid.extra_bytes],
                ),
            }
        }
    }

    /// Appends a row to `out`. `fill` sets each super-block's parts, given its index. Only NVFP4 has
    /// a `row_factor`, which multiplies all of the row's scales.
    pub fn write_row(
        self,
        columns: usize,
        row_factor: f32,
        out: &mut Vec<u8>,
        fill: &mut dyn FnMut(usize, &mut SuperBlock),
    ) {
        let ([bytes, factor_bytes], start) = (self.row_parts(columns), out.len());
        out.resize(start + bytes, 0);
        let mut parts = SuperBlock::default();
        for_affine!(self, FORMAT => {
            let outs = out[start..].chunks_exact_mut(FORMAT.super_block_bytes());
            for (index, out) in outs.enumerate() {
                fill(index, &mut parts);
                FORMAT.write(&parts, out);
            }
        });
        out.extend(&row_factor.to_le_bytes()[..factor_bytes]);
    }

    /// Splits a stored row into its super-blocks and its factor, which is one if it has none.
    #[inline(always)]
    fn split_row(self, row: &[u8]) -> (&[u8], f32) {
        let (super_blocks, factor) = row.split_at(row.len() - self.layout().row_factor_bytes());
        (super_blocks, factor.try_into().map_or(1.0, f32::from_le_bytes))
    }

    /// Dequantizes a stored row.
    pub(crate) fn dequantize(self, row: &[u8], out: &mut [f32]) {
        for_affine!(self, FORMAT => {
            let (layout, (stored, row_factor)) = (const { FORMAT.layout() }, FORMAT.split_row(row));
            let outs = out.chunks_exact_mut(layout.columns);
            for (stored, out) in stored.chunks_exact(layout.bytes()).zip(outs) {
                for (block, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                    Parts::of(layout, stored).dequantize(layout, block, row_factor, out);
                }
            }
        });
    }

    /// Returns whether every weight of a stored row is finite.
    #[inline(always)]
    pub(crate) fn is_finite(self, row: &[u8]) -> bool {
        /// No level times its multiplier is larger than this.
        const HEADROOM: f32 = 8192.0;
        let (layout, (stored, row_factor)) = (self.layout(), self.split_row(row));
        let is_finite = |stored| {
            let Parts { factors, bytes, .. } = Parts::of(layout, stored);
            match layout.scales {
                Scales::Bf16 | Scales::Wide => {
                    (bf16::from_le_bytes(factors[0]).to_f32() * HEADROOM).is_finite()
                }
                Scales::Fp8 => bytes.iter().all(|byte| byte & 0x7f != 0x7f),
                _ => factors.iter().all(|factor| f16::from_le_bytes(*factor).is_finite()),
            }
        };
        (row_factor * HEADROOM).is_finite() && stored.chunks_exact(layout.bytes()).all(is_finite)
    }
}

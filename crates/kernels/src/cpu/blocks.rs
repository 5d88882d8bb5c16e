//! Each weight format's form of 32 columns of 16 rows, and how values are rounded to it.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::simd::LANES;
use crate::format::{BLOCK, MXFP4_LEVELS};
use crate::operand::{Int8Block, largest_magnitude, round_small};

/// 32 columns of a panel.
pub(super) trait Block: Pod {
    /// Stores one row's values. False if they do not fit the format.
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool;
    fn weight(&self, lane: usize, column: usize) -> f32;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bf16Block {
    /// Two columns per lane, the first in the low half.
    pub pairs: [[u32; LANES]; BLOCK / 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Q8Block {
    /// Four columns per lane, each in -127..=127.
    pub groups: [[[i8; 4]; LANES]; 8],
    pub scales: [u16; LANES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Q4Block {
    /// Four columns per lane in the low nibbles and the next four in the high ones, each plus 8.
    pub groups: [[[u8; 4]; LANES]; 4],
    pub scales: [u16; LANES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Mxfp4Block {
    /// Codes, laid out as in [`Q4Block`].
    pub groups: [[[u8; 4]; LANES]; 4],
    /// The bits of an f32's exponent, for half the format's scale, since levels count halves.
    pub exponents: [u8; LANES],
}

// SAFETY: all four are arrays of integers without padding.
unsafe impl Zeroable for Bf16Block {}
unsafe impl Pod for Bf16Block {}
unsafe impl Zeroable for Q8Block {}
unsafe impl Pod for Q8Block {}
unsafe impl Zeroable for Q4Block {}
unsafe impl Pod for Q4Block {}
unsafe impl Zeroable for Mxfp4Block {}
unsafe impl Pod for Mxfp4Block {}

impl Block for Bf16Block {
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        for (pair, &[first, second]) in self.pairs.iter_mut().zip(values.as_chunks().0) {
            let [first, second] = [first, second].map(|v| u32::from(bf16::from_f32(v).to_bits()));
            pair[lane] = first | second << 16;
        }
        bf16::from_f32(largest_magnitude(values)).is_finite()
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        bf16::from_bits((self.pairs[column / 2][lane] >> (16 * (column % 2))) as u16).to_f32()
    }
}

impl Q8Block {
    #[inline(always)]
    pub fn level(&self, lane: usize, column: usize) -> i32 {
        self.groups[column / 4][lane][column % 4].into()
    }
}

impl Block for Q8Block {
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        let quantized = Int8Block::quantize(values);
        for (group, levels) in self.groups.iter_mut().zip(quantized.values.as_chunks().0) {
            group[lane] = *levels;
        }
        set_scale(&mut self.scales[lane], quantized.scale)
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        self.level(lane, column) as f32 * f16::from_bits(self.scales[lane]).to_f32()
    }
}

impl Q4Block {
    #[inline(always)]
    pub fn level(&self, lane: usize, column: usize) -> i32 {
        i32::from(nibble(&self.groups, lane, column)) - 8
    }
}

impl Block for Q4Block {
    /// The value of largest magnitude gets level -8, the end that has no mirror image. The scale
    /// is then fitted to the levels by least squares.
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        let largest = largest_magnitude(values);
        let positive = values.iter().fold(false, |found, &value| found | (value == largest));
        let mut scale = largest / if positive { -8.0 } else { 8.0 };
        let mut nibbles = [8_u8; BLOCK];
        if scale.is_normal() {
            let inverse = 1.0 / scale;
            let (mut along, mut norm) = ([0.0_f32; 8], 0);
            for (nibbles, values) in
                nibbles.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0)
            {
                for index in 0..8 {
                    let level = round_small(values[index] * inverse).min(7);
                    nibbles[index] = (level + 8) as u8;
                    along[index] += values[index] * level as f32;
                    norm += level * level;
                }
            }
            scale = along.iter().sum::<f32>() / norm as f32;
        }
        set_nibbles(&mut self.groups, lane, &nibbles);
        set_scale(&mut self.scales[lane], scale)
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        self.level(lane, column) as f32 * f16::from_bits(self.scales[lane]).to_f32()
    }
}

impl Mxfp4Block {
    /// Each code's level plus 12, for instructions that take unsigned bytes.
    #[cfg(target_arch = "x86_64")]
    pub const UNSIGNED_LEVELS: [u8; 16] =
        [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

    #[inline(always)]
    pub fn level(&self, lane: usize, column: usize) -> i32 {
        MXFP4_LEVELS[usize::from(nibble(&self.groups, lane, column))].into()
    }

    #[inline(always)]
    pub fn scales(&self) -> [f32; LANES] {
        let mut scales = [0.0; LANES];
        for (scale, &exponent) in scales.iter_mut().zip(&self.exponents) {
            *scale = f32::from_bits(u32::from(exponent) << 23);
        }
        scales
    }
}

impl Block for Mxfp4Block {
    /// The value of largest magnitude gets level 8 or 12, which loses nothing of a block that was
    /// MXFP4 before.
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        let largest = largest_magnitude(values);
        let exponent = (largest.to_bits() >> 23).max(4) - 3;
        let (inverse, mut codes) = (f32::from_bits((254 - exponent) << 23), [0; BLOCK]);
        for (code, value) in codes.iter_mut().zip(values) {
            for halfway in [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0] {
                *code += u8::from(value.abs() * inverse > halfway);
            }
            *code |= u8::from(*value < 0.0) << 3;
        }
        set_nibbles(&mut self.groups, lane, &codes);
        self.exponents[lane] = exponent as u8;
        (largest * 2.0).is_finite()
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        self.level(lane, column) as f32 * self.scales()[lane]
    }
}

type Nibbles = [[[u8; 4]; LANES]; 4];

#[inline(always)]
fn nibble(groups: &Nibbles, lane: usize, column: usize) -> u8 {
    (groups[column / 8][lane][column % 4] >> (column & 4)) & 0xf
}

#[inline(always)]
fn set_nibbles(groups: &mut Nibbles, lane: usize, nibbles: &[u8; BLOCK]) {
    for (group, eight) in groups.iter_mut().zip(nibbles.as_chunks::<8>().0) {
        group[lane] = std::array::from_fn(|index| eight[index] | eight[index + 4] << 4);
    }
}

#[inline(always)]
fn set_scale(slot: &mut u16, scale: f32) -> bool {
    let scale = f16::from_f32(scale);
    *slot = scale.to_bits();
    scale.is_finite()
}

//! How each weight format lays out one block: 32 columns of a panel's 16 rows.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::isa::LANES;
use crate::format::BLOCK;
use crate::operand::largest_magnitude;
use crate::{Palette, planes};

/// One block of a quantized panel. It stores what [`crate::CodedRow::block`] gives for each row.
pub(super) trait Block: Pod {
    fn set(&mut self, lane: usize, codes: &[u8; BLOCK], span: u16);
    fn get(&self, lane: usize) -> ([u8; BLOCK], u16);
}

/// The header that precedes a panel's blocks, in a format with row scales.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Each row's scale, as bf16.
    pub scales: [u16; LANES],
    pub palette: Palette,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Bf16Block {
    /// Each lane holds two columns, with the first in the low half.
    pub pairs: [[u32; LANES]; BLOCK / 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q8Block {
    /// Each lane holds a group of four columns.
    pub groups: [[[i8; 4]; LANES]; 8],
    pub scales: [u16; LANES],
}

/// Codes of `BITS` bits, with each lane packed as [`planes`] has it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Planes<const BITS: usize>(pub [[u32; LANES]; BITS]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q4Block {
    pub codes: Planes<4>,
    pub scales: [u16; LANES],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Mxfp4Block {
    pub codes: Planes<4>,
    pub exponents: [u8; LANES],
}

/// The mode of a stored ASTC block is always the same, which leaves room to give each texel three
/// bits of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AstcBlock {
    pub codes: Planes<3>,
    pub endpoints: [u16; LANES],
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct PaletteBlock<const BITS: usize> {
    pub codes: Planes<BITS>,
    /// Each lane's 4-bit multiplier index. The first eight lanes use the low nibbles.
    pub multipliers: [u8; LANES / 2],
}

// SAFETY: it is two arrays of integers, without padding.
unsafe impl<const BITS: usize> Pod for PaletteBlock<BITS> {}

impl Bf16Block {
    /// Stores one row's values, and returns false if they do not fit bf16.
    #[inline(always)]
    pub fn set(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        for (pair, &[first, second]) in self.pairs.iter_mut().zip(values.as_chunks().0) {
            let [first, second] = [first, second].map(|v| u32::from(bf16::from_f32(v).to_bits()));
            pair[lane] = first | second << 16;
        }
        bf16::from_f32(largest_magnitude(values)).is_finite()
    }

    pub fn weight(&self, lane: usize, column: usize) -> f32 {
        bf16::from_bits((self.pairs[column / 2][lane] >> (16 * (column % 2))) as u16).to_f32()
    }
}

impl<const BITS: usize> Planes<BITS> {
    #[inline(always)]
    fn set(&mut self, lane: usize, codes: &[u8; BLOCK]) {
        let mut words = [0; BITS];
        planes::pack(codes, &mut words);
        for (plane, word) in self.0.iter_mut().zip(words) {
            plane[lane] = word;
        }
    }

    #[inline(always)]
    fn get(&self, lane: usize) -> [u8; BLOCK] {
        planes::unpack(&self.0.each_ref().map(|plane| plane[lane]))
    }
}

impl Block for Q8Block {
    #[inline(always)]
    fn set(&mut self, lane: usize, codes: &[u8; BLOCK], span: u16) {
        for (group, four) in self.groups.iter_mut().zip(codes.as_chunks::<4>().0) {
            group[lane] = bytemuck::cast(*four);
        }
        self.scales[lane] = span;
    }

    #[inline(always)]
    fn get(&self, lane: usize) -> ([u8; BLOCK], u16) {
        (bytemuck::cast(self.groups.each_ref().map(|group| group[lane])), self.scales[lane])
    }
}

macro_rules! planes_and_spans {
    ($($block:ty: $spans:ident;)+) => {$(
        impl Block for $block {
            #[inline(always)]
            fn set(&mut self, lane: usize, codes: &[u8; BLOCK], span: u16) {
                self.codes.set(lane, codes);
                self.$spans[lane] = span as _;
            }

            #[inline(always)]
            fn get(&self, lane: usize) -> ([u8; BLOCK], u16) {
                (self.codes.get(lane), self.$spans[lane].into())
            }
        }
    )+};
}
planes_and_spans! {
    Q4Block: scales;
    Mxfp4Block: exponents;
    AstcBlock: endpoints;
}

impl<const BITS: usize> Block for PaletteBlock<BITS> {
    #[inline(always)]
    fn set(&mut self, lane: usize, codes: &[u8; BLOCK], span: u16) {
        self.codes.set(lane, codes);
        let (both, shift) = (&mut self.multipliers[lane % 8], lane / 8 * 4);
        *both = *both & !(0xf << shift) | (span as u8) << shift;
    }

    fn get(&self, lane: usize) -> ([u8; BLOCK], u16) {
        (self.codes.get(lane), u16::from(self.multipliers[lane % 8] >> (lane / 8 * 4) & 0xf))
    }
}

/// Evaluates the first expression for bf16, the second for an affine format, or the third with `B`
/// as the format's block.
macro_rules! for_format {
    ($format:expr, $bf16:expr, $name:pat => $affine:expr, $coded:expr) => {{
        use $crate::{WeightFormat as F, cpu::blocks as b};
        match $format {
            F::Bf16 => $bf16,
            F::Affine($name) => $affine,
            F::Q8 => for_format!(@ b::Q8Block, $coded),
            F::Q4 => for_format!(@ b::Q4Block, $coded),
            F::Mxfp4 => for_format!(@ b::Mxfp4Block, $coded),
            F::Astc => for_format!(@ b::AstcBlock, $coded),
            F::Palette2 => for_format!(@ b::PaletteBlock<2>, $coded),
            F::Palette3 => for_format!(@ b::PaletteBlock<3>, $coded),
            F::Palette4 => for_format!(@ b::PaletteBlock<4>, $coded),
        }
    }};
    (@ $block:ty, $coded:expr) => {{
        type B = $block;
        $coded
    }};
}
pub(super) use for_format;

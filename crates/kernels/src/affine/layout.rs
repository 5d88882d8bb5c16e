//! The parameters that tell affine formats apart.
//!
//! A row is a run of super-blocks. Each has three parts: its factors of 16 bits, then single bytes,
//! and then the words of its codes. The last two go block by block.

use super::grid::Grid;
use crate::block::BLOCK;

/// How the 32 codes of a block are stored.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// Each code has this many bits, packed as `planes.rs` says.
    Planes(usize),
    /// Indices into a grid give several codes of four bits each.
    Indices(Grid),
}

/// What a code stands for.
#[derive(Clone, Copy)]
pub(crate) enum Levels {
    /// The level is the code, and spans have offsets.
    Unsigned,
    /// The level is the code less half of its range.
    Centered,
    /// The level is the code, as a byte in two's complement.
    Signed,
    /// The code is an index of four bits.
    Table(&'static [i8; 16]),
}

/// How a span's scale is stored. Its offset is stored alike, right after it, unless stated.
#[derive(Clone, Copy)]
pub(crate) enum Scales {
    /// The scale is the super-block's f16 factor.
    F16,
    /// The scale is the super-block's bf16 factor.
    Bf16,
    /// The scale is an f16 factor times the span's signed byte.
    Bytes,
    /// The scale is an f16 factor times the low half of the span's byte. The high half is for the
    /// offset.
    Nibbles,
    /// The scale is the first 19 bits of an f32, which hold any f16 or bf16: the super-block's
    /// factor, and the top of its one byte. The rest of that byte is the code that stands for zero.
    Wide,
    /// The scale is the span's E4M3 byte, times an f32 factor that ends the row. It is halved,
    /// since the levels of FP4 count halves.
    Fp8,
    /// The scale is an f16 factor, times the grid's unit, times `2m + 1`. The span's `m` is among
    /// the block's extra bits, which [`Grid`] describes.
    Odd,
}

impl Scales {
    /// The bits of a [`Scales::Wide`] byte that continue the factor.
    pub const WIDE_MASK: u32 = 0xe0;
    /// An E4M3 byte that is moved into an f16 is 256 times too small, and FP4's levels are twice
    /// too large.
    pub const FP8_UNIT: f32 = 128.0;

    /// Moves an E4M3 byte into the bits of an f16, where its subnormal values need no special case.
    #[inline(always)]
    pub fn fp8_as_f16(byte: u8) -> u16 {
        (i16::from(byte.cast_signed()) << 7).cast_unsigned() & 0xbfff
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub name: &'static str,
    pub codes: Codes,
    pub levels: Levels,
    pub scales: Scales,
    /// The columns of a span.
    pub span: usize,
    /// The columns of a super-block.
    pub columns: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn has_offsets(self) -> bool {
        matches!(self.levels, Levels::Unsigned)
    }

    /// Returns the blocks of a super-block.
    #[inline(always)]
    pub const fn blocks(self) -> usize {
        self.columns / BLOCK
    }

    /// Returns the spans of a block.
    #[inline(always)]
    pub const fn spans(self) -> usize {
        BLOCK / self.span
    }

    /// Returns the words of one block's codes.
    #[inline(always)]
    pub const fn block_words(self) -> usize {
        match self.codes {
            Codes::Planes(bits) => bits,
            Codes::Indices(grid) => grid.words(),
        }
    }

    /// Returns the single bytes that belong to one block.
    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match (self.scales, self.codes) {
            (_, Codes::Indices(grid)) => grid.extra_bytes,
            (Scales::Bytes, _) => self.spans() * (1 + self.has_offsets() as usize),
            (Scales::Nibbles | Scales::Fp8, _) => self.spans(),
            _ => 0,
        }
    }

    /// Returns which of a block's bytes multiplies a span's scale (`part` 0) or offset (`part` 1).
    #[inline(always)]
    pub const fn multiplier_at(self, span: usize, part: usize) -> usize {
        span * (1 + self.has_offsets() as usize) + part
    }

    /// Returns the bytes of a super-block's three parts.
    #[inline(always)]
    pub const fn parts(self) -> [usize; 3] {
        let (factors, bytes) = match self.scales {
            Scales::Wide => (1, 1),
            Scales::Fp8 => (0, 0),
            _ => (1 + self.has_offsets() as usize, 0),
        };
        let blocks = self.blocks();
        [2 * factors, bytes + blocks * self.block_bytes(), 4 * blocks * self.block_words()]
    }

    /// Returns the bytes of a super-block.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        let [factors, bytes, words] = self.parts();
        factors + bytes + words
    }

    #[inline(always)]
    pub const fn row_factor_bytes(self) -> usize {
        if matches!(self.scales, Scales::Fp8) { size_of::<f32>() } else { 0 }
    }

    /// Returns the lowest level and the highest.
    #[inline(always)]
    pub const fn level_range(self) -> [i32; 2] {
        let codes = 1 << self.block_words();
        match self.levels {
            Levels::Unsigned => [0, codes - 1],
            Levels::Centered | Levels::Signed => [-codes / 2, codes / 2 - 1],
            Levels::Table(table) => {
                let ([mut low, mut high], mut code) = ([0; 2], 0);
                while code < table.len() {
                    let level = table[code] as i32;
                    low = if level < low { level } else { low };
                    high = if level > high { level } else { high };
                    code += 1;
                }
                [low, high]
            }
        }
    }
}

//! The formats that hold the values of other programs' quantized checkpoints exactly.
//!
//! They share one formula: a weight is `scale × level + offset`, where a span of 16 or 32 weights
//! has one scale and one offset. Each of those two is an f16 factor of the span's super-block,
//! times a small integer multiplier of the span's own. A [`Layout`] says which of these parts a
//! format has and how wide they are, and the same kernels read every layout.
//!
//! A stored row is a run of super-blocks. Each has its factors, then its multipliers span by span,
//! and then its codes block by block, as `planes.rs` packs them.

use half::f16;

use crate::format::BLOCK;
use crate::planes;

/// The most columns in a super-block.
const MAX_COLUMNS: usize = 256;
/// The most spans in a super-block.
const MAX_SPANS: usize = 16;
/// The most bits in a code.
const MAX_BITS: usize = 6;

const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// An affine format, named after the type of llama.cpp whose values it holds. Weights are only
/// repacked into these formats, and never rounded to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Affine {
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

/// What a code stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Levels {
    /// The level is the code, and spans have offsets.
    Unsigned,
    /// The level is the code less half of its range.
    Centered,
    /// The code is an index of four bits.
    Table(&'static [i8; 16]),
}

/// How a span's multipliers are stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Multipliers {
    /// They are all one, and take no room.
    Ones,
    /// The scale's multiplier is a signed byte. The offset's follows it, if there are offsets.
    Bytes,
    /// The scale's multiplier is the low half of a byte, and the offset's is the high half.
    Nibbles,
}

/// The parameters that tell affine formats apart.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub name: &'static str,
    /// The bits of a code.
    pub bits: usize,
    pub levels: Levels,
    /// The columns of a span.
    pub span: usize,
    /// The columns of a super-block.
    pub columns: usize,
    pub multipliers: Multipliers,
}

impl Layout {
    #[inline(always)]
    pub const fn has_offsets(self) -> bool {
        matches!(self.levels, Levels::Unsigned)
    }

    /// Returns the bytes of one span's multipliers.
    #[inline(always)]
    pub const fn multiplier_bytes(self) -> usize {
        match self.multipliers {
            Multipliers::Ones => 0,
            Multipliers::Bytes => 1 + self.has_offsets() as usize,
            Multipliers::Nibbles => 1,
        }
    }

    /// Returns the bytes of a super-block's three parts: its factors, multipliers and codes.
    #[inline(always)]
    pub const fn parts(self) -> [usize; 3] {
        [
            size_of::<f16>() * (1 + self.has_offsets() as usize),
            self.columns / self.span * self.multiplier_bytes(),
            self.columns * self.bits / 8,
        ]
    }

    /// Returns the bytes of a super-block.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        let [factors, multipliers, codes] = self.parts();
        factors + multipliers + codes
    }
}

/// The parts of a super-block, unpacked. A format ignores those that it does not have.
pub struct SuperBlock {
    pub scale: f16,
    pub offset: f16,
    /// The multiplier of the scale in each span.
    pub scale_multipliers: [i8; MAX_SPANS],
    /// The multiplier of the offset in each span.
    pub offset_multipliers: [i8; MAX_SPANS],
    pub codes: [u8; MAX_COLUMNS],
}

impl Default for SuperBlock {
    fn default() -> Self {
        Self {
            scale: f16::ZERO,
            offset: f16::ZERO,
            scale_multipliers: [1; MAX_SPANS],
            offset_multipliers: [1; MAX_SPANS],
            codes: [0; MAX_COLUMNS],
        }
    }
}

impl Affine {
    pub const ALL: [Self; 10] = [
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
    ];

    #[inline(always)]
    pub(crate) const fn layout(self) -> Layout {
        use Levels::{Centered, Table, Unsigned};
        use Multipliers::{Bytes, Nibbles, Ones};
        let (name, bits, levels, span, columns, multipliers) = match self {
            Self::Q4_1 => ("q4_1", 4, Unsigned, 32, 32, Ones),
            Self::Q5_0 => ("q5_0", 5, Centered, 32, 32, Ones),
            Self::Q5_1 => ("q5_1", 5, Unsigned, 32, 32, Ones),
            Self::Q2K => ("q2_k", 2, Unsigned, 16, 256, Nibbles),
            Self::Q3K => ("q3_k", 3, Centered, 16, 256, Bytes),
            Self::Q4K => ("q4_k", 4, Unsigned, 32, 256, Bytes),
            Self::Q5K => ("q5_k", 5, Unsigned, 32, 256, Bytes),
            Self::Q6K => ("q6_k", 6, Centered, 16, 256, Bytes),
            Self::Iq4Nl => ("iq4_nl", 4, Table(&IQ4_LEVELS), 32, 32, Ones),
            Self::Iq4Xs => ("iq4_xs", 4, Table(&IQ4_LEVELS), 32, 256, Bytes),
        };
        Layout { name, bits, levels, span, columns, multipliers }
    }

    /// Returns the columns of a super-block. A row is a whole number of super-blocks.
    #[inline(always)]
    pub const fn super_block_columns(self) -> usize {
        self.layout().columns
    }

    #[inline(always)]
    pub const fn super_block_bytes(self) -> usize {
        self.layout().bytes()
    }

    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        columns.div_ceil(self.super_block_columns()) * self.super_block_bytes()
    }

    /// Stores a super-block in `out`, which must be [`Affine::super_block_bytes`] long.
    #[inline(always)]
    pub fn write(self, parts: &SuperBlock, out: &mut [u8]) {
        let layout = self.layout();
        let (factors, rest) = out.split_at_mut(layout.parts()[0]);
        let (multipliers, codes) = rest.split_at_mut(layout.parts()[1]);
        for (out, factor) in factors.as_chunks_mut().0.iter_mut().zip([parts.scale, parts.offset]) {
            *out = factor.to_le_bytes();
        }
        for span in 0..layout.columns / layout.span {
            let scale = parts.scale_multipliers[span].cast_unsigned();
            let offset = parts.offset_multipliers[span].cast_unsigned();
            match layout.multipliers {
                Multipliers::Ones => {}
                Multipliers::Bytes if layout.has_offsets() => {
                    multipliers.as_chunks_mut().0[span] = [scale, offset];
                }
                Multipliers::Bytes => multipliers[span] = scale,
                Multipliers::Nibbles => multipliers[span] = scale & 0xf | offset << 4,
            }
        }
        let blocks = codes.as_chunks_mut().0.chunks_exact_mut(layout.bits);
        for (out, codes) in blocks.zip(parts.codes.as_chunks().0) {
            let mut words = [0; MAX_BITS];
            planes::pack(codes, &mut words[..layout.bits]);
            out.iter_mut().zip(words).for_each(|(out, word)| *out = word.to_le_bytes());
        }
    }

    /// Inverts [`Affine::write`].
    #[inline(always)]
    fn read(self, stored: &[u8], parts: &mut SuperBlock) {
        let layout = self.layout();
        let (factors, rest) = stored.split_at(layout.parts()[0]);
        let (multipliers, codes) = rest.split_at(layout.parts()[1]);
        let factors = factors.as_chunks().0;
        for (out, factor) in [&mut parts.scale, &mut parts.offset].into_iter().zip(factors) {
            *out = f16::from_le_bytes(*factor);
        }
        for span in 0..layout.columns / layout.span {
            let both = match layout.multipliers {
                Multipliers::Ones => [1, 1],
                Multipliers::Bytes if layout.has_offsets() => multipliers.as_chunks().0[span],
                Multipliers::Bytes => [multipliers[span], 1],
                Multipliers::Nibbles => [multipliers[span] & 0xf, multipliers[span] >> 4],
            };
            [parts.scale_multipliers[span], parts.offset_multipliers[span]] =
                both.map(u8::cast_signed);
        }
        let blocks = codes.as_chunks().0.chunks_exact(layout.bits);
        for (stored, out) in blocks.zip(parts.codes.as_chunks_mut::<BLOCK>().0) {
            let mut words = [0; MAX_BITS];
            words.iter_mut().zip(stored).for_each(|(word, raw)| *word = u32::from_le_bytes(*raw));
            *out = planes::unpack(&words[..layout.bits]);
        }
    }

    /// Dequantizes stored super-blocks. A scale times a level is exact, so only adding the offset
    /// rounds.
    pub(crate) fn dequantize(self, stored: &[u8], out: &mut [f32]) {
        for_affine!(self, FORMAT => FORMAT.dequantize_inline(stored, out));
    }

    #[inline(always)]
    fn dequantize_inline(self, stored: &[u8], out: &mut [f32]) {
        let (layout, mut parts) = (self.layout(), SuperBlock::default());
        let outs = out.chunks_exact_mut(layout.columns);
        for (stored, out) in stored.chunks_exact(layout.bytes()).zip(outs) {
            self.read(stored, &mut parts);
            let factors = [parts.scale.to_f32(), parts.offset.to_f32()];
            for (span, out) in out.chunks_exact_mut(layout.span).enumerate() {
                let scale = factors[0] * f32::from(parts.scale_multipliers[span]);
                let offset = factors[1] * f32::from(parts.offset_multipliers[span]);
                for (out, &code) in out.iter_mut().zip(&parts.codes[span * layout.span..]) {
                    *out = match layout.levels {
                        Levels::Unsigned => scale * f32::from(code) + offset,
                        Levels::Centered => {
                            scale * f32::from(code.cast_signed() - (1 << (layout.bits - 1)))
                        }
                        Levels::Table(table) => scale * f32::from(table[usize::from(code & 0xf)]),
                    };
                }
            }
        }
    }

    /// Returns whether every weight of these stored super-blocks is finite.
    pub(crate) fn is_finite(self, stored: &[u8]) -> bool {
        let layout = self.layout();
        stored.chunks_exact(layout.bytes()).all(|stored| {
            let factors = stored[..layout.parts()[0]].as_chunks().0;
            factors.iter().all(|factor| f16::from_le_bytes(*factor).is_finite())
        })
    }
}

/// Evaluates an expression with the format as a constant, so that the compiler folds its layout.
macro_rules! for_affine {
    ($format:expr, $constant:ident => $value:expr) => {
        for_affine!($format, $constant, $value, Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs)
    };
    ($format:expr, $constant:ident, $value:expr, $($name:ident)+) => {
        match $format {$(
            $crate::Affine::$name => {
                const $constant: $crate::Affine = $crate::Affine::$name;
                $value
            }
        )+}
    };
}
pub(crate) use for_affine;

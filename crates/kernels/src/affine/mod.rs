//! The formats that hold the values of other programs' quantized checkpoints exactly.
//!
//! They share one formula: a weight is `scale × level + offset`, where a span of 16 or 32 weights
//! has one scale and one offset. A format is only a row of the table below. Its [`Layout`] says how
//! levels and scales are coded, and the same kernels read every layout on every device.
//!
//! `layout.rs` has the layouts, `grid.rs` the codes that stand for several weights each,
//! `stored.rs` a row as a tensor holds it, and `rounding.rs` the way from floats to a row.

mod grid;
mod layout;
mod rounding;
mod stored;

pub(crate) use self::grid::{GRID_ENTRIES, Grid, Signs};
pub(crate) use self::layout::{Codes, Layout, Levels, Scales};
pub use self::stored::SuperBlock;

/// Twice the value of each code of FP4 (E2M1).
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

macro_rules! formats {
    ($dollar:tt $($variant:ident: $name:literal, $codes:expr, $levels:expr, $scales:ident,
        $span:literal, $columns:literal;)+) => {
        /// An affine format, named after the type whose values it holds.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Affine {
            $($variant),+
        }

        impl Affine {
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$variant),+];

            #[inline(always)]
            pub(crate) const fn layout(self) -> Layout {
                use {Codes::*, Levels::*, grid::*};
                match self {$(
                    Self::$variant => Layout {
                        name: $name,
                        codes: $codes,
                        levels: $levels,
                        scales: Scales::$scales,
                        span: $span,
                        columns: $columns,
                    },
                )+}
            }
        }

        /// Evaluates an expression with the format as a constant, so that the compiler folds its
        /// layout.
        macro_rules! for_affine {
            ($dollar format:expr, $dollar constant:ident => $dollar value:expr) => {
                match $dollar format {$(
                    $crate::Affine::$variant => {
                        const $dollar constant: $crate::Affine = $crate::Affine::$variant;
                        $dollar value
                    }
                )+}
            };
        }
        pub(crate) use for_affine;
    };
}

// A row has a name, the codes, their levels, the scales, and the columns of a span and of a
// super-block. The first token lets the macro define a macro.
formats! { $
    Q4_1: "q4_1", Planes(4), Unsigned, F16, 32, 32;
    Q5_0: "q5_0", Planes(5), Centered, F16, 32, 32;
    Q5_1: "q5_1", Planes(5), Unsigned, F16, 32, 32;
    Q2K: "q2_k", Planes(2), Unsigned, Nibbles, 16, 256;
    Q3K: "q3_k", Planes(3), Centered, Bytes, 16, 256;
    Q4K: "q4_k", Planes(4), Unsigned, Bytes, 32, 256;
    Q5K: "q5_k", Planes(5), Unsigned, Bytes, 32, 256;
    Q6K: "q6_k", Planes(6), Centered, Bytes, 16, 256;
    Iq4Nl: "iq4_nl", Planes(4), Table(&IQ4_LEVELS), F16, 32, 32;
    Iq4Xs: "iq4_xs", Planes(4), Table(&IQ4_LEVELS), Bytes, 32, 256;
    Iq1S: "iq1_s", Indices(IQ1_S), Table(&IQ1_LEVELS), Odd, 32, 256;
    Iq1M: "iq1_m", Indices(IQ1_M), Table(&IQ1_LEVELS), Odd, 16, 256;
    Iq2Xxs: "iq2_xxs", Indices(IQ2_XXS), Table(&IQ2_LEVELS), Odd, 32, 256;
    Iq2Xs: "iq2_xs", Indices(IQ2_XS), Table(&IQ2_LEVELS), Odd, 16, 256;
    Iq2S: "iq2_s", Indices(IQ2_S), Table(&IQ2_LEVELS), Odd, 16, 256;
    Iq3Xxs: "iq3_xxs", Indices(IQ3_XXS), Table(&IQ3_XXS_LEVELS), Odd, 32, 256;
    Iq3S: "iq3_s", Indices(IQ3_S), Table(&IQ3_S_LEVELS), Odd, 32, 256;
    Int4Bf16: "int4_bf16", Planes(4), Centered, Bf16, 32, 32;
    Int4G32: "int4_g32", Planes(4), Unsigned, Wide, 32, 32;
    Int4G64: "int4_g64", Planes(4), Unsigned, Wide, 32, 64;
    Int4G128: "int4_g128", Planes(4), Unsigned, Wide, 32, 128;
    Int8G32: "int8_g32", Planes(8), Signed, Wide, 32, 32;
    Int8G64: "int8_g64", Planes(8), Signed, Wide, 32, 64;
    Int8G128: "int8_g128", Planes(8), Signed, Wide, 32, 128;
    Nvfp4: "nvfp4", Planes(4), Table(&FP4_LEVELS), Fp8, 16, 32;
}

impl Affine {
    /// Returns the columns of a super-block. A row is a whole number of super-blocks.
    #[inline(always)]
    pub const fn super_block_columns(self) -> usize {
        self.layout().columns
    }

    #[inline(always)]
    pub const fn super_block_bytes(self) -> usize {
        self.layout().bytes()
    }

    /// Returns the bytes of a row's super-blocks, and of the factor that follows them.
    pub(crate) fn row_parts(self, columns: usize) -> [usize; 2] {
        let super_blocks = columns.div_ceil(self.super_block_columns());
        [super_blocks * self.super_block_bytes(), self.layout().row_factor_bytes()]
    }
}

//! Sixteen lanes on every instruction set.
//!
//! Kernels are written once against [`Simd`]. Each of its operations is either exact or one IEEE
//! rounding, so all instruction sets give the same bits, whatever their register width.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
mod dispatch;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
mod ops;
pub(super) mod scalar;

pub(super) use self::dispatch::kernel;
pub(super) use self::ops::{Quads, RUN, Simd, fold_halves, unpack_group};
pub(super) use super::isa::LANES;

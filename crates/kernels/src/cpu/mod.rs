//! The CPU as a [`Device`](crate::Device).
//!
//! `handle.rs` has [`Cpu`], which owns the threads and the memory. The kernels use it, and
//! `device.rs` implements the device's traits by calling them. Kernels are written once, against
//! the sixteen lanes of `simd`.

mod affine;
mod attention;
mod bandwidth;
mod batch;
mod blocks;
mod cache;
mod device;
mod f16_attention;
mod filter;
mod gate;
mod gathered;
mod handle;
mod indexer;
mod isa;
mod low_rank;
mod math;
mod matrix;
mod memory;
mod mlp;
mod multiply;
mod numa;
mod passes;
mod pool;
mod prefetch;
mod product;
mod q8_attention;
mod q8_cache;
mod recurrence;
mod rows;
mod sample;
mod simd;
mod softmax;
mod sparse;
mod streams;
#[cfg(test)]
mod tests;

pub use handle::Cpu;
pub use isa::Isa;

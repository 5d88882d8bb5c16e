//! An NVIDIA GPU as a [`Device`](crate::Device).
//!
//! `handle.rs` has [`Cuda`], which owns the queue of work and the compiled kernels. The files that
//! launch kernels use it, and `device.rs` implements the device's traits by calling them. The
//! kernels themselves are in `kernels/`, and NVRTC compiles them at run time.

mod attention;
mod attention_plan;
mod batch;
mod buffer;
mod cache;
mod compile;
mod copier;
mod device;
mod driver;
mod experts;
mod formats;
mod gate;
mod handle;
mod low_rank;
mod matrix;
mod mirrored;
mod mlp;
mod nccl;
mod operand;
mod product;
mod programs;
mod queue;
mod recurrence;
mod rows;
mod sample;
mod scratch;
mod sparse;
mod streams;
#[cfg(test)]
mod tests;
mod tiles;
mod work;

pub use handle::Cuda;

//! Checks a device against the CPU reference and times it, with no files and no network.
//!
//! [`check`] runs every kernel on random inputs and returns a [`Check`] for each comparison.
//! [`time_kernels`] measures each kernel at one layer's [`Shape`], and [`time_model`] measures a
//! whole model under a [`Workload`]. Start reading at `checks/mod.rs`.

mod checks;
mod data;
mod kernel_speed;
mod model_speed;

pub use checks::{Check, check};
pub use kernel_speed::{KernelSpeed, Shape, time_decode_experts, time_kernels};
pub use model_speed::{ModelSpeed, Workload, time_model};

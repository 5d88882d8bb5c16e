//! Checks a device against the CPU reference and times it, with no files and no network.

mod checks;
mod data;
mod kernel_speed;
mod model_speed;

pub use checks::{Check, check};
pub use kernel_speed::{KernelSpeed, Shape, time_kernels};
pub use model_speed::{ModelSpeed, Workload, time_model};

//! The places where a layer's routed experts run.
//!
//! An [`Executor`] runs pairs of a row and an expert. `divider.rs` deals a layer's pairs to the
//! executors and adds up their sums. The sums are integers, so no division changes a bit.

mod call;
mod copies;
mod divider;
mod experts_at;
mod other_device;
mod pair_pace;
mod this_device;

pub use call::{Call, Executor, LocalShards, Origin};
pub(crate) use copies::with_copies;
pub(crate) use divider::{Collected, Divider};
pub use experts_at::ExpertsAt;
pub(crate) use this_device::ThisDevice;

//! Divides a track's memory before anything is loaded.

mod plan;
mod shares;
mod sizes;

pub use plan::{AdapterMemory, MemoryPlan};
pub use shares::{GRAMMAR_BYTES, Shares};
pub use sizes::CacheSizes;

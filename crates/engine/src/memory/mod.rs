//! Divides a track's memory before anything is loaded.

mod copies;
mod plan;
mod shares;
mod sizes;

pub use copies::CopyMemory;
pub use plan::{AdapterMemory, MemoryPlan};
pub use shares::{GRAMMAR_BYTES, Shares};
pub use sizes::CacheSizes;

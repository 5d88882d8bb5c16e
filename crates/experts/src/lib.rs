//! Runs a set of shards on device buffers, for an expert node or inside a track.
//!
//! [`Shards`] holds a node's experts, and runs a [`DeviceCall`] on them. [`HostCalls`] does the
//! same for calls that arrive in host memory, and [`LoraParts`] loads the adapters' weights for
//! the experts. [`hot`] chooses the experts that a track keeps copies of. Start reading at `shards.rs`.

mod calls;
mod error;
pub mod hot;
mod lora_parts;
mod sampled_counts;
mod shards;

pub use calls::{AnswerCalls, ExpertDevice, HostCalls};
pub use error::{Error, is_device_lost};
pub use lora_parts::LoraParts;
pub use shards::{DeviceCall, ShardSource, Shards, TokenCounts};

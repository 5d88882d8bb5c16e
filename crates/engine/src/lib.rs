//! The inference engine: scheduler, caches, forward pass and speculative decoding.
//!
//! The engine has no sockets, no async runtime and no wire types. Its caller adds [`Arrival`]s to
//! an [`Engine`] and calls [`Engine::step`] until nothing is left. [`Solo`] is the smallest such
//! caller, and `trackyard-track-node` is the one that serves. [`Layerwise`] runs the same forward
//! pass with one layer in memory at a time.
//!
//! Start reading at [`Engine::step`] in `engine.rs`. It asks `scheduler/` what to run, runs that
//! through `forward/` and `layers/`, and hands the sampled tokens to `request/`.
//!
//! | To add | Use |
//! | --- | --- |
//! | A kind of attention or feed-forward | `Body` in `layers/part.rs` |
//! | A way to read and write the residual stream | `Residual` in `layers/residual.rs` |
//! | A kind of cache | [`trackyard_model::CacheSpec`], which `cache/layout.rs` groups |
//! | A place where experts run | [`Executor`] |
//! | A source of draft tokens | [`Drafter`] |

mod cache;
mod draft;
mod encoder;
mod engine;
mod executor;
mod follower;
mod forward;
mod group;
mod heartbeat;
mod layers;
mod lora;
mod memory;
mod metrics;
mod options;
mod pages;
mod request;
mod scheduler;
mod solo;
mod step;
#[cfg(test)]
mod tests;
mod tiles;

pub use cache::{Demand, Entry, PrefixHit, lasting_pages};
pub use draft::{
    Draft, DraftMemory, Drafted, Drafter, Forecast, ModelDrafter, NgramDrafter, Proposal,
};
pub use engine::{Engine, StepTimer};
pub use executor::{Call, Executor, ExpertsAt, LocalShards, Origin};
pub use follower::{Follower, Order};
pub use forward::{FeedForward, Forward, Layerwise, Watcher};
pub use group::{Alone, Group, GroupRank, SyncPoint};
pub use heartbeat::Heartbeat;
pub use lora::{LoraStore, missing_adapter};
pub use memory::{AdapterMemory, CacheSizes, CopyMemory, GRAMMAR_BYTES, MemoryPlan, Shares};
pub use metrics::EngineMetrics;
pub use options::{CHUNK_TOKENS, Options, Streaming, default_chunk_tokens};
pub use request::{Arrival, Constraint, EventSink, Limits, MASK_TIME};
pub use scheduler::{Pace, PrefixIndex};
pub use solo::Solo;
pub use step::{
    Capacity, MAX_STEP_ROWS, Move, PageCopy, PageTable, SequenceCache, StateAt, StatePlan, Step,
    StepSequence, Wipe,
};
pub use tiles::{TileShape, TileStore, Tiles};
pub use trackyard_experts::{ExpertDevice, ShardSource};

//! Pure functions that decide where shards live and which replica answers.

mod plan;
mod replicas;
mod shard;

pub use plan::{Node, plan, wanted};
pub use replicas::{Demand, choose_replicas};
pub use shard::{ShardId, ShardSet};

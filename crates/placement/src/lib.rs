//! Decides where shards live, which replica answers, and how fast that will be.
//!
//! Nothing here does I/O or reads a clock: callers pass in what they see and the time since some
//! start of their own. So the same code runs in a cluster and in a simulation of one.
//!
//! - [`plan`] is a pure function from shards, nodes and traffic to each node's shards.
//! - [`Controller`] leads a cluster to that plan, one safe [`Placement`] after another.
//! - [`Gather`] gets one layer's token-expert pairs answered by [`Replicas`], with [`Failover`].
//! - [`predict`] estimates a cluster's speed from a model's [`Outline`] and its [`Hardware`].
//!
//! Start reading at [`Controller::decide`] for placement, or at [`Gather::poll`] for dispatch.

mod controller;
mod failover;
mod micro_batches;
mod plan;
mod predict;
mod predict_gpu;
mod replicas;
mod shard;
#[cfg(test)]
mod simulation;
mod traffic;

pub use controller::{Assignment, ClusterView, Controller, Placement, Report};
pub use failover::{Action, CallId, Failover, Gather, PROBE_PAUSE};
pub use micro_batches::{MAX_MICRO_BATCHES, Overlap};
pub use plan::{Node, Policy, Shard, plan};
pub use predict::{
    Hardware, LayerOutline, Machine, Outline, Prediction, Workload, predict, predict_on,
};
pub use predict_gpu::GpuMachine;
pub use replicas::{Holder, READ_COST_TOKENS, Replicas};
pub use shard::{ShardId, ShardSet, WeightsId};
pub use traffic::Usage;

//! The commands that run nodes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::{
    Addresses, Api, Attestation, Compute, Membership, PrivateMode, Scheduling, positive_size,
};
use crate::devices::DeviceName;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub api: Api,
    /// Expert nodes to reach over QUIC on loopback; with 0, the track calls the experts itself
    #[arg(long, env = "TRACKYARD_EXPERT_NODES", default_value = "0")]
    pub expert_nodes: u8,
    /// What the experts compute on [default: --device]
    #[arg(long, env = "TRACKYARD_EXPERT_DEVICE")]
    pub expert_device: Option<DeviceName>,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    pub attestation: Attestation,
}

#[derive(Args)]
pub struct Router {
    #[command(flatten)]
    pub membership: Membership,
    #[command(flatten)]
    pub api: Api,
    /// Copies of each shard, as far as nodes and memory allow
    #[arg(long, env = "TRACKYARD_REPLICAS", default_value = "2")]
    pub replicas: NonZeroUsize,
    /// Seconds between looks at the traffic and the nodes' speeds; with 0, placement ignores both
    #[arg(long, env = "TRACKYARD_REBALANCE", default_value = "5")]
    pub rebalance: u16,
    /// Seconds that requests wait for a lost track group or shard to be replaced, while no loading
    /// advances
    #[arg(long, env = "TRACKYARD_REPAIR_WAIT", default_value = "30")]
    pub repair_wait: u16,
    /// Seconds from this router's start in which requests wait for the cluster to be whole, and
    /// it waits for etcd to say which commit the cluster serves
    #[arg(long, env = "TRACKYARD_START_WAIT", default_value = "0")]
    pub start_wait: u16,
    /// Change the cluster's model if it serves another; nodes with the old one stop
    #[arg(long, env = "TRACKYARD_REPLACE_MODEL", value_parser = BoolishValueParser::new())]
    pub replace_model: bool,
    /// Any new number, with --replace-model, forgets the weights' digests and accepts the files as
    /// they are now
    #[arg(long, env = "TRACKYARD_WEIGHTS_VERSION")]
    pub weights_version: Option<u32>,
    /// Accept nodes of several numerics classes in one role; answers may then depend on the node
    #[arg(long, env = "TRACKYARD_ALLOW_MIXED_NUMERICS", value_parser = BoolishValueParser::new())]
    pub allow_mixed_numerics: bool,
    #[command(flatten)]
    pub mode: PrivateMode,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SyncKind {
    Quic,
    /// Faster between GPUs, but not encrypted
    Nccl,
}

#[derive(Args)]
pub struct Track {
    /// How a group's states travel; NCCL is used if all its members ask, each on its own GPU
    #[arg(long, env = "TRACKYARD_SYNC", default_value = "quic")]
    pub sync: SyncKind,
    #[command(flatten)]
    pub membership: Membership,
    #[command(flatten)]
    pub addresses: Addresses,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    pub attestation: Attestation,
}

#[derive(Args)]
pub struct Expert {
    #[command(flatten)]
    pub membership: Membership,
    #[command(flatten)]
    pub addresses: Addresses,
    #[command(flatten)]
    pub compute: Compute,
    /// Where packed shards are kept for the next start [default: ~/.cache/trackyard/shards, unless
    /// this machine has the model's files]
    #[arg(long, env = "TRACKYARD_CACHE_DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The most that --cache-dir may hold, for all nodes and models together [default: half of the
    /// space that its disk would have without it]
    #[arg(long, env = "TRACKYARD_CACHE_SIZE", value_parser = positive_size)]
    pub cache_size: Option<ByteSize>,
    /// Bytes of shards sent to other expert nodes each second, while tokens flow
    #[arg(long, env = "TRACKYARD_TRANSFER_RATE", default_value = "64MB")]
    #[arg(value_parser = positive_size)]
    pub transfer_rate: ByteSize,
    #[command(flatten)]
    pub attestation: Attestation,
}

//! The flags of the commands that run nodes: `serve`, `router`, `track` and `expert`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::device::DeviceName;
use super::drafting::Drafting;
use super::groups::{Addresses, Api, Compute, Membership, Scheduling};
use super::joining::Invite;
use super::private::{Attestation, PrivateMode};
use super::sizes::positive_size;

/// The rate at which a node sends shards while it serves tokens, which is half of a gigabit link.
pub const TRANSFER_RATE: ByteSize = ByteSize::mb(64);

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub api: Api,
    #[command(flatten)]
    pub invite: Invite,
    /// The number of expert nodes in this process
    ///
    /// They are reached over QUIC on loopback. With 0, the track runs the experts itself.
    #[arg(long, env = "TRACKYARD_EXPERT_NODES", value_name = "N", default_value = "0")]
    pub expert_nodes: u8,
    /// The experts' device [default: --device, or cpu if they do not fit]
    #[arg(long, env = "TRACKYARD_EXPERT_DEVICE", value_name = "DEVICE")]
    pub expert_device: Option<DeviceName>,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    pub drafting: Drafting,
    #[command(flatten)]
    pub attestation: Attestation,
}

#[derive(Args)]
pub struct Router {
    #[command(flatten)]
    pub membership: Membership,
    #[command(flatten)]
    pub api: Api,
    /// The number of replicas of each shard
    ///
    /// A shard gets fewer if there are too few expert nodes or too little memory.
    #[arg(long, env = "TRACKYARD_REPLICAS", value_name = "N", default_value = "2")]
    pub replicas: NonZeroUsize,
    /// The interval at which shards are rebalanced by traffic and node speed; 0 turns that off
    #[arg(long, env = "TRACKYARD_REBALANCE", value_name = "SECONDS", default_value = "5")]
    pub rebalance: u16,
    /// How long requests wait for a lost track group or shard to be replaced
    ///
    /// The wait starts again whenever loading makes progress.
    #[arg(long, env = "TRACKYARD_REPAIR_WAIT", value_name = "SECONDS", default_value = "30")]
    pub repair_wait: u16,
    /// How long after this router's start requests wait for the cluster to be complete
    ///
    /// In that time, the router also waits for etcd to say which commit the cluster serves.
    #[arg(long, env = "TRACKYARD_START_WAIT", value_name = "SECONDS", default_value = "0")]
    pub start_wait: u16,
    /// Replace the model that the cluster serves
    ///
    /// Nodes that have loaded the old model exit.
    #[arg(long, env = "TRACKYARD_REPLACE_MODEL", value_parser = BoolishValueParser::new())]
    pub replace_model: bool,
    /// A version number for weights that were changed in place
    ///
    /// With --replace-model, any new number discards the recorded digests of the weights and
    /// accepts the files as they are now.
    #[arg(long, env = "TRACKYARD_WEIGHTS_VERSION", value_name = "N")]
    pub weights_version: Option<u32>,
    /// Accept several numerics classes in one role, such as CPU and GPU tracks
    ///
    /// Answers may then depend on the node.
    #[arg(long, env = "TRACKYARD_ALLOW_MIXED_NUMERICS", value_parser = BoolishValueParser::new())]
    pub allow_mixed_numerics: bool,
    #[command(flatten)]
    pub mode: PrivateMode,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SyncKind {
    /// Use QUIC, which is encrypted
    Quic,
    /// Use NCCL, which is faster between GPUs but not encrypted
    Nccl,
}

#[derive(Args)]
pub struct Track {
    /// How the nodes of a track group exchange hidden states
    ///
    /// NCCL is used only if all members ask for it and each has its own GPU.
    #[arg(long, env = "TRACKYARD_SYNC", value_name = "TRANSPORT", default_value = "quic")]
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
    pub drafting: Drafting,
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
    #[command(flatten)]
    pub shards: ShardCache,
    #[command(flatten)]
    pub attestation: Attestation,
}

#[derive(Args)]
pub struct ShardCache {
    /// The folder that caches shards for the next start
    ///
    /// The default is ~/.cache/trackyard/shards, or no cache if this machine has the model's files.
    #[arg(long, env = "TRACKYARD_CACHE_DIR", value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The size limit of --cache-dir, for all nodes and models together [default: half of the space
    /// that its disk would have without it]
    #[arg(long, env = "TRACKYARD_CACHE_SIZE", value_name = "SIZE", value_parser = positive_size)]
    pub cache_size: Option<ByteSize>,
    /// The most bytes of shards to send to other expert nodes each second while serving tokens
    /// [default: 64MB]
    #[arg(long, env = "TRACKYARD_TRANSFER_RATE", value_name = "SIZE", value_parser = positive_size)]
    pub transfer_rate: Option<ByteSize>,
}

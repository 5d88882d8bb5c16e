//! The command line. Every flag is also a `TRACKYARD_*` variable.

use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use trackyard_kernels::{WeightFormat, cpu::Isa};

use crate::devices::DeviceName;

pub fn positive_size(text: &str) -> Result<ByteSize, String> {
    text.parse().and_then(|size: ByteSize| (size.0 > 0).then_some(size).ok_or("it is zero".into()))
}

/// An inference cluster for mixture-of-experts models
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// What to log, such as `warn` or `info,trackyard_cluster=debug`
    #[arg(long, global = true, env = "TRACKYARD_LOG", default_value = "error,trackyard=info")]
    pub log: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the whole cluster in one process, without etcd
    Serve(Serve),
    /// Write a cluster CA and a node certificate
    Certs {
        /// Gets ca.crt, tls.crt and tls.key
        dir: PathBuf,
    },
    /// Run the API and the placement controller
    Router(Router),
    /// Run a track node: attention, the KV cache and sampling
    Track(Track),
    /// Run an expert node
    Expert(Expert),
    /// Show a cluster as a table
    Status(Status),
    /// Talk to a cluster's model
    Chat(Chat),
    /// Check this machine's kernels against the reference, and time them
    Doctor(Doctor),
    /// Time a model's shape with random weights
    Bench(Bench),
    /// Predict the nodes that a model needs, and its speed on them
    Plan(crate::plan::Flags),
}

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
    /// Seconds that requests wait for a lost track group or shard to be replaced, before they fail
    #[arg(long, env = "TRACKYARD_REPAIR_WAIT", default_value = "30")]
    pub repair_wait: u16,
    /// Change the cluster's model if it serves another; nodes with the old one stop
    #[arg(long, env = "TRACKYARD_REPLACE_MODEL", value_parser = BoolishValueParser::new())]
    pub replace_model: bool,
    /// Accept nodes of several numerics classes in one role; answers may then depend on the node
    #[arg(long, env = "TRACKYARD_ALLOW_MIXED_NUMERICS", value_parser = BoolishValueParser::new())]
    pub allow_mixed_numerics: bool,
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
    /// Bytes of shards sent to other expert nodes each second, while tokens flow
    #[arg(long, env = "TRACKYARD_TRANSFER_RATE", default_value = "64MB")]
    #[arg(value_parser = positive_size)]
    pub transfer_rate: ByteSize,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub server: Server,
    /// Print what GET /v1/cluster returns
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    pub server: Server,
    /// A system prompt
    #[arg(long, env = "TRACKYARD_SYSTEM")]
    pub system: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, env = "TRACKYARD_TEMPERATURE", default_value = "0.7")]
    pub temperature: f64,
    /// The longest answer, in tokens
    #[arg(long, env = "TRACKYARD_MAX_TOKENS")]
    pub max_tokens: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    Checks,
    Speed,
}

#[derive(Args)]
pub struct Doctor {
    /// Leave the other part out
    #[arg(long, env = "TRACKYARD_ONLY")]
    pub only: Option<Part>,
    /// A model's config.json, to time kernels at its shape [default: that of Qwen3-30B-A3B]
    #[arg(long, env = "TRACKYARD_CONFIG")]
    pub config: Option<PathBuf>,
    /// The rows of a timed prefill
    #[arg(long, env = "TRACKYARD_PROMPT_TOKENS", default_value = "512")]
    #[arg(value_parser = value_parser!(u16).range(1..=8192))]
    pub prompt_tokens: u16,
    /// Print JSON instead of tables
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub compute: Compute,
}

#[derive(Args)]
pub struct Bench {
    /// A model's config.json, or its folder
    #[arg(long, env = "TRACKYARD_CONFIG")]
    pub config: PathBuf,
    /// bf16, q8 or q4
    #[arg(long, env = "TRACKYARD_WEIGHTS", default_value = "q8")]
    pub weights: WeightFormat,
    /// Of each stream, in the prefill
    #[arg(long, env = "TRACKYARD_PROMPT_TOKENS", default_value = "512")]
    pub prompt_tokens: NonZeroU32,
    /// Of each stream, in the decode
    #[arg(long, env = "TRACKYARD_OUTPUT_TOKENS", default_value = "128")]
    pub output_tokens: NonZeroU32,
    /// Sequences at once
    #[arg(long, env = "TRACKYARD_STREAMS", default_value = "1")]
    pub streams: NonZeroU16,
    /// Runs to take the median of, after one to warm up
    #[arg(long, env = "TRACKYARD_ROUNDS", default_value = "3")]
    pub rounds: NonZeroU16,
    /// Print JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    /// What the experts compute on [default: --device]
    #[arg(long, env = "TRACKYARD_EXPERT_DEVICE")]
    pub expert_device: Option<DeviceName>,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
}

#[derive(Args)]
pub struct Server {
    /// The router
    #[arg(long, env = "TRACKYARD_URL", default_value = "http://127.0.0.1:8000")]
    pub url: String,
    /// The router's API key
    #[arg(long, env = "TRACKYARD_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Model and API")]
pub struct Api {
    /// A hub id or a folder
    #[arg(
        long,
        env = "TRACKYARD_MODEL",
        default_value = "ibm-granite/granite-3.1-1b-a400m-instruct"
    )]
    pub model: String,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// bf16, q8 or q4
    #[arg(long, env = "TRACKYARD_WEIGHTS", default_value = "q8")]
    pub weights: WeightFormat,
    /// Track nodes in a group; they share out a model's tracks, or else its attention heads
    #[arg(long, env = "TRACKYARD_TRACKS", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub tracks: u8,
    /// The model's name in the API [default: --model]
    #[arg(long, env = "TRACKYARD_SERVED_MODEL_NAME")]
    pub served_model_name: Option<String>,
    /// The most tokens in a prompt and its answer [default: the model's limit]
    #[arg(long, env = "TRACKYARD_MAX_MODEL_LEN")]
    pub max_model_len: Option<NonZeroUsize>,
    /// The address that the API listens on
    #[arg(long, env = "TRACKYARD_HOST", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The API's port; 0 picks a free one
    #[arg(long, env = "TRACKYARD_PORT", default_value = "8000")]
    pub port: u16,
    /// Require this bearer token, except for health and metrics
    #[arg(long, env = "TRACKYARD_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Membership {
    /// etcd's URLs, separated by commas
    #[arg(long, env = "TRACKYARD_ETCD", required = true, value_delimiter = ',')]
    pub etcd: Vec<String>,
    /// The authority that etcd's certificate is checked against [default: the system's]
    #[arg(long, env = "TRACKYARD_ETCD_CA")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, env = "TRACKYARD_ETCD_CERT", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "TRACKYARD_ETCD_KEY", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// An etcd user who may read and write /trackyard/CLUSTER/
    #[arg(long, env = "TRACKYARD_ETCD_USER", requires = "etcd_password")]
    pub etcd_user: Option<String>,
    /// That user's password
    #[arg(long, env = "TRACKYARD_ETCD_PASSWORD", requires = "etcd_user", hide_env_values = true)]
    pub etcd_password: Option<String>,
    /// A folder as `trackyard certs` writes it
    #[arg(long, env = "TRACKYARD_TLS_DIR")]
    pub tls_dir: PathBuf,
    /// Lets several models share one etcd
    #[arg(long, env = "TRACKYARD_CLUSTER", default_value = "default")]
    pub cluster: String,
    /// Seconds that the node may take to finish its requests or hand over its shards, on SIGTERM
    #[arg(long, env = "TRACKYARD_DRAIN_LIMIT", default_value = "25")]
    pub drain_limit: u16,
}

#[derive(Args)]
#[command(next_help_heading = "Where the node is")]
pub struct Addresses {
    /// The UDP address for QUIC; port 0 picks a free one
    #[arg(long, env = "TRACKYARD_LISTEN", default_value = "127.0.0.1:0")]
    pub listen: SocketAddr,
    /// The host, or host:port, at which other nodes reach this one [default: --listen]
    #[arg(long, env = "TRACKYARD_ADVERTISE")]
    pub advertise: Option<String>,
    /// The port for health and metrics, on the address of --listen; 0 picks a free one
    #[arg(long, env = "TRACKYARD_METRICS_PORT", default_value = "0")]
    pub metrics_port: u16,
    /// The machine that the node runs on; replicas go to different ones [default: its host name]
    #[arg(long, env = "TRACKYARD_MACHINE")]
    pub machine: Option<String>,
    /// Replicas of a shard go to different zones where possible
    #[arg(long, env = "TRACKYARD_ZONE")]
    pub zone: Option<String>,
    /// It may vanish together with all others so marked, so each shard keeps a copy elsewhere
    #[arg(long, env = "TRACKYARD_PREEMPTIBLE", value_parser = BoolishValueParser::new())]
    pub preemptible: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Compute")]
pub struct Compute {
    /// cpu, cuda or cuda:N
    #[arg(long, env = "TRACKYARD_DEVICE", default_value = "cpu")]
    pub device: DeviceName,
    /// Compute threads [default: the container's CPU limit, or all cores]
    #[arg(long, env = "TRACKYARD_THREADS")]
    pub threads: Option<NonZeroU16>,
    /// avx512, avx2, neon or scalar; all give the same bits [default: the fastest present]
    #[arg(long, env = "TRACKYARD_ISA")]
    pub isa: Option<Isa>,
    /// For weights and the KV cache on --device, such as 8GiB [default: 80% of what is available]
    #[arg(long, env = "TRACKYARD_MEMORY")]
    pub memory: Option<ByteSize>,
    /// Where compiled GPU kernels are kept [default: ~/.cache/trackyard/kernels]
    #[arg(long, env = "TRACKYARD_KERNEL_CACHE")]
    pub kernel_cache: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// The KV cache's part of --memory [default: all that the weights leave]
    #[arg(long, env = "TRACKYARD_KV_CACHE")]
    pub kv_cache: Option<ByteSize>,
    /// Prompt tokens in one step; fewer make other streams pause less
    #[arg(long, env = "TRACKYARD_CHUNK_TOKENS", default_value = "512")]
    pub chunk_tokens: NonZeroU16,
    /// Sequences in one step
    #[arg(long, env = "TRACKYARD_MAX_RUNNING", default_value = "64")]
    pub max_running: NonZeroU16,
    /// Sequences that may queue beyond those; more get a 429
    #[arg(long, env = "TRACKYARD_MAX_WAITING", default_value = "256")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    pub max_waiting: u16,
    /// Seconds that a step waits for a shard with no live copy, before it fails
    #[arg(long, env = "TRACKYARD_EXPERT_WAIT", default_value = "15")]
    pub expert_wait: u16,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_has_its_variable() {
        let cli = Cli::command();
        for flag in cli.get_subcommands().flat_map(clap::Command::get_arguments) {
            let expected = flag.get_long().map(|long| format!("TRACKYARD_{long}"));
            let expected = expected.map(|name| name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().and_then(|name| name.to_str()), expected.as_deref());
        }
        cli.debug_assert();
    }
}

//! Flags that several commands share.

use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Args, ValueEnum, value_parser};
use trackyard_kernels::cpu::Isa;
use trackyard_metrics::Metrics;
use trackyard_model::Weights;

use super::named::named;
use crate::devices::DeviceName;

fn buffer_size(text: &str) -> Result<usize, String> {
    let size = Some(text.parse::<ByteSize>()?.0).filter(|size| (64 << 10..=1 << 30).contains(size));
    size.map(|size| size as usize).ok_or("it must be from 64KiB to 1GiB".into())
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
    /// A branch, tag or commit on the hub [default: what the cluster serves, or main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// bf16, q8 or q4 [default: q8, or what the model is compressed to]
    #[arg(long, env = "TRACKYARD_WEIGHTS")]
    pub weights: Option<Weights>,
    /// Track nodes in a group; they share out a model's tracks, or else its attention heads
    #[arg(long, env = "TRACKYARD_TRACKS", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub tracks: u8,
    /// The model's names in the API, and patterns such as claude-* [default: --model]
    #[arg(long, env = "TRACKYARD_SERVED_MODEL_NAME", value_delimiter = ',', num_args = 1..)]
    pub served_model_name: Vec<String>,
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
    /// Show request metrics under vLLM's prefix too, for its dashboards and for gateways
    #[arg(long, env = "TRACKYARD_VLLM_METRICS", value_parser = BoolishValueParser::new())]
    pub vllm_metrics: bool,
    /// A LoRA adapter as PEFT saves it, in a folder or on the hub; requests name it as their model
    #[arg(long, env = "TRACKYARD_ADAPTER", value_name = "NAME=PATH")]
    #[arg(value_parser = named)]
    pub adapter: Vec<(String, String)>,
    /// The bearer token for adding and removing adapters, which is off without one
    #[arg(long, env = "TRACKYARD_ADMIN_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub admin_key: Option<String>,
    /// A host, or host:port, from which requests may have images and files fetched [default: none]
    #[arg(long, env = "TRACKYARD_FETCH_HOST", value_name = "HOST", value_delimiter = ',')]
    pub fetch_host: Vec<String>,
    #[command(flatten)]
    pub guard: Guard,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Safety check")]
pub struct Guard {
    /// An OpenAI-compatible API, such as http://HOST:8000/v1, whose model judges prompts and answers
    #[arg(long, env = "TRACKYARD_GUARD_URL", requires = "guard_category")]
    pub guard_url: Option<reqwest::Url>,
    /// What it is to block; repeat this, or separate them with semicolons
    #[arg(long, env = "TRACKYARD_GUARD_CATEGORY", value_name = "NAME=DESCRIPTION")]
    #[arg(value_parser = named, requires = "guard_url")]
    pub guard_category: Vec<(String, String)>,
    /// Its model's name [default: none is sent]
    #[arg(long, env = "TRACKYARD_GUARD_MODEL", requires = "guard_url")]
    pub guard_model: Option<String>,
    /// Its bearer token
    #[arg(long, env = "TRACKYARD_GUARD_KEY", hide_env_values = true, requires = "guard_url")]
    pub guard_key: Option<String>,
    /// Take its verdict as plain words, for a model that was trained to give one so
    #[arg(long, env = "TRACKYARD_GUARD_PLAIN", value_parser = BoolishValueParser::new())]
    pub guard_plain: bool,
    /// Trust that its model sees images, if it gives only verdicts and so cannot pass the test of that
    #[arg(long, env = "TRACKYARD_GUARD_SEES_IMAGES", value_parser = BoolishValueParser::new())]
    pub guard_sees_images: bool,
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
    /// The name that it must have [default: the URL's host]
    #[arg(long, env = "TRACKYARD_ETCD_SERVER_NAME")]
    pub etcd_server_name: Option<String>,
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
    /// A folder as `trackyard certs` writes it; new links use whatever replaces its files
    #[arg(long, env = "TRACKYARD_TLS_DIR")]
    pub tls_dir: PathBuf,
    /// Lets several models share one etcd
    #[arg(long, env = "TRACKYARD_CLUSTER", default_value = "default")]
    pub cluster: String,
    /// Seconds that the node may take to finish its requests or hand over its shards, on SIGTERM
    /// [default: 25, but an expert node stays while other nodes load its shards]
    #[arg(long, env = "TRACKYARD_DRAIN_LIMIT")]
    pub drain_limit: Option<u32>,
    /// Drain and exit after so many seconds, and up to a quarter more so that nodes take turns
    #[arg(long, env = "TRACKYARD_RETIRE_AFTER")]
    pub retire_after: Option<NonZeroU32>,
    /// To ask the system for, in each direction
    #[arg(long, env = "TRACKYARD_UDP_BUFFER", default_value = "4MiB", value_parser = buffer_size)]
    pub udp_buffer: usize,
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

#[derive(Args, Clone)]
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
    /// For weights, caches, adapters and grammars on --device, such as 8GiB [default: 80% of what
    /// is available]
    #[arg(long, env = "TRACKYARD_MEMORY")]
    pub memory: Option<ByteSize>,
    /// The part of --memory that is kept for adapters [default: an eighth of what a track's weights
    /// leave; on an expert node a sixteenth, or none if --memory is given]
    #[arg(long, env = "TRACKYARD_ADAPTER_MEMORY")]
    pub adapter_memory: Option<ByteSize>,
    /// The most shards that a model may have for each to get a series in /metrics
    #[arg(long, env = "TRACKYARD_SHARD_SERIES", default_value_t = Metrics::SHARD_SERIES)]
    pub shard_series: usize,
    /// Where compiled GPU kernels are kept [default: ~/.cache/trackyard/kernels]
    #[arg(long, env = "TRACKYARD_KERNEL_CACHE")]
    pub kernel_cache: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ReplicaChoice {
    /// The nodes' load, and the bytes through the track's link
    Time,
    /// The nodes' load alone
    Load,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// The KV cache's part of --memory [default: all that weights, adapters and grammars leave]
    #[arg(long, env = "TRACKYARD_KV_CACHE")]
    pub kv_cache: Option<ByteSize>,
    /// For compiled schemas, regexes and tools; on a CPU, part of --memory [default: 1GiB, or an
    /// eighth of what the weights leave if that is less]
    #[arg(long, env = "TRACKYARD_GRAMMAR_MEMORY")]
    pub grammar_memory: Option<ByteSize>,
    /// Host memory for prefixes that later requests may reuse; 0 keeps none [default: a quarter of
    /// what is available]
    #[arg(long, env = "TRACKYARD_PREFIX_CACHE")]
    pub prefix_cache: Option<ByteSize>,
    /// The most prompt tokens in one step
    #[arg(long, env = "TRACKYARD_CHUNK_TOKENS", default_value = "512")]
    pub chunk_tokens: NonZeroU16,
    /// Milliseconds for which prompts may hold other streams up; more makes slow clusters prefill faster
    #[arg(long, env = "TRACKYARD_PAUSE_LIMIT_MS", default_value = "1000")]
    pub pause_limit_ms: NonZeroU32,
    /// The most tokens that a step guesses ahead for one sequence; 0 guesses none
    #[arg(long, env = "TRACKYARD_DRAFT_TOKENS", default_value = "8")]
    pub draft_tokens: u8,
    /// Parts of a step that take turns at the experts [default: as many as pay]
    #[arg(long, env = "TRACKYARD_LANES")]
    #[arg(value_parser = value_parser!(u8).range(1..=trackyard_placement::MAX_MICRO_BATCHES as i64))]
    pub lanes: Option<u8>,
    /// What a replica is chosen by
    #[arg(long, env = "TRACKYARD_REPLICA_CHOICE", default_value = "time")]
    pub replica_choice: ReplicaChoice,
    /// Sequences in one step
    #[arg(long, env = "TRACKYARD_MAX_RUNNING", default_value = "64")]
    pub max_running: NonZeroU16,
    /// Sequences that may queue beyond those; more get a 429
    #[arg(long, env = "TRACKYARD_MAX_WAITING", default_value = "256")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    pub max_waiting: u16,
    /// Seconds that a step waits for a shard with no live copy while no loading advances
    #[arg(long, env = "TRACKYARD_EXPERT_WAIT", default_value = "15")]
    pub expert_wait: u16,
}

//! Flags that several commands share.

use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Args, ValueEnum, value_parser};
use trackyard_kernels::KvFormat;
use trackyard_kernels::cpu::Isa;
use trackyard_metrics::Metrics;
use trackyard_model::Weights;

use super::access::Access;
use super::device::DeviceName;
use super::named::parse_named;
use super::sizes::{buffer_size, positive_size, tokens};

pub const MAX_RUNNING: NonZeroU16 = NonZeroU16::new(64).unwrap();

#[derive(Args)]
pub struct Api {
    /// A hub id or a path
    ///
    /// A path names a folder or a GGUF file. A hub id has the form OWNER/REPOSITORY. Among
    /// several GGUF files, a quantization chooses one, as in OWNER/REPOSITORY:Q4_K_M or
    /// FOLDER:Q4_K_M. Of a split GGUF model, give the first part.
    #[arg(
        long,
        env = "TRACKYARD_MODEL",
        default_value = "ibm-granite/granite-3.1-1b-a400m-instruct"
    )]
    pub model: String,
    /// The branch, tag or commit on the hub [default: what the cluster serves, or main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// One of bf16, q8, q4, q4_mix or stored [default: stored, or q8]
    ///
    /// A model in GGUF, INT4, INT8 or NVFP4 defaults to stored, which keeps its quantized values.
    /// Any other format rounds them again. Floats default to q8, and a compressed model to the
    /// format that it was compressed to.
    #[arg(long, env = "TRACKYARD_WEIGHTS", value_name = "FORMAT")]
    pub weights: Option<Weights>,
    /// The number of track nodes in each track group
    ///
    /// The nodes of a group divide a Parallel-Track model's tracks, or any other model's attention
    /// heads.
    #[arg(long, env = "TRACKYARD_TRACKS", value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub tracks: u8,
    /// The model's names in the API [default: --model]
    ///
    /// Separate several names with spaces or commas. A name with * is a pattern, such as claude-*.
    #[arg(long, env = "TRACKYARD_SERVED_MODEL_NAME", value_delimiter = ',', num_args = 1..)]
    #[arg(value_name = "NAME")]
    pub served_model_name: Vec<String>,
    /// The context length in tokens [default: the model's limit]
    ///
    /// It covers a prompt and its answer together. As in every count of tokens, 32k means 32,768.
    #[arg(long, env = "TRACKYARD_MAX_MODEL_LEN", value_name = "N")]
    #[arg(value_parser = tokens::<NonZeroUsize>(1..=u32::MAX))]
    pub max_model_len: Option<NonZeroUsize>,
    /// The address that the API listens on
    #[arg(long, env = "TRACKYARD_HOST", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The API's port; 0 picks a free one
    #[arg(long, env = "TRACKYARD_PORT", default_value = "8000")]
    pub port: u16,
    #[command(flatten)]
    pub access: Access,
    /// Also export request metrics under vLLM's prefix, for its dashboards and for gateways
    #[arg(long, env = "TRACKYARD_VLLM_METRICS", value_parser = BoolishValueParser::new())]
    pub vllm_metrics: bool,
    /// A LoRA adapter in PEFT's format, as a folder or a Hugging Face id
    ///
    /// A request selects the adapter by giving NAME as its model. Repeat the flag for several
    /// adapters.
    #[arg(long, env = "TRACKYARD_ADAPTER", value_name = "NAME=PATH")]
    #[arg(value_parser = parse_named)]
    pub adapter: Vec<(String, String)>,
    /// The key for adding and removing adapters at run time
    ///
    /// Without this flag, those routes are off.
    #[arg(long, env = "TRACKYARD_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub admin_key: Option<String>,
    /// A host, or host:port, from which the server may fetch the images and files that requests
    /// link to [default: none]
    #[arg(long, env = "TRACKYARD_FETCH_HOST", value_name = "HOST", value_delimiter = ',')]
    pub fetch_host: Vec<String>,
    #[command(flatten)]
    pub guard: Guard,
}

#[derive(Args, Default)]
pub struct Guard {
    /// The OpenAI-compatible API of a guard model, which checks every prompt and answer
    ///
    /// An example is http://HOST:8000/v1.
    #[arg(long, env = "TRACKYARD_GUARD_URL", value_name = "URL", requires = "guard_category")]
    pub guard_url: Option<reqwest::Url>,
    /// A category of content that the guard blocks
    ///
    /// Repeat the flag for several categories, or separate them with semicolons.
    #[arg(long, env = "TRACKYARD_GUARD_CATEGORY", value_name = "NAME=DESCRIPTION")]
    #[arg(value_parser = parse_named, requires = "guard_url")]
    pub guard_category: Vec<(String, String)>,
    /// The model name to send to the guard [default: none is sent]
    #[arg(long, env = "TRACKYARD_GUARD_MODEL", value_name = "NAME", requires = "guard_url")]
    pub guard_model: Option<String>,
    /// The guard's API key
    #[arg(long, env = "TRACKYARD_GUARD_KEY", hide_env_values = true, requires = "guard_url")]
    #[arg(value_name = "KEY")]
    pub guard_key: Option<String>,
    /// Read the guard's verdict as plain words instead of JSON, for a model trained that way
    #[arg(long, env = "TRACKYARD_GUARD_PLAIN", value_parser = BoolishValueParser::new())]
    pub guard_plain: bool,
    /// Trust that the guard sees images, and skip the test of that
    ///
    /// A guard that gives only verdicts cannot pass the test.
    #[arg(long, env = "TRACKYARD_GUARD_SEES_IMAGES", value_parser = BoolishValueParser::new())]
    pub guard_sees_images: bool,
}

#[derive(Args)]
pub struct Membership {
    /// The URLs of etcd's members, separated by commas
    #[arg(long, env = "TRACKYARD_ETCD", required = true, value_delimiter = ',')]
    #[arg(value_name = "URLS")]
    pub etcd: Vec<String>,
    /// The CA certificate that etcd's certificate is checked against [default: the system's]
    #[arg(long, env = "TRACKYARD_ETCD_CA", value_name = "FILE")]
    pub etcd_ca: Option<PathBuf>,
    /// The name that etcd's certificate must have [default: the URL's host]
    #[arg(long, env = "TRACKYARD_ETCD_SERVER_NAME", value_name = "NAME")]
    pub etcd_server_name: Option<String>,
    /// The client certificate to present to etcd
    #[arg(long, env = "TRACKYARD_ETCD_CERT", value_name = "FILE", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,
    /// The private key of --etcd-cert
    #[arg(long, env = "TRACKYARD_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// An etcd user who may read and write /trackyard/CLUSTER/
    #[arg(long, env = "TRACKYARD_ETCD_USER", value_name = "USER", requires = "etcd_password")]
    pub etcd_user: Option<String>,
    /// The password of --etcd-user
    #[arg(long, env = "TRACKYARD_ETCD_PASSWORD", requires = "etcd_user", hide_env_values = true)]
    #[arg(value_name = "PASSWORD")]
    pub etcd_password: Option<String>,
    /// The folder of certificates that `trackyard certs` wrote
    ///
    /// If its files are replaced, new connections use the new ones.
    #[arg(long, env = "TRACKYARD_TLS_DIR", value_name = "DIR")]
    pub tls_dir: PathBuf,
    /// The cluster's name, which lets several clusters share one etcd
    #[arg(long, env = "TRACKYARD_CLUSTER", value_name = "NAME", default_value = "default")]
    pub cluster: String,
    /// How long the node may take after SIGTERM to finish its requests or hand over its shards
    /// [default: 25, but an expert node stays while other nodes load its shards]
    #[arg(long, env = "TRACKYARD_DRAIN_LIMIT", value_name = "SECONDS")]
    pub drain_limit: Option<u32>,
    /// Drain and exit after this time
    ///
    /// The node adds up to a quarter more, so that nodes do not all exit at once.
    #[arg(long, env = "TRACKYARD_RETIRE_AFTER", value_name = "SECONDS")]
    pub retire_after: Option<NonZeroU32>,
    /// The size of the UDP send and receive buffers to ask the system for
    #[arg(long, env = "TRACKYARD_UDP_BUFFER", default_value = "4MiB", value_parser = buffer_size)]
    #[arg(value_name = "SIZE")]
    pub udp_buffer: usize,
}

#[derive(Args)]
pub struct Addresses {
    /// The UDP address for other nodes' traffic
    ///
    /// Port 0 picks a free port.
    #[arg(long, env = "TRACKYARD_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    pub listen: SocketAddr,
    /// The host[:port] that other nodes dial [default: --listen]
    #[arg(long, env = "TRACKYARD_ADVERTISE", value_name = "HOST")]
    pub advertise: Option<String>,
    /// The port for health and metrics; 0 picks one
    ///
    /// The port is opened on the address of --listen.
    #[arg(long, env = "TRACKYARD_METRICS_PORT", value_name = "PORT", default_value = "0")]
    pub metrics_port: u16,
    /// The name of the machine that the node runs on [default: its host name]
    ///
    /// The replicas of a shard go to different machines where possible.
    #[arg(long, env = "TRACKYARD_MACHINE", value_name = "NAME")]
    pub machine: Option<String>,
    /// The node's availability zone
    ///
    /// The replicas of a shard go to different zones where possible.
    #[arg(long, env = "TRACKYARD_ZONE")]
    pub zone: Option<String>,
    /// Mark the node as a spot machine, which may vanish
    ///
    /// All preemptible nodes may vanish at once, so each shard keeps a replica on another kind of
    /// node.
    #[arg(long, env = "TRACKYARD_PREEMPTIBLE", value_parser = BoolishValueParser::new())]
    pub preemptible: bool,
}

#[derive(Args, Clone)]
pub struct Compute {
    /// The device to compute on: cpu, cuda or cuda:N
    #[arg(long, env = "TRACKYARD_DEVICE", default_value = "cpu")]
    pub device: DeviceName,
    /// The number of compute threads [default: all cores]
    ///
    /// In a container, the default is the container's CPU limit.
    #[arg(long, env = "TRACKYARD_THREADS", value_name = "N")]
    pub threads: Option<NonZeroU16>,
    /// The CPU instruction set: avx512, avx2, neon or scalar [default: the fastest present]
    ///
    /// All of them give the same results, bit for bit.
    #[arg(long, env = "TRACKYARD_ISA")]
    pub isa: Option<Isa>,
    /// The memory to use, such as 8GiB [default: 80% of available]
    ///
    /// It is memory of --device, and covers weights, caches, adapters and grammars.
    #[arg(long, env = "TRACKYARD_MEMORY", value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// The part of --memory that is reserved for LoRA adapters
    ///
    /// On a track, the default is an eighth of what the weights leave. On an expert node it is a
    /// sixteenth of the memory, or nothing if --memory is given.
    #[arg(long, env = "TRACKYARD_ADAPTER_MEMORY", value_name = "SIZE")]
    pub adapter_memory: Option<ByteSize>,
    /// Export a metric series for each shard only if the model has at most this many shards
    #[arg(long, env = "TRACKYARD_SHARD_SERIES", default_value_t = Metrics::SHARD_SERIES)]
    #[arg(value_name = "N")]
    pub shard_series: usize,
    /// The folder for compiled GPU kernels [default: ~/.cache/trackyard/kernels]
    #[arg(long, env = "TRACKYARD_KERNEL_CACHE", value_name = "DIR")]
    pub kernel_cache: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ReplicaChoice {
    /// Weigh the expert nodes' load and the bytes through the track's link
    Time,
    /// Weigh only the expert nodes' load
    Load,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SharePrefixes {
    /// As soon as they are computed, so that they survive a crash
    Ahead,
    /// When a request arrives for them, and when a track drains
    OnDemand,
    /// Never, so that each track computes what it lacks
    Never,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum StreamExperts {
    /// When the copy takes less time than the host would for the expert's tokens
    Auto,
    /// For every token, which is slow and serves only for checks
    Always,
    /// Never, so that the host runs all experts that are not cached
    Never,
}

#[derive(Args, Clone)]
pub struct Scheduling {
    /// The part of --memory that holds the KV cache [default: all that weights, adapters and
    /// grammars leave]
    #[arg(long, env = "TRACKYARD_KV_CACHE", value_name = "SIZE")]
    pub kv_cache: Option<ByteSize>,
    /// The format of cached keys and values: f16 or q8
    ///
    /// q8 takes about half the memory, and is faster on long contexts. It runs only on a CPU, and
    /// changes answers slightly, so all tracks of a cluster need the same format.
    #[arg(long, env = "TRACKYARD_KV_FORMAT", value_name = "FORMAT", default_value = "f16")]
    pub kv_format: KvFormat,
    /// The memory for compiled schemas, regexes and tools [default: 1GiB, or an eighth of what the
    /// weights leave if that is less]
    ///
    /// On a CPU, it is part of --memory.
    #[arg(long, env = "TRACKYARD_GRAMMAR_MEMORY", value_name = "SIZE")]
    pub grammar_memory: Option<ByteSize>,
    /// The host memory for the prefix cache; 0 turns it off [default: a quarter of what is
    /// available]
    #[arg(long, env = "TRACKYARD_PREFIX_CACHE", value_name = "SIZE")]
    pub prefix_cache: Option<ByteSize>,
    /// Also keep cached prefixes in this folder, across restarts
    ///
    /// Its files reveal the prompts to whoever can read them.
    #[arg(long, env = "TRACKYARD_PREFIX_DIR", value_name = "DIR")]
    pub prefix_dir: Option<PathBuf>,
    /// The size limit of --prefix-dir for each track [default: half of the space that its disk
    /// would have without it]
    #[arg(long, env = "TRACKYARD_PREFIX_DIR_SIZE", value_name = "SIZE", value_parser = positive_size)]
    pub prefix_dir_size: Option<ByteSize>,
    /// When cached prefixes travel between tracks
    #[arg(long, env = "TRACKYARD_SHARE_PREFIXES", value_name = "WHEN", default_value = "ahead")]
    pub share_prefixes: SharePrefixes,
    /// The most of --memory that copies of hot experts may take; 0 turns that off [default: on a
    /// GPU, all that the KV cache does not use]
    ///
    /// The KV cache takes this memory back when it needs it.
    #[arg(long, env = "TRACKYARD_EXPERT_CACHE", value_name = "SIZE")]
    pub expert_cache: Option<ByteSize>,
    /// When an expert in host memory is copied to the GPU for one chunk of a prompt
    #[arg(long, env = "TRACKYARD_STREAM_EXPERTS", value_name = "WHEN", default_value = "auto")]
    pub stream_experts: StreamExperts,
    /// The most prompt tokens that one step prefills [default: 512, or 2048 less --max-running if a
    /// token chooses at most a sixteenth of the experts]
    #[arg(long, env = "TRACKYARD_CHUNK_TOKENS", value_name = "N")]
    #[arg(value_parser = tokens::<NonZeroU16>(1..=u16::MAX.into()))]
    pub chunk_tokens: Option<NonZeroU16>,
    /// How many milliseconds prefill may delay the streams that are decoding
    ///
    /// A higher limit makes a slow cluster prefill faster.
    #[arg(long, env = "TRACKYARD_PAUSE_LIMIT_MS", value_name = "MS", default_value = "1000")]
    pub pause_limit_ms: NonZeroU32,
    /// The most draft tokens per sequence and step in speculative decoding; 0 turns it off
    #[arg(long, env = "TRACKYARD_DRAFT_TOKENS", value_name = "N", default_value = "8")]
    pub draft_tokens: u8,
    /// The number of micro-batches that a step is split into when the experts are remote [default:
    /// chosen for each step]
    #[arg(long = "lanes", env = "TRACKYARD_LANES", value_name = "N")]
    #[arg(value_parser = value_parser!(u8).range(1..=trackyard_placement::MAX_MICRO_BATCHES as i64))]
    pub micro_batches: Option<u8>,
    /// How a track chooses among the replicas of a shard
    #[arg(long, env = "TRACKYARD_REPLICA_CHOICE", value_name = "RULE", default_value = "time")]
    pub replica_choice: ReplicaChoice,
    /// The most sequences that run in one step
    #[arg(long, env = "TRACKYARD_MAX_RUNNING", value_name = "N", default_value_t = MAX_RUNNING)]
    pub max_running: NonZeroU16,
    /// The most sequences that wait in the queue; further requests get a 429
    #[arg(long, env = "TRACKYARD_MAX_WAITING", value_name = "N", default_value = "256")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    pub max_waiting: u16,
    /// How long a step waits for a shard that has no live replica
    ///
    /// The wait starts again whenever loading makes progress.
    #[arg(long, env = "TRACKYARD_EXPERT_WAIT", value_name = "SECONDS", default_value = "15")]
    pub expert_wait: u16,
}

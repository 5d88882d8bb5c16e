//! The flags of `trackyard plan`.

use std::num::NonZeroU8;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use trackyard_engine::GRAMMAR_BYTES;
use trackyard_kernels::KvFormat;
use trackyard_model::Weights;

use super::named::parse_named;
use super::sizes::{positive_size, tokens};

fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (1e-6..=1e12).contains(number));
    number.ok_or("expected a positive number".into())
}

#[derive(Args)]
pub struct Plan {
    /// The model's Hugging Face id, folder, config.json or GGUF file
    ///
    /// Of a GGUF model, such as OWNER/REPOSITORY:Q4_K_M, only the header is read.
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: String,
    /// One of bf16, q8, q4, q4_mix, astc, palette or stored [default: stored, or q8]
    ///
    /// A model in GGUF, INT4, INT8 or NVFP4 defaults to stored, which keeps its quantized values.
    /// Any other format rounds them again. Floats default to q8, and a compressed model to the
    /// format that it was compressed to.
    #[arg(long, env = "TRACKYARD_WEIGHTS", value_name = "FORMAT")]
    pub weights: Option<Weights>,
    /// The format of cached keys and values: f16 or q8
    #[arg(long, env = "TRACKYARD_KV_FORMAT", value_name = "FORMAT", default_value = "f16")]
    pub kv_format: KvFormat,
    /// The number of copies of each shard
    #[arg(long, env = "TRACKYARD_REPLICAS", value_name = "N", default_value = "2")]
    pub replicas: NonZeroU8,
    /// The number of track nodes in a group
    #[arg(long, env = "TRACKYARD_TRACKS", value_name = "N", default_value = "1")]
    pub tracks: NonZeroU8,
    /// An expert node's memory, or each machine's: 128GiB,64GiB
    ///
    /// Several sizes describe the machines of `serve --invite` and `join`. The first is the track.
    #[arg(long, env = "TRACKYARD_MEMORY", value_name = "SIZE", value_parser = positive_size)]
    #[arg(default_value = "64GB", value_delimiter = ',')]
    pub memory: Vec<ByteSize>,
    /// A LoRA adapter that the cluster is to hold, in a folder or on the hub
    #[arg(long, env = "TRACKYARD_ADAPTER", value_name = "NAME=PATH", value_parser = parse_named)]
    pub adapter: Vec<(String, String)>,
    /// The least memory that each node keeps for adapters
    #[arg(long, env = "TRACKYARD_ADAPTER_MEMORY", value_name = "SIZE", default_value = "0")]
    pub adapter_memory: ByteSize,
    /// A track node's memory for grammars
    #[arg(long, env = "TRACKYARD_GRAMMAR_MEMORY", value_name = "SIZE")]
    #[arg(default_value_t = ByteSize(GRAMMAR_BYTES))]
    pub grammar_memory: ByteSize,
    /// The number of expert nodes [default: the fewest that hold the replicas]
    #[arg(long, env = "TRACKYARD_NODES", value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub nodes: Option<u16>,
    /// The GB/s at which an expert node reads weights, as `trackyard doctor` measures them
    #[arg(long, env = "TRACKYARD_BANDWIDTH", value_name = "GB")]
    #[arg(default_value = "100", value_parser = positive)]
    pub bandwidth: f64,
    /// An expert node's 10^9 operations per second, as `trackyard doctor` measures them
    #[arg(long, env = "TRACKYARD_GOPS", default_value = "4000", value_parser = positive)]
    pub gops: f64,
    /// The GB/s at which a track node reads weights [default: --bandwidth]
    #[arg(long, env = "TRACKYARD_TRACK_BANDWIDTH", value_name = "GB", value_parser = positive)]
    pub track_bandwidth: Option<f64>,
    /// A track node's 10^9 operations per second [default: --gops]
    #[arg(long, env = "TRACKYARD_TRACK_GOPS", value_name = "GOPS", value_parser = positive)]
    pub track_gops: Option<f64>,
    /// Also predict one machine with a GPU of this size, such as 24GiB
    ///
    /// --bandwidth and --gops then also describe the machine's CPUs.
    #[arg(long, env = "TRACKYARD_GPU_MEMORY", value_name = "SIZE", value_parser = positive_size)]
    pub gpu_memory: Option<ByteSize>,
    /// The GB/s at which that GPU reads weights, as `trackyard doctor --device cuda` measures them
    #[arg(long, env = "TRACKYARD_GPU_BANDWIDTH", value_name = "GB")]
    #[arg(default_value = "600", value_parser = positive)]
    pub gpu_bandwidth: f64,
    /// That GPU's 10^9 operations per second
    #[arg(long, env = "TRACKYARD_GPU_GOPS", value_name = "GOPS")]
    #[arg(default_value = "80000", value_parser = positive)]
    pub gpu_gops: f64,
    /// The GB/s at which experts are streamed to that GPU, as `serve` logs them
    #[arg(long, env = "TRACKYARD_PCIE", value_name = "GB", default_value = "20", value_parser = positive)]
    pub pcie: f64,
    /// The speed of a track node's link, in Gbit/s
    #[arg(long, env = "TRACKYARD_LINK", value_name = "GBITS")]
    #[arg(default_value = "10", value_parser = positive)]
    pub link: f64,
    /// The microseconds that a small call and its reply take, with wake-ups
    #[arg(long, env = "TRACKYARD_ROUND_TRIP", value_name = "MICROSECONDS")]
    #[arg(default_value = "300", value_parser = positive)]
    pub round_trip: f64,
    /// The number of sequences that decode together
    #[arg(long, env = "TRACKYARD_STREAMS", value_name = "N", default_value = "16")]
    #[arg(value_parser = value_parser!(u16).range(1..=2048))]
    pub streams: u16,
    /// The number of tokens that each sequence has so far, such as 32k
    #[arg(long, env = "TRACKYARD_CONTEXT", value_name = "N", default_value = "1024")]
    #[arg(value_parser = tokens::<u32>(0..=1 << 24))]
    pub context: u32,
    /// Print JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

//! The flags of `status`, `chat`, `doctor` and `bench`.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use trackyard_model::Weights;

use super::device::DeviceName;
use super::groups::{Compute, Scheduling};
use super::sizes::tokens;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub server: Server,
    /// Print the JSON that GET /v1/cluster returns
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    pub server: Server,
    /// The system prompt
    #[arg(long, env = "TRACKYARD_SYSTEM", value_name = "TEXT")]
    pub system: Option<String>,
    /// An image or a PDF to send with the first question
    ///
    /// Repeat the flag for several files.
    #[arg(long, env = "TRACKYARD_ATTACH", value_name = "FILE")]
    pub attach: Vec<PathBuf>,
    /// The sampling temperature; 0 is greedy [default: the checkpoint's]
    #[arg(long, env = "TRACKYARD_TEMPERATURE", value_name = "T")]
    pub temperature: Option<f64>,
    /// The most tokens in an answer
    #[arg(long, env = "TRACKYARD_MAX_TOKENS", value_name = "N")]
    #[arg(value_parser = tokens::<u32>(0..=u32::MAX))]
    pub max_tokens: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DoctorPart {
    /// Check the kernels' results
    Checks,
    /// Time the kernels
    Speed,
    /// Time the fastest loop that reads the host's memory
    Memory,
    /// Time only the 4-bit experts of one token
    Experts,
}

#[derive(Args)]
pub struct Doctor {
    /// The router of a cluster to measure, instead of this machine
    #[arg(long, env = "TRACKYARD_URL")]
    url: Option<String>,
    /// The router's API key
    #[arg(long, env = "TRACKYARD_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Run only one part
    #[arg(long, env = "TRACKYARD_ONLY", value_name = "PART")]
    pub only: Option<DoctorPart>,
    /// A config.json or a GGUF file whose shape is timed [default: Qwen3-30B-A3B]
    #[arg(long, env = "TRACKYARD_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The number of tokens in the timed prefill
    #[arg(long, env = "TRACKYARD_PROMPT_TOKENS", value_name = "N", default_value = "512")]
    #[arg(value_parser = tokens::<u16>(1..=8192))]
    pub prompt_tokens: u16,
    /// Print the result as JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub compute: Compute,
}

impl Doctor {
    /// Returns the router whose cluster is to be measured, or `None` to check this machine.
    /// `--only` means this machine, even where `TRACKYARD_URL` is set for other commands.
    pub fn cluster(&self) -> Option<Server> {
        let url = self.url.clone().filter(|_| self.only.is_none())?;
        Some(Server { url, api_key: self.api_key.clone() })
    }
}

fn skew(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (0.0..=100.0).contains(factor))
        .ok_or("expected a number from 0 to 100")
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub server: Server,
    /// The number of tokens in each prompt
    #[arg(long, env = "TRACKYARD_PROMPT_TOKENS", value_name = "N", default_value = "512")]
    #[arg(value_parser = tokens::<u32>(1..=1 << 19))]
    pub prompt_tokens: u32,
    /// The number of tokens in each answer
    #[arg(long, env = "TRACKYARD_OUTPUT_TOKENS", value_name = "N", default_value = "128")]
    #[arg(value_parser = tokens::<NonZeroU32>(1..=u32::MAX))]
    pub output_tokens: NonZeroU32,
    /// The number of concurrent requests
    #[arg(long, visible_alias = "concurrency", env = "TRACKYARD_STREAMS", default_value = "1")]
    #[arg(value_name = "N")]
    pub streams: NonZeroU16,
    /// The number of requests in each stream
    ///
    /// With --config, it is the number of runs, of which the median is reported.
    #[arg(long, env = "TRACKYARD_ROUNDS", value_name = "N", default_value = "3")]
    pub rounds: NonZeroU16,
    /// Print the result as JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    /// A config.json, a GGUF file or a folder, to time with random weights
    ///
    /// The model then runs in this process, and no server is used.
    #[arg(long, env = "TRACKYARD_CONFIG", value_name = "PATH")]
    pub config: Option<PathBuf>,
    /// Time --config with 1, 2, 4 and so on threads, up to --threads
    #[arg(long, env = "TRACKYARD_SCALING", value_parser = BoolishValueParser::new())]
    #[arg(requires = "config")]
    pub scaling: bool,
    /// How unevenly the random gates of --config choose experts; 1 is about as uneven as Granite
    #[arg(long, env = "TRACKYARD_SKEW", value_name = "FACTOR", default_value = "0", value_parser = skew)]
    pub skew: f32,
    /// One of bf16, q8, q4, q4_mix, astc, palette or stored [default: stored, or q8]
    ///
    /// A model in GGUF, INT4, INT8 or NVFP4 defaults to stored, which keeps its quantized values.
    /// Any other format rounds them again. Floats default to q8, and a compressed model to the
    /// format that it was compressed to.
    #[arg(long, env = "TRACKYARD_WEIGHTS", value_name = "FORMAT")]
    pub weights: Option<Weights>,
    /// The experts' device [default: --device, or cpu if they do not fit]
    #[arg(long, env = "TRACKYARD_EXPERT_DEVICE", value_name = "DEVICE")]
    pub expert_device: Option<DeviceName>,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
}

#[derive(Args, Clone)]
pub struct Server {
    /// The router's URL
    #[arg(long, env = "TRACKYARD_URL", default_value = "http://127.0.0.1:8000")]
    pub url: String,
    /// The router's API key
    #[arg(long, env = "TRACKYARD_API_KEY", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
}

impl Server {
    /// Returns the router's URL with a scheme and without `/v1`, since people paste the base URL of
    /// their OpenAI client or leave out the scheme.
    pub fn base(&self) -> String {
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        if base.contains("://") { base.into() } else { format!("http://{base}") }
    }
}

//! The commands that ask, check or measure.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum, value_parser};
use trackyard_model::Weights;

use super::{Compute, Scheduling};
use crate::devices::DeviceName;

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
    /// An image or a PDF that goes with the first question; repeat this for several
    #[arg(long, env = "TRACKYARD_ATTACH", value_name = "FILE")]
    pub attach: Vec<PathBuf>,
    /// 0 always takes the likeliest token [default: the checkpoint's]
    #[arg(long, env = "TRACKYARD_TEMPERATURE")]
    pub temperature: Option<f64>,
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
    /// A router: measure its cluster's links and hosts, instead of this machine
    #[arg(long, env = "TRACKYARD_URL")]
    url: Option<String>,
    /// That router's API key
    #[arg(long, env = "TRACKYARD_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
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

impl Doctor {
    /// `--only` asks for this machine, even where `TRACKYARD_URL` is set for other commands.
    pub fn cluster(&self) -> Option<Server> {
        let url = self.url.clone().filter(|_| self.only.is_none())?;
        Some(Server { url, api_key: self.api_key.clone() })
    }
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub server: Server,
    /// Of each request
    #[arg(long, env = "TRACKYARD_PROMPT_TOKENS", default_value = "512")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 19))]
    pub prompt_tokens: u32,
    /// Of each request
    #[arg(long, env = "TRACKYARD_OUTPUT_TOKENS", default_value = "128")]
    pub output_tokens: NonZeroU32,
    /// Requests at once
    #[arg(long, visible_alias = "concurrency", env = "TRACKYARD_STREAMS", default_value = "1")]
    pub streams: NonZeroU16,
    /// Requests of each stream; with --config, runs to take the median of
    #[arg(long, env = "TRACKYARD_ROUNDS", default_value = "3")]
    pub rounds: NonZeroU16,
    /// Print JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    /// A model's config.json or its folder, to time with random weights instead of a server
    #[arg(long, env = "TRACKYARD_CONFIG", help_heading = "Without a server")]
    pub config: Option<PathBuf>,
    /// bf16, q8, q4, astc or palette [default: q8, or what the model is compressed to]
    #[arg(long, env = "TRACKYARD_WEIGHTS", help_heading = "Without a server")]
    pub weights: Option<Weights>,
    /// What the experts compute on [default: --device]
    #[arg(long, env = "TRACKYARD_EXPERT_DEVICE", help_heading = "Without a server")]
    pub expert_device: Option<DeviceName>,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
}

#[derive(Args, Clone)]
pub struct Server {
    /// The router
    #[arg(long, env = "TRACKYARD_URL", default_value = "http://127.0.0.1:8000")]
    pub url: String,
    /// The router's API key
    #[arg(long, env = "TRACKYARD_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
}

impl Server {
    /// People paste the base URL of their OpenAI client, or leave out the scheme.
    pub fn base(&self) -> String {
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        if base.contains("://") { base.into() } else { format!("http://{base}") }
    }
}

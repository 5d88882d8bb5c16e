//! The flags of `eval`.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgGroup, Args, value_parser};
use trackyard_model::Weights;

use super::{Compute, Scheduling};

#[derive(Args)]
#[command(group(ArgGroup::new("subject").args(["url", "model"]).multiple(true).required(true)))]
#[command(group(ArgGroup::new("work").args(["text", "gsm8k", "mgsm", "mmlu", "retrieval"]).multiple(true).required(true)))]
pub struct Eval {
    /// An OpenAI-compatible API to measure
    #[arg(long, env = "TRACKYARD_URL")]
    pub url: Option<String>,
    /// Its bearer token
    #[arg(long, env = "TRACKYARD_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// A hub id or a folder to run here; with --url, the model's name [default: the first listed]
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: Option<String>,
    /// bf16, q8 or q4 [default: q8, or what the model is compressed to]
    #[arg(long, env = "TRACKYARD_WEIGHTS")]
    pub weights: Option<Weights>,
    /// Print JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub reference: Reference,
    #[command(flatten)]
    pub tasks: Tasks,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub scheduling: Scheduling,
}

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "What to compare with")]
pub struct Reference {
    /// A hub id, a folder, or a URL with http:// or https://
    #[arg(long, env = "TRACKYARD_REFERENCE")]
    pub reference: Option<String>,
    /// [default: bf16, or what it is compressed to]
    #[arg(long, env = "TRACKYARD_REFERENCE_WEIGHTS", requires = "reference")]
    pub reference_weights: Option<Weights>,
    /// The model's name at that URL [default: the first listed]
    #[arg(long, env = "TRACKYARD_REFERENCE_MODEL", requires = "reference")]
    pub reference_model: Option<String>,
    /// That URL's bearer token
    #[arg(long, env = "TRACKYARD_REFERENCE_KEY", hide_env_values = true, requires = "reference")]
    pub reference_key: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "What to measure")]
pub struct Tasks {
    /// A text, for perplexity, and for KL and top-token agreement with the reference
    #[arg(long, env = "TRACKYARD_TEXT", value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// The most chunks to take from its start; the second half of each is scored
    #[arg(long, env = "TRACKYARD_CHUNKS", default_value = "8")]
    pub chunks: NonZeroUsize,
    /// Tokens in each of them
    #[arg(long, env = "TRACKYARD_CHUNK_LENGTH", default_value = "512")]
    #[arg(value_parser = value_parser!(u16).range(4..=8192))]
    pub chunk_length: u16,
    /// The alternatives to ask a URL for, over which KL is then taken
    #[arg(long, env = "TRACKYARD_TOP_LOGPROBS", default_value = "20")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub top_logprobs: u8,
    /// JSON lines with a question and an answer
    #[arg(long, env = "TRACKYARD_GSM8K", value_name = "FILE", num_args = 1..)]
    pub gsm8k: Vec<PathBuf>,
    /// Rows of a question and a number
    #[arg(long, env = "TRACKYARD_MGSM", value_name = "FILE", num_args = 1..)]
    pub mgsm: Vec<PathBuf>,
    /// Rows of a question, four choices and a letter; or a folder of such .csv files
    #[arg(long, env = "TRACKYARD_MMLU", value_name = "PATH", num_args = 1..)]
    pub mmlu: Vec<PathBuf>,
    /// A text to hide numbers in
    #[arg(long, env = "TRACKYARD_RETRIEVAL", value_name = "FILE")]
    pub retrieval: Option<PathBuf>,
    /// About how long those prompts are, separated by commas
    #[arg(long, env = "TRACKYARD_RETRIEVAL_TOKENS", default_value = "4096", value_delimiter = ',')]
    pub retrieval_tokens: Vec<NonZeroU32>,
    /// Problems for each task [default: all, and 20 for retrieval]
    #[arg(long, env = "TRACKYARD_LIMIT")]
    pub limit: Option<NonZeroU16>,
    /// The longest answer
    #[arg(long, env = "TRACKYARD_MAX_TOKENS", default_value = "512")]
    pub max_tokens: NonZeroU32,
    /// Requests at once
    #[arg(long, visible_alias = "concurrency", env = "TRACKYARD_STREAMS", default_value = "32")]
    pub streams: NonZeroU16,
}

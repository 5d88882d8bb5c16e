//! The flags of `eval`.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgGroup, Args, value_parser};
use trackyard_model::Weights;

use super::groups::{Compute, Scheduling};

/// The flags that each name a task. `eval` needs at least one of them.
const TASK_FLAGS: [&str; 5] = ["text", "gsm8k", "mgsm", "mmlu", "retrieval"];
use super::sizes::tokens;

#[derive(Args)]
#[command(group(ArgGroup::new("subject").args(["url", "model"]).multiple(true).required(true)))]
#[command(group(ArgGroup::new("work").args(TASK_FLAGS).multiple(true).required(true)))]
#[command(override_usage = "trackyard eval [OPTIONS] <--model <MODEL>|--url <URL>> <TASKS>...")]
pub struct Eval {
    /// An OpenAI-compatible API to measure
    #[arg(long, env = "TRACKYARD_URL")]
    pub url: Option<String>,
    /// The API key for --url
    #[arg(long, env = "TRACKYARD_API_KEY", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// A Hugging Face id, a folder or a GGUF file to run in this process
    ///
    /// With --url, it is the model's name there, and defaults to the first one listed.
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: Option<String>,
    /// One of bf16, q8, q4, q4_mix or stored [default: stored, or q8]
    ///
    /// A model in GGUF, INT4, INT8 or NVFP4 defaults to stored, which keeps its quantized values.
    /// Any other format rounds them again. Floats default to q8, and a compressed model to the
    /// format that it was compressed to.
    #[arg(long, env = "TRACKYARD_WEIGHTS", value_name = "FORMAT")]
    pub weights: Option<Weights>,
    /// Print the result as JSON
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
pub struct Reference {
    /// The model to compare with: a hub id, a folder, a GGUF file or a URL
    ///
    /// A URL must start with http:// or https://.
    #[arg(long, env = "TRACKYARD_REFERENCE", value_name = "MODEL")]
    pub reference: Option<String>,
    /// The weight format of a local reference [default: bf16, or what it is quantized to]
    #[arg(
        long,
        env = "TRACKYARD_REFERENCE_WEIGHTS",
        value_name = "FORMAT",
        requires = "reference"
    )]
    pub reference_weights: Option<Weights>,
    /// The model's name at the reference's URL [default: the first listed]
    #[arg(long, env = "TRACKYARD_REFERENCE_MODEL", value_name = "NAME", requires = "reference")]
    pub reference_model: Option<String>,
    /// The API key for the reference's URL
    #[arg(long, env = "TRACKYARD_REFERENCE_KEY", hide_env_values = true, requires = "reference")]
    #[arg(value_name = "KEY")]
    pub reference_key: Option<String>,
}

#[derive(Args)]
pub struct Tasks {
    /// A text to measure perplexity on
    ///
    /// With --reference, KL divergence and agreement on the top token are measured too.
    #[arg(long, env = "TRACKYARD_TEXT", value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// The most chunks to take from the start of --text; the second half of each is scored
    #[arg(long, env = "TRACKYARD_CHUNKS", value_name = "N", default_value = "8")]
    pub chunks: NonZeroUsize,
    /// The number of tokens in each chunk of --text
    #[arg(long, env = "TRACKYARD_CHUNK_LENGTH", value_name = "N", default_value = "512")]
    #[arg(value_parser = tokens::<u16>(4..=8192))]
    pub chunk_length: u16,
    /// The number of top logprobs to request from a URL; KL divergence is taken over these
    #[arg(long, env = "TRACKYARD_TOP_LOGPROBS", value_name = "N", default_value = "20")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub top_logprobs: u8,
    /// GSM8K problems: JSON lines with a question and an answer
    #[arg(long, env = "TRACKYARD_GSM8K", value_name = "FILE", num_args = 1..)]
    pub gsm8k: Vec<PathBuf>,
    /// MGSM problems: rows of a question and a number
    #[arg(long, env = "TRACKYARD_MGSM", value_name = "FILE", num_args = 1..)]
    pub mgsm: Vec<PathBuf>,
    /// MMLU problems: rows of a question, four choices and a letter
    ///
    /// PATH may also be a folder of such .csv files.
    #[arg(long, env = "TRACKYARD_MMLU", value_name = "PATH", num_args = 1..)]
    pub mmlu: Vec<PathBuf>,
    /// A text in which to hide numbers for the model to find
    #[arg(long, env = "TRACKYARD_RETRIEVAL", value_name = "FILE")]
    pub retrieval: Option<PathBuf>,
    /// The approximate lengths of the retrieval prompts in tokens, separated by commas
    #[arg(long, env = "TRACKYARD_RETRIEVAL_TOKENS", default_value = "4096", value_delimiter = ',')]
    #[arg(value_name = "LENGTHS")]
    #[arg(value_parser = tokens::<NonZeroU32>(1..=u32::MAX))]
    pub retrieval_tokens: Vec<NonZeroU32>,
    /// The number of problems per task [default: all; 20 for retrieval]
    #[arg(long, env = "TRACKYARD_LIMIT", value_name = "N")]
    pub limit: Option<NonZeroU16>,
    /// The most tokens in an answer
    #[arg(long, env = "TRACKYARD_MAX_TOKENS", value_name = "N", default_value = "512")]
    #[arg(value_parser = tokens::<NonZeroU32>(1..=u32::MAX))]
    pub max_tokens: NonZeroU32,
    /// The number of concurrent requests
    #[arg(long, visible_alias = "concurrency", env = "TRACKYARD_STREAMS", default_value = "32")]
    #[arg(value_name = "N")]
    pub streams: NonZeroU16,
}

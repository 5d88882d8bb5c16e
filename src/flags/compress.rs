//! The flags of `trackyard compress`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use trackyard_model::{MAX_RECOVERY_RANK, Weights};

use super::sizes::tokens;

#[derive(Args)]
pub struct Compress {
    /// The model's Hugging Face id or folder
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: String,
    /// The branch, tag or commit on the hub [default: main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// The format to write
    ///
    /// It applies to the experts and the dense feed-forward layers. Other matrices become q8.
    #[arg(long, env = "TRACKYARD_FORMAT")]
    #[arg(value_parser = PossibleValuesParser::new(["q8", "q4", "astc", "palette"]).try_map(|it| it.parse::<Weights>()))]
    pub format: Weights,
    /// The folder to write to, which must be new or empty
    ///
    /// Giving the folder of an interrupted run of the same command resumes that run.
    #[arg(long, env = "TRACKYARD_OUT", value_name = "DIR")]
    pub out: PathBuf,
    /// The bits per weight for --format palette [default: 3.5]
    ///
    /// It is an upper bound on the mean over experts and dense feed-forward layers, with all
    /// overhead included.
    #[arg(long, env = "TRACKYARD_BITS")]
    pub bits: Option<f64>,
    /// A text file like the text that the model will see
    #[arg(long, env = "TRACKYARD_CALIBRATION", value_name = "TEXT")]
    pub calibration: Option<PathBuf>,
    /// The most tokens to sample from --calibration
    #[arg(long, env = "TRACKYARD_CALIBRATION_TOKENS", value_name = "N", default_value = "16384")]
    #[arg(value_parser = tokens::<u32>(2..=1 << 22))]
    pub calibration_tokens: u32,
    /// The rank of the low-rank adapters that correct part of the quantization error
    #[arg(long, env = "TRACKYARD_RECOVERY_RANK", value_name = "RANK", default_value = "0")]
    #[arg(value_parser = value_parser!(u16).range(..=MAX_RECOVERY_RANK as i64))]
    pub recovery_rank: u16,
    /// The number of compute threads [default: all cores]
    ///
    /// In a container, the default is the container's CPU limit.
    #[arg(long, env = "TRACKYARD_THREADS", value_name = "N")]
    pub threads: Option<NonZeroU16>,
    /// Print the result as JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

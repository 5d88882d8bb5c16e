//! `trackyard compress`

use std::io::{Write, stdout};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use trackyard_api::TextModel;
use trackyard_compress::{Recipe, Report, Size, Source, compress, excerpts};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_model::{Checkpoint, Fetch, MAX_RECOVERY_RANK, Weights};

use crate::devices::threads;
use crate::table::table;

const DEFAULT_BITS: f64 = 3.5;

#[derive(Args)]
pub struct Flags {
    /// The model's Hugging Face id or folder
    #[arg(long, env = "TRACKYARD_MODEL")]
    model: String,
    /// The branch, tag or commit on the hub [default: main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    revision: Option<String>,
    /// The format to write
    ///
    /// It applies to the experts and the dense feed-forward layers. Other matrices become q8.
    #[arg(long, env = "TRACKYARD_FORMAT")]
    #[arg(value_parser = PossibleValuesParser::new(["q8", "q4", "astc", "palette"]).try_map(|it| it.parse::<Weights>()))]
    format: Weights,
    /// The folder to write to, which must be new or empty
    ///
    /// Giving the folder of an interrupted run of the same command resumes that run.
    #[arg(long, env = "TRACKYARD_OUT", value_name = "DIR")]
    out: PathBuf,
    /// The bits per weight for --format palette [default: 3.5]
    ///
    /// It is an upper bound on the mean over experts and dense feed-forward layers, with all
    /// overhead included.
    #[arg(long, env = "TRACKYARD_BITS")]
    bits: Option<f64>,
    /// A text file like the text that the model will see
    #[arg(long, env = "TRACKYARD_CALIBRATION", value_name = "TEXT")]
    calibration: Option<PathBuf>,
    /// The most tokens to sample from --calibration
    #[arg(long, env = "TRACKYARD_CALIBRATION_TOKENS", value_name = "N", default_value = "16384")]
    #[arg(value_parser = value_parser!(u32).range(2..=1 << 22))]
    calibration_tokens: u32,
    /// The rank of the low-rank adapters that correct part of the quantization error
    #[arg(long, env = "TRACKYARD_RECOVERY_RANK", value_name = "RANK", default_value = "0")]
    #[arg(value_parser = value_parser!(u16).range(..=MAX_RECOVERY_RANK as i64))]
    recovery_rank: u16,
    /// The number of compute threads [default: all cores]
    ///
    /// In a container, the default is the container's CPU limit.
    #[arg(long, env = "TRACKYARD_THREADS", value_name = "N")]
    threads: Option<NonZeroU16>,
    /// Print the result as JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

fn describe(Report { feed_forward, whole, formats }: &Report) -> String {
    let share = |weights: u64| 100.0 * weights as f64 / feed_forward.weights as f64;
    let formats: Vec<_> =
        formats.iter().map(|(name, weights)| format!("{:.0}% {name}", share(*weights))).collect();
    let row = |(name, size, note): (&str, &Size, String)| {
        let [weights, bytes] =
            [size.weights, size.bytes].map(|count| format!("{:.1}", count as f64 / 1e6));
        [name.into(), weights, bytes, format!("{:.3}", size.bits_per_weight), note]
    };
    let rows =
        [("feed-forward", feed_forward, formats.join(", ")), ("whole files", whole, String::new())];
    table(["", "M WEIGHTS", "MB", "BITS PER WEIGHT", ""], rows.into_iter().map(row))
}

pub async fn run(flags: Flags) -> Result<()> {
    let Flags { format, bits, out, .. } = flags;
    ensure!(bits.is_none() || format == Weights::Palette, "--bits is only for --format palette");
    let recipe = Recipe {
        format,
        bits: bits.unwrap_or(DEFAULT_BITS),
        recovery_rank: flags.recovery_rank.into(),
    };
    ensure!(recipe.bits.is_finite(), "--bits must be a number");
    let text = flags.calibration.as_deref().map(trackyard_eval::read_text).transpose()?;

    let checkpoint = Checkpoint::find(&flags.model, flags.revision.as_deref(), None).await?;
    let (spec, mut calibration) = (&checkpoint.spec, Vec::new());
    let tokenizer = TextModel::load(checkpoint.text_files().await?, spec.vocab_size)?;
    if let Some(text) = text {
        let tokens = flags.calibration_tokens as usize;
        calibration =
            excerpts(&text, tokens, spec.context_tokens, |text| Ok(tokenizer.tokenize(text)?))
                .context("--calibration")?;
        tracing::info!(
            "calibrating with {} tokens",
            calibration.iter().map(Vec::len).sum::<usize>()
        );
    }
    let model = Arc::new(checkpoint.weights(Fetch::WholeFiles).await?);
    let source = Source {
        checkpoint: &checkpoint,
        model,
        text_files: checkpoint.text_file_names().await?,
        calibration,
    };
    let threads = threads(flags.threads);
    // Nothing else needs this thread.
    let report =
        compress(Cpu::new(Isa::fastest(), threads)?, threads.get(), &source, recipe, &out)?;
    let text = if flags.json { serde_json::to_string_pretty(&report)? } else { describe(&report) };
    Ok(writeln!(stdout(), "{text}")?)
}

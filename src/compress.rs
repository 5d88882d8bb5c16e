//! `trackyard compress` quantizes a checkpoint, and reports its sizes.

use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use trackyard_api::TextModel;
use trackyard_compress::{Recipe, Report, Size, Source, compress, excerpts};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_model::{Checkpoint, Fetch, Weights};

use crate::devices::threads;
use crate::flags::Compress;
use crate::table::table;

const DEFAULT_BITS: f64 = 3.5;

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

pub async fn run(flags: Compress) -> Result<()> {
    let Compress { format, bits, out, .. } = flags;
    ensure!(bits.is_none() || format == Weights::Palette, "--bits is only for --format palette");
    let recipe = Recipe {
        format,
        bits: bits.unwrap_or(DEFAULT_BITS),
        recovery_rank: flags.recovery_rank.into(),
    };
    ensure!(recipe.bits.is_finite(), "--bits must be a number");
    let text = flags.calibration.as_deref().map(trackyard_eval::read_text).transpose()?;

    let find = |weights| Checkpoint::find(&flags.model, flags.revision.as_deref(), weights);
    let mut checkpoint = find(None).await?;
    ensure!(
        !checkpoint.is_gguf(),
        "{} is a GGUF model, which serve opens as it is; compress needs the safetensors original",
        flags.model
    );
    if checkpoint.spec.weights == Weights::Stored {
        // Every matrix is about to be rounded again, so none may keep its stored format.
        checkpoint = find(Some(Weights::default())).await?;
    }
    let (spec, mut calibration) = (&checkpoint.spec, Vec::new());
    let folder = checkpoint.text_files().await?;
    let tokenizer = TextModel::load(folder.path(), spec.vocab_size)?;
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
    let source = Source { checkpoint: &checkpoint, model, text_files: folder.files(), calibration };
    let threads = threads(flags.threads);
    // Blocking the runtime is harmless, since nothing else runs on it.
    let report =
        compress(Cpu::new(Isa::fastest(), threads)?, threads.get(), &source, recipe, &out)?;
    let text = if flags.json { serde_json::to_string_pretty(&report)? } else { describe(&report) };
    Ok(writeln!(stdout(), "{text}")?)
}

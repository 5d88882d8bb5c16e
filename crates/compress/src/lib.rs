//! Rounds a checkpoint to fewer bits, one layer at a time. `docs/compression.md` has the method.

mod block;
mod files;
mod grid;
mod job;
mod linear;
mod palette;
mod progress;
mod rounding;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod widths;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};
use trackyard_engine::Layerwise;
use trackyard_kernels::WeightFormat;
use trackyard_kernels::cpu::Cpu;
use trackyard_model::{Checkpoint, Compression, Model, ModelSpec, Weights};

use self::files::Files;
use self::job::Job;
use self::progress::Progress;
pub use self::text::excerpts;
use self::widths::{stored_bytes, weights_of};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub format: Weights,
    /// For palettes: the most for each weight of the feed-forward layers, all told.
    pub bits: f64,
    pub recovery_rank: usize,
}

pub struct Source<'a> {
    pub checkpoint: &'a Checkpoint,
    /// In `q8`, which is exact enough to calibrate with.
    pub model: Arc<Model>,
    /// Each path, and its name in the result.
    pub text_files: Vec<(PathBuf, &'static str)>,
    /// May be empty.
    pub calibration: Vec<Vec<u32>>,
}

/// A count of weights, and the bytes that they take.
#[derive(Clone, Copy, Serialize)]
pub struct Size {
    pub weights: u64,
    pub bytes: u64,
    pub bits_per_weight: f64,
}

impl Size {
    fn new(weights: usize, bytes: usize) -> Self {
        let bits_per_weight = 8.0 * bytes as f64 / weights.max(1) as f64;
        Self { weights: weights as u64, bytes: bytes as u64, bits_per_weight }
    }
}

#[derive(Serialize)]
pub struct Report {
    /// With their scales, palettes and adapters.
    pub feed_forward: Size,
    /// The weights files, headers included.
    pub whole: Size,
    /// Of the feed-forward layers, the weights in each format.
    pub formats: BTreeMap<&'static str, u64>,
}

fn report(spec: &ModelSpec, files: &Files, bytes: usize) -> Report {
    let (mut formats, mut all) = (BTreeMap::new(), (0, 0));
    for mlp in spec.feed_forwards().flatten() {
        for (half, format) in mlp.halves().iter().zip(mlp.formats) {
            *formats.entry(format.name()).or_default() += weights_of(half) as u64;
            all = (all.0 + weights_of(half), all.1 + stored_bytes(half, format, mlp.recovery_rank));
        }
    }
    Report {
        feed_forward: Size::new(all.0, all.1),
        whole: Size::new(all.0 + files.other_weights(), bytes),
        formats,
    }
}

fn run(cpu: &Arc<Cpu>, source: &Source, recipe: Recipe, out: &Path) -> Result<Report> {
    let Source { checkpoint, model, calibration, .. } = source;
    ensure!(
        !model.spec.is_compressed(),
        "{} is compressed already; start from the original",
        checkpoint.source
    );
    ensure!(recipe.format != Weights::Bf16, "--format must be q8, q4, astc or palette");
    let keeps_mxfp4 = !recipe.format.feed_forward().has_row_scales()
        && model.spec.feed_forwards().flatten().any(|mlp| mlp.formats[0] == WeightFormat::Mxfp4);
    ensure!(
        !keeps_mxfp4 || recipe.recovery_rank == 0,
        "the experts stay MXFP4, and have no error for --recovery-rank"
    );
    let is_palette = recipe.format == Weights::Palette;
    if is_palette {
        widths::check_budget(&model.spec, recipe)?;
    }
    let mut job = Job::open(out, source, recipe)?;
    if is_palette && job.widths().is_empty() {
        job.set_widths(widths::choose(
            &model.spec,
            recipe,
            survey::importance(cpu, model, calibration)?,
        ))?;
    }
    let (mut compression, mut spec) =
        (Compression::new(recipe.format, recipe.recovery_rank), model.spec.clone());
    compression.widths = job.widths().into();
    compression.apply(&mut spec).map_err(Error::msg)?;

    let files = Files::new(model, &spec, out);
    let progress = Progress::new("compressing", files.names().len());
    files.write_others(&progress)?;
    if calibration.is_empty() || files.are_written() {
        (0..spec.feed_forwards().count())
            .try_for_each(|layer| files.write_layer(layer, &[], &progress))?;
    } else {
        let sequences: Vec<_> =
            calibration.iter().cloned().chain(text::openings(calibration)).collect();
        Layerwise::run(
            cpu,
            model,
            &sequences,
            Some(&mut |layer, seen| files.write_layer(layer, seen, &progress)),
        )?;
    }
    drop(progress);
    let bytes = job.finish(source, compression, &files.names())?;
    Ok(report(&spec, &files, bytes))
}

/// Goes on where an earlier call with the same arguments was stopped. It blocks.
pub fn compress(
    cpu: Cpu,
    threads: usize,
    source: &Source,
    recipe: Recipe,
    out: &Path,
) -> Result<Report> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    pool.install(|| run(&Arc::new(cpu), source, recipe, out))
}

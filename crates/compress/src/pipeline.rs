//! The steps of a compression: check the recipe, choose the widths, and write the files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use trackyard_engine::Layerwise;
use trackyard_kernels::cpu::Cpu;
use trackyard_kernels::{KvFormat, WeightFormat};
use trackyard_model::{Compression, Weights};

use crate::calibration::openings;
use crate::files::Files;
use crate::inputs::{Recipe, Source};
use crate::job::Job;
use crate::progress::Progress;
use crate::report::Report;
use crate::{importance, widths};

fn check_recipe(source: &Source, recipe: Recipe) -> Result<()> {
    let Source { checkpoint, model, .. } = source;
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
    if recipe.format == Weights::Palette {
        widths::check_budget(&model.spec, recipe)?;
    }
    Ok(())
}

fn run(cpu: &Arc<Cpu>, source: &Source, recipe: Recipe, out: &Path) -> Result<Report> {
    check_recipe(source, recipe)?;
    let Source { model, calibration, .. } = source;
    let mut job = Job::open(out, source, recipe)?;
    if recipe.format == Weights::Palette && job.widths().is_empty() {
        let importance = importance::measure(cpu, model, calibration)?;
        job.set_widths(widths::choose(&model.spec, recipe, importance))?;
    }
    let mut compression = Compression::new(recipe.format, recipe.recovery_rank);
    let mut spec = model.spec.clone();
    compression.widths = job.widths().into();
    compression.apply(&mut spec).map_err(Error::msg)?;

    let files = Files::new(model, &spec, out)?;
    let progress = Progress::new("compressing", files.names().len());
    files.write_others(&progress)?;
    if calibration.is_empty() || files.are_written() {
        (0..spec.feed_forwards().count())
            .try_for_each(|layer| files.write_layer(layer, &[], &progress))?;
    } else {
        let sequences: Vec<_> = calibration.iter().cloned().chain(openings(calibration)).collect();
        Layerwise::run(
            cpu,
            model,
            &sequences,
            KvFormat::F16,
            Some(&mut |layer, activations| files.write_layer(layer, activations, &progress)),
        )?;
    }
    drop(progress);
    let bytes = job.finish(source, compression, &files.names())?;
    Ok(Report::new(&spec, files.other_weights(), bytes))
}

/// Writes the compressed model to `out`, and blocks until that is done.
///
/// If an earlier call with the same arguments was stopped, this one resumes its work.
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

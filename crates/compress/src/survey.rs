//! Measures what an error in each tensor would cost the model's predictions.
//!
//! That is how much error the tensor puts into its layer's output, which follows its traffic, times
//! the layer's sensitivity. For the latter, each layer has a copy of some text whose state gets noise
//! there and nowhere else.

use std::sync::Arc;

use anyhow::Result;
use ndarray::Axis;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use trackyard_engine::{FeedForward, Layerwise};
use trackyard_kernels::cpu::Cpu;
use trackyard_model::{MlpSpec, Model};

use crate::block::{Block, Visit, mean_square};
use crate::progress::Progress;
use crate::text::openings;
use crate::widths::weights_of;

/// The most excerpts that traffic is counted on and that get noise, and how much of each.
const TRAFFIC: (usize, usize) = (32, 256);
const PROBES: (usize, usize) = (4, 128);
/// The most of an expert's rows that are run.
const SAMPLE_ROWS: usize = 512;
/// As a share of the state's RMS: about what three bits cause.
const NOISE: f32 = 0.1;
/// The part of an expert's importance that is its layer's mean, since other text has other traffic.
const EVEN_SHARE: f64 = 0.25;
/// Feedback takes more error out of the gate and up projections, whose inputs are correlated.
const LEFT_BY_FEEDBACK: [f64; 2] = [0.7, 0.93];

/// For each layer, block and half: the cost of errors as large as its weights.
pub(crate) type Importance = Vec<Vec<[f64; 2]>>;

/// Each is drawn by the square of its gate's weight. Also returns the share of that sum for each.
fn sample<'a>(visits: &[Visit<'a>]) -> (Vec<Visit<'a>>, f32) {
    let count = SAMPLE_ROWS.min(4 * visits.len());
    let step = visits.iter().map(|visit| visit.weight.powi(2)).sum::<f32>() / count.max(1) as f32;
    let (mut drawn, mut passed) = (Vec::new(), 0.5);
    for visit in visits.iter().filter(|_| step.is_normal()) {
        passed += visit.weight.powi(2) / step;
        drawn.resize(passed as usize, *visit);
    }
    (drawn, step)
}

/// What such errors add to the state, as a share of it, summed over the rows.
fn output_errors(block: &Block, visits: &[Visit]) -> [f64; 2] {
    const NUDGE: f32 = 0.01;
    let ((visits, share), [gate_up, down]) = (sample(visits), &block.halves);
    let (rows, inner) = (gate_up.pow2().sum_axis(Axis(1)), down.ncols());
    let (columns, mut errors) = (down.pow2().sum_axis(Axis(0)), [0.0; 2]);
    let mean_column = columns.sum() / inner as f32;
    for (visit, projected) in visits.iter().zip(block.project(&visits)[1].rows()) {
        let mut sums = [0.0; 2];
        for at in 0..inner {
            let (gate, up) = (projected[at], projected[inner + at]);
            let value = block.activate(gate, up);
            let [by_gate, by_up] =
                [block.activate(gate + NUDGE, up), block.activate(gate, up + NUDGE)]
                    .map(|moved| ((moved - value) / NUDGE).powi(2));
            sums[0] += (by_gate * rows[at] + by_up * rows[inner + at]) * columns[at];
            sums[1] += value * value * mean_column;
        }
        sums[0] *= mean_square(visit.input);
        errors = [0, 1].map(|half| {
            errors[half]
                + LEFT_BY_FEEDBACK[half] * f64::from(sums[half] * share / visit.state_power)
        });
    }
    errors
}

/// The first position is left alone: its state is often huge, and no layer's error moves it.
fn disturb(probe: &mut FeedForward, width: usize, generator: &mut StdRng) {
    for row in probe.state.chunks_mut(width).skip(1) {
        let reach = NOISE * (3.0 * mean_square(row)).sqrt();
        row.iter_mut().for_each(|value| *value += reach * generator.random_range(-1.0..1.0));
    }
}

fn divergence(exact: &[Vec<f32>], other: &[Vec<f32>]) -> f64 {
    let pairs = exact.iter().flatten().zip(other.iter().flatten());
    pairs.map(|(exact, other)| f64::from(exact.exp() * (exact - other))).sum()
}

fn some_of(excerpts: &[Vec<u32>], (most, tokens): (usize, usize)) -> Vec<Vec<u32>> {
    let spaced = excerpts.iter().step_by(excerpts.len().div_ceil(most));
    spaced.map(|all| all[..all.len().min(tokens)].into()).collect()
}

/// Without calibration, all weights count alike.
pub(crate) fn importance(
    cpu: &Arc<Cpu>,
    model: &Arc<Model>,
    calibration: &[Vec<u32>],
) -> Result<Importance> {
    let layers: Vec<_> = model.spec.feed_forwards().collect();
    if calibration.is_empty() {
        tracing::warn!("without --calibration, widths cannot follow sensitivity or traffic");
        let sizes = |mlp: &MlpSpec| mlp.halves().map(|half| weights_of(&half) as f64);
        return Ok(layers.iter().map(|mlps| mlps.iter().map(sizes).collect()).collect());
    }
    // The probes come first: a set for each layer, and one that stays undisturbed.
    let probes = some_of(calibration, PROBES);
    let (each, first_excerpt) = (probes.len(), probes.len() * (layers.len() + 1));
    let traffic = some_of(calibration, TRAFFIC);
    let sequences = probes
        .iter()
        .cycle()
        .take(first_excerpt)
        .chain(&traffic)
        .cloned()
        .chain(openings(&traffic));

    let (progress, mut generator) =
        (Progress::new("measuring sensitivity", layers.len()), StdRng::seed_from_u64(0));
    let mut importance = Importance::new();
    let mut watch = |layer: usize, seen: &mut [FeedForward]| {
        for probe in &mut seen[layer * each..][..each] {
            disturb(probe, model.spec.width, &mut generator);
        }
        let errors = layers[layer].par_iter().enumerate().map(|(expert, mlp)| {
            Block::read(model, mlp)
                .map(|block| output_errors(&block, &block.visits(&seen[first_excerpt..], expert)))
        });
        importance.push(errors.collect::<Result<_>>()?);
        progress.step("");
        Ok(())
    };
    let mut ends = Layerwise::run(cpu, model, &sequences.collect::<Vec<_>>(), Some(&mut watch))?;

    let mut sensitivities = vec![0.0; layers.len()];
    for (index, probe) in probes.iter().enumerate() {
        let exact = ends.logprobs(layers.len() * each + index, 0..probe.len())?;
        for (layer, sum) in sensitivities.iter_mut().enumerate() {
            *sum += divergence(&exact, &ends.logprobs(layer * each + index, 0..probe.len())?);
        }
    }
    tracing::debug!("the layers' sensitivities are {sensitivities:.2?}");
    for (blocks, sensitivity) in importance.iter_mut().zip(sensitivities) {
        let mean = [0, 1]
            .map(|half| blocks.iter().map(|own| own[half]).sum::<f64>() / blocks.len() as f64);
        for own in blocks {
            *own = [0, 1]
                .map(|half| sensitivity * (own[half] + EVEN_SHARE * (mean[half] - own[half])));
        }
    }
    Ok(importance)
}

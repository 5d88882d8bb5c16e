//! Measures what an error in each tensor would cost the model's predictions.
//!
//! The cost is the error that the tensor puts into its layer's output, which grows with its
//! traffic, times the layer's sensitivity. Sensitivity is measured with probes: each layer has a
//! copy of some text, whose residual gets noise in that layer and nowhere else.

use std::sync::Arc;

use anyhow::Result;
use ndarray::Axis;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use trackyard_engine::{FeedForward, Layerwise};
use trackyard_kernels::KvFormat;
use trackyard_kernels::cpu::Cpu;
use trackyard_model::{MlpSpec, Model};

use crate::calibration::openings;
use crate::mlp::{FloatMlp, RoutedRow, mean_square};
use crate::progress::Progress;
use crate::sizes::weight_count;

/// The limits of a subset of the calibration.
struct Subset {
    excerpts: usize,
    tokens_each: usize,
}

/// The text on which the experts' traffic is counted.
const TRAFFIC: Subset = Subset { excerpts: 32, tokens_each: 256 };
/// The text that gets noise.
const PROBES: Subset = Subset { excerpts: 4, tokens_each: 128 };
/// The most of an expert's rows that are run.
const SAMPLE_ROWS: usize = 512;
/// The probes' noise as a share of the residual's RMS, about what three-bit weights cause.
const NOISE: f32 = 0.1;
/// The share of an expert's importance that is replaced by its layer's mean, since other text has
/// other traffic.
const EVEN_SHARE: f64 = 0.25;
/// The share of each half's error that error feedback leaves. It takes more out of the gate and up
/// projections, whose inputs are correlated.
const LEFT_BY_FEEDBACK: [f64; 2] = [0.7, 0.93];

/// The cost of errors that are as large as the weights, indexed by layer, MLP and half.
pub(crate) type Importance = Vec<Vec<[f64; 2]>>;

/// Draws rows in proportion to the square of their gate's weight. Also returns how much of the sum
/// of those squares each drawn row stands for.
fn sample<'a>(routed: &[RoutedRow<'a>]) -> (Vec<RoutedRow<'a>>, f32) {
    let count = SAMPLE_ROWS.min(4 * routed.len());
    let step = routed.iter().map(|row| row.weight.powi(2)).sum::<f32>() / count.max(1) as f32;
    let (mut drawn, mut passed) = (Vec::new(), 0.5);
    for row in routed.iter().filter(|_| step.is_normal()) {
        passed += row.weight.powi(2) / step;
        drawn.resize(passed as usize, *row);
    }
    (drawn, step)
}

/// Returns what errors as large as each half's weights add to the residual, as a share of the
/// residual and summed over the rows.
fn output_errors(mlp: &FloatMlp, routed: &[RoutedRow]) -> [f64; 2] {
    const NUDGE: f32 = 0.01;
    let (routed, share) = sample(routed);
    let [gate_up, down] = &mlp.halves;
    let inner = down.ncols();
    let row_norms = gate_up.pow2().sum_axis(Axis(1));
    let column_norms = down.pow2().sum_axis(Axis(0));
    let mut errors = [0.0; 2];
    let mean_column = column_norms.sum() / inner as f32;
    for (row, projected) in routed.iter().zip(mlp.project(&routed)[1].rows()) {
        let mut sums = [0.0; 2];
        for at in 0..inner {
            let (gate, up) = (projected[at], projected[inner + at]);
            let value = mlp.activate(gate, up);
            let [by_gate, by_up] = [mlp.activate(gate + NUDGE, up), mlp.activate(gate, up + NUDGE)]
                .map(|moved| ((moved - value) / NUDGE).powi(2));
            sums[0] += (by_gate * row_norms[at] + by_up * row_norms[inner + at]) * column_norms[at];
            sums[1] += value * value * mean_column;
        }
        sums[0] *= mean_square(row.input);
        errors = [0, 1].map(|half| {
            errors[half]
                + LEFT_BY_FEEDBACK[half] * f64::from(sums[half] * share / row.residual_power)
        });
    }
    errors
}

/// Adds noise to a probe's residual. The first position is left alone: its residual is often huge,
/// and no layer's error moves it.
fn add_noise(probe: &mut FeedForward, width: usize, generator: &mut StdRng) {
    for row in probe.state.chunks_mut(width).skip(1) {
        let amplitude = NOISE * (3.0 * mean_square(row)).sqrt();
        row.iter_mut().for_each(|value| *value += amplitude * generator.random_range(-1.0..1.0));
    }
}

/// Returns the KL divergence between rows of logprobs, summed over the rows.
fn divergence(exact: &[Vec<f32>], other: &[Vec<f32>]) -> f64 {
    let pairs = exact.iter().flatten().zip(other.iter().flatten());
    pairs.map(|(exact, other)| f64::from(exact.exp() * (exact - other))).sum()
}

fn take_subset(excerpts: &[Vec<u32>], subset: Subset) -> Vec<Vec<u32>> {
    let spaced = excerpts.iter().step_by(excerpts.len().div_ceil(subset.excerpts));
    spaced.map(|all| all[..all.len().min(subset.tokens_each)].into()).collect()
}

/// Measures the importance of every tensor. Without calibration, all weights count alike.
pub(crate) fn measure(
    cpu: &Arc<Cpu>,
    model: &Arc<Model>,
    calibration: &[Vec<u32>],
) -> Result<Importance> {
    let layers: Vec<_> = model.spec.feed_forwards().collect();
    if calibration.is_empty() {
        tracing::warn!("without --calibration, widths cannot follow sensitivity or traffic");
        let sizes = |mlp: &MlpSpec| mlp.halves().map(|half| weight_count(&half) as f64);
        return Ok(layers.iter().map(|mlps| mlps.iter().map(sizes).collect()).collect());
    }
    // The probes come first: a set for each layer, and one that stays undisturbed.
    let probes = take_subset(calibration, PROBES);
    let per_layer = probes.len();
    let first_traffic = per_layer * (layers.len() + 1);
    let traffic = take_subset(calibration, TRAFFIC);
    let sequences = probes
        .iter()
        .cycle()
        .take(first_traffic)
        .chain(&traffic)
        .cloned()
        .chain(openings(&traffic));

    let progress = Progress::new("measuring sensitivity", layers.len());
    let mut generator = StdRng::seed_from_u64(0);
    let mut importance = Importance::new();
    let mut watch = |layer: usize, activations: &mut [FeedForward]| {
        for probe in &mut activations[layer * per_layer..][..per_layer] {
            add_noise(probe, model.spec.state_width(), &mut generator);
        }
        let errors = layers[layer].par_iter().enumerate().map(|(expert, mlp)| {
            FloatMlp::read(model, mlp).map(|mlp| {
                output_errors(&mlp, &mlp.routed_rows(&activations[first_traffic..], expert))
            })
        });
        importance.push(errors.collect::<Result<_>>()?);
        progress.step("");
        Ok(())
    };
    let mut finished = Layerwise::run(
        cpu,
        model,
        &sequences.collect::<Vec<_>>(),
        KvFormat::F16,
        Some(&mut watch),
    )?;

    let mut sensitivities = vec![0.0; layers.len()];
    for (index, probe) in probes.iter().enumerate() {
        let exact = finished.logprobs(layers.len() * per_layer + index, 0..probe.len())?;
        for (layer, sum) in sensitivities.iter_mut().enumerate() {
            *sum +=
                divergence(&exact, &finished.logprobs(layer * per_layer + index, 0..probe.len())?);
        }
    }
    tracing::debug!("the layers' sensitivities are {sensitivities:.2?}");
    for (mlps, sensitivity) in importance.iter_mut().zip(sensitivities) {
        let mean =
            [0, 1].map(|half| mlps.iter().map(|own| own[half]).sum::<f64>() / mlps.len() as f64);
        for own in mlps {
            *own = [0, 1]
                .map(|half| sensitivity * (own[half] + EVEN_SHARE * (mean[half] - own[half])));
        }
    }
    Ok(importance)
}

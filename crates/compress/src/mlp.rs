//! One expert or dense MLP in floats, run on the calibration's rows and then quantized.

use anyhow::{Context, Result, ensure};
use ndarray::{Array1, Array2, ArrayView1, Axis, s};
use trackyard_engine::FeedForward;
use trackyard_kernels::Swiglu;
use trackyard_model::{MlpSpec, Model, PieceFile, Slice};

use crate::linear::Moments;
use crate::rounding::Rounded;

/// The number of calibration rows that are projected at a time.
const BATCH_ROWS: usize = 512;

/// A calibration row that the gate sent through an MLP.
#[derive(Clone, Copy)]
pub(crate) struct RoutedRow<'a> {
    pub input: &'a [f32],
    /// The magnitude of the gate's weight for this row and expert.
    pub weight: f32,
    /// The mean square of the residual that the output is added to. Errors count relative to it.
    pub residual_power: f32,
}

/// The unquantized weights of a SwiGLU MLP.
pub(crate) struct FloatMlp<'a> {
    spec: &'a MlpSpec,
    /// The first half stacks the gate and up projections. The second is the down projection.
    pub halves: [Array2<f32>; 2],
    bias: Array1<f32>,
}

pub(crate) fn mean_square(values: &[f32]) -> f32 {
    ArrayView1::from(values).dot(&ArrayView1::from(values)) / values.len() as f32
}

fn floats(model: &Model, slice: &Slice) -> Result<Vec<f32>> {
    model.read_weights(&[slice])?[0].to_floats().with_context(|| format!("tensor {}", slice.tensor))
}

impl<'a> FloatMlp<'a> {
    pub fn read(model: &Model, spec: &'a MlpSpec) -> Result<Self> {
        let [first, second] = spec.halves().map(|parts| {
            let values =
                parts.iter().map(|part| floats(model, part)).collect::<Result<Vec<_>>>()?;
            let shape = (parts.len() * parts[0].outputs(), parts[0].inputs());
            anyhow::Ok(Array2::from_shape_vec(shape, values.concat())?)
        });
        let [gate, up] = [&spec.gate, &spec.up].map(|part| {
            part.bias().map_or(Ok(vec![0.0; part.outputs()]), |bias| floats(model, bias))
        });
        Ok(Self { spec, halves: [first?, second?], bias: [gate?, up?].concat().into() })
    }

    /// Returns the rows of a layer's activations that were routed to `expert`.
    pub fn routed_rows<'b>(
        &self,
        activations: &'b [FeedForward],
        expert: usize,
    ) -> Vec<RoutedRow<'b>> {
        let width = self.spec.gate.inputs();
        let mut routed = Vec::new();
        for FeedForward { inputs, pairs, state } in activations {
            routed.extend(pairs.iter().filter(|pair| pair.expert as usize == expert).map(|pair| {
                // The state is wider than the input where it has several streams.
                let [input, state] = [inputs, state].map(|rows| {
                    let width = rows.len() / inputs.len() * width;
                    &rows[pair.row as usize * width..][..width]
                });
                RoutedRow {
                    input,
                    weight: pair.weight.abs(),
                    residual_power: mean_square(state).max(f32::EPSILON),
                }
            }));
        }
        routed
    }

    pub fn activate(&self, gate: f32, up: f32) -> f32 {
        let Swiglu { slope, cubic, limit, offset } = self.spec.swiglu;
        let gate = gate.min(limit);
        gate / (1.0 + (-(slope + cubic * gate * gate) * gate).exp())
            * (up.clamp(-limit, limit) + offset)
    }

    /// Returns the rows' inputs, and their outputs from the gate and up projections.
    pub fn project(&self, routed: &[RoutedRow]) -> [Array2<f32>; 2] {
        let mut inputs = Array2::zeros((routed.len(), self.spec.gate.inputs()));
        for (mut input, row) in inputs.rows_mut().into_iter().zip(routed) {
            input.assign(&ArrayView1::from(row.input));
        }
        let projected = inputs.dot(&self.halves[0].t()) + &self.bias;
        [inputs, projected]
    }

    /// Returns the second moments of each half's inputs.
    fn moments(&self, routed: &[RoutedRow]) -> [Moments; 2] {
        let mut moments = self.halves.each_ref().map(|half| Moments::new(half.ncols()));
        let inner = self.spec.gate.outputs();
        for routed in routed.chunks(BATCH_ROWS) {
            let [inputs, projected] = self.project(routed);
            let mut inners = projected.slice(s![.., ..inner]).to_owned();
            inners.zip_mut_with(&projected.slice(s![.., inner..]), |gate, up| {
                *gate = self.activate(*gate, *up)
            });
            // In theory an error counts with the square of the gate's weight. Using the weight
            // itself spreads the statistics over more rows, which does better on unseen text.
            let scales: Array1<_> =
                routed.iter().map(|it| (it.weight / it.residual_power).sqrt()).collect();
            for (moments, rows) in moments.iter_mut().zip([inputs, inners]) {
                moments.add(&(rows * scales.view().insert_axis(Axis(1))));
            }
        }
        moments
    }

    /// Quantizes both halves and adds them to `out`, with their recovery if the spec has one.
    pub fn compress(
        &self,
        activations: &[FeedForward],
        expert: usize,
        out: &mut PieceFile,
    ) -> Result<()> {
        let routed = self.routed_rows(activations, expert);
        let mut moments = (!routed.is_empty()).then(|| self.moments(&routed)).into_iter().flatten();
        for (half, parts) in self.spec.halves().into_iter().enumerate() {
            let factor = moments.next().and_then(Moments::factor);
            let name = &parts[0].tensor;
            let rounded =
                Rounded::new(&self.halves[half], self.spec.half_formats()[half], factor.as_ref());
            ensure!(
                rounded.is_finite(),
                "tensor {name}: it holds a value that is too large for {}",
                self.spec.half_formats()[half]
            );
            for (index, part) in parts.iter().enumerate() {
                out.add(
                    part,
                    rounded.tensor(index * part.outputs()..(index + 1) * part.outputs())?,
                );
            }
            if self.spec.recovery_rank > 0 {
                out.add_recovery(parts[0], &rounded.recovery(self.spec.recovery_rank));
            }
        }
        Ok(())
    }
}

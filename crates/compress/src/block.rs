//! One SwiGLU block as floats, and what the calibration's rows do in it.

use anyhow::{Context, Result, ensure};
use ndarray::{Array1, Array2, ArrayView1, Axis, s};
use trackyard_engine::FeedForward;
use trackyard_kernels::Swiglu;
use trackyard_model::{MlpSpec, Model, PieceFile, Slice};

use crate::linear::Moments;
use crate::rounding::Rounded;

/// Of the calibration at a time.
const BATCH_ROWS: usize = 512;

/// A row that went through a block.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub input: &'a [f32],
    /// The gate's weight for it.
    pub weight: f32,
    /// The mean square of the state that the output joins, against which an error is large or small.
    pub state_power: f32,
}

pub(crate) struct Block<'a> {
    spec: &'a MlpSpec,
    /// The gate projection's rows, then the up projection's; and the down projection.
    pub halves: [Array2<f32>; 2],
    bias: Array1<f32>,
}

pub(crate) fn mean_square(values: &[f32]) -> f32 {
    ArrayView1::from(values).dot(&ArrayView1::from(values)) / values.len() as f32
}

fn floats(model: &Model, slice: &Slice) -> Result<Vec<f32>> {
    model.read_weights(&[slice])?[0].to_floats().with_context(|| format!("tensor {}", slice.tensor))
}

impl<'a> Block<'a> {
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

    pub fn visits<'b>(&self, seen: &'b [FeedForward], expert: usize) -> Vec<Visit<'b>> {
        let (width, mut visits) = (self.spec.gate.inputs(), Vec::new());
        for FeedForward { inputs, pairs, state } in seen {
            visits.extend(pairs.iter().filter(|pair| pair.expert as usize == expert).map(|pair| {
                let [input, state] =
                    [inputs, state].map(|rows| &rows[pair.row as usize * width..][..width]);
                Visit {
                    input,
                    weight: pair.weight.abs(),
                    state_power: mean_square(state).max(f32::EPSILON),
                }
            }));
        }
        visits
    }

    pub fn activate(&self, gate: f32, up: f32) -> f32 {
        let Swiglu { slope, limit, offset } = self.spec.swiglu;
        let gate = gate.min(limit);
        gate / (1.0 + (-slope * gate).exp()) * (up.clamp(-limit, limit) + offset)
    }

    /// Their inputs, and what the gate and up projections make of them.
    pub fn project(&self, visits: &[Visit]) -> [Array2<f32>; 2] {
        let mut inputs = Array2::zeros((visits.len(), self.spec.gate.inputs()));
        for (mut row, visit) in inputs.rows_mut().into_iter().zip(visits) {
            row.assign(&ArrayView1::from(visit.input));
        }
        let projected = inputs.dot(&self.halves[0].t()) + &self.bias;
        [inputs, projected]
    }

    /// Of each half's inputs.
    fn moments(&self, visits: &[Visit]) -> [Moments; 2] {
        let (mut moments, inner) = (
            self.halves.each_ref().map(|half| Moments::new(half.ncols())),
            self.spec.gate.outputs(),
        );
        for visits in visits.chunks(BATCH_ROWS) {
            let [inputs, projected] = self.project(visits);
            let mut inners = projected.slice(s![.., ..inner]).to_owned();
            inners.zip_mut_with(&projected.slice(s![.., inner..]), |gate, up| {
                *gate = self.activate(*gate, *up)
            });
            // An error counts with the square of the gate's weight. The weight itself leans on
            // more rows, and does better on text that it has not seen.
            let scales: Array1<_> =
                visits.iter().map(|it| (it.weight / it.state_power).sqrt()).collect();
            for (moments, rows) in moments.iter_mut().zip([inputs, inners]) {
                moments.add(&(rows * scales.view().insert_axis(Axis(1))));
            }
        }
        moments
    }

    pub fn compress(&self, seen: &[FeedForward], expert: usize, out: &mut PieceFile) -> Result<()> {
        let visits = self.visits(seen, expert);
        let mut moments = (!visits.is_empty()).then(|| self.moments(&visits)).into_iter().flatten();
        for (half, parts) in self.spec.halves().into_iter().enumerate() {
            let (factor, name) = (moments.next().and_then(Moments::factor), &parts[0].tensor);
            let rounded =
                Rounded::new(&self.halves[half], self.spec.formats[half], factor.as_ref());
            ensure!(
                rounded.is_finite(),
                "tensor {name}: it holds a value that is too large for {}",
                self.spec.formats[half]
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

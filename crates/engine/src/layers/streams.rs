//! The rule by which a layer part reads and writes several residual streams.

use anyhow::Result;
use trackyard_kernels::{Balance, Connections, Device, Mixing, Squash};
use trackyard_model::StreamsSpec;

use super::residual::{BodyInput, Residual, Stream, copy_rows};
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;
use crate::executor::Collected;

/// The combine's step as a share of the RMS of all streams. It is finer than for a single stream,
/// since a later part may read a small stream alone.
const STEP_SHARE: f32 = 1.0 / 16_384.0;

/// The weights of a [`StreamsSpec`] on a device.
enum Rule<D: Device> {
    Mean,
    Balanced { norm: RmsNorm<D>, logits: Linear<D>, terms: [D::Vector; 2], settings: Balance },
    Gated { norm: RmsNorm<D>, bottleneck: Linear<D>, gate: Linear<D>, write: Option<Linear<D>> },
}

/// Makes one row of each row's streams.
pub(crate) struct Merge<D: Device> {
    rule: Rule<D>,
    streams: usize,
    width: usize,
}

impl<D: Device> Merge<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &StreamsSpec) -> Result<Self> {
        let rule = match spec {
            StreamsSpec::Mean => Rule::Mean,
            StreamsSpec::Balanced { norm, logits, biases, scales, settings } => Rule::Balanced {
                norm: loader.norm(norm)?,
                logits: loader.linear(logits)?,
                terms: [loader.vector(biases)?, loader.vector(scales)?],
                settings: *settings,
            },
            StreamsSpec::Gated { norm, bottleneck, gate, write } => Rule::Gated {
                norm: loader.norm(norm)?,
                bottleneck: loader.linear(bottleneck)?,
                gate: loader.linear(gate)?,
                write: loader.optional_linear(write)?,
            },
        };
        Ok(Self { rule, streams: loader.model.spec.streams, width: loader.model.spec.width })
    }

    /// Merges `rows` rows of `state` into `out`, and leaves the weights for writing to the streams
    /// in `connections`.
    pub fn run(
        &self,
        work: &mut Workspace<D>,
        rows: usize,
        state: &D::Rows,
        connections: &mut Connections<D::Rows>,
        out: &mut D::Rows,
    ) -> Result<()> {
        let Workspace { device, products, buffers: [normed, narrow, gates, ..], .. } = work;
        let (device, share) = (&**device, 1.0 / self.streams as f32);
        let (streams, mixing) = match &self.rule {
            Rule::Mean => (state, Mixing::Even(share)),
            Rule::Balanced { norm, logits, terms: [biases, scales], settings } => {
                norm.apply(device, state, normed)?;
                products.linear(logits, normed, narrow)?;
                device.balance(narrow, biases, scales, *settings, connections)?;
                (state, Mixing::ByRow(&connections.read))
            }
            Rule::Gated { norm, bottleneck, gate, write } => {
                let all = self.streams * self.width;
                copy_rows(device, rows, all, state, normed)?;
                norm.apply_to_heads(device, normed, 0..all)?;
                if let Some(write) = write {
                    products.linear(write, normed, &mut connections.write)?;
                    device.squash(&mut connections.write, share, Squash::Sigmoid, 2.0)?;
                }
                products.linear(bottleneck, normed, narrow)?;
                device.squash(narrow, share, Squash::Silu, 1.0)?;
                products.linear(gate, narrow, gates)?;
                device.modulate(normed, gates, Squash::Sigmoid)?;
                (&*normed, Mixing::Even(share))
            }
        };
        device.zeros(rows, self.width, out)?;
        Ok(device.add_mixed(streams, mixing, self.width, out)?)
    }
}

/// The rule `streams = mix(streams) + write × body(pre_norm(merge(streams)))`.
pub(super) struct SeveralStreams<D: Device> {
    pub merge: Merge<D>,
    pub pre_norm: Option<RmsNorm<D>>,
}

impl<D: Device> Residual<D> for SeveralStreams<D> {
    fn read<'a>(&self, work: &mut Workspace<D>, stream: Stream<'a, D>) -> Result<BodyInput<'a, D>> {
        let Stream { rows, state, update, scratch, kept } = stream;
        let Merge { streams, width, .. } = self.merge;
        let merged = if self.pre_norm.is_some() { &mut *update } else { &mut *scratch };
        self.merge.run(work, rows, state, &mut kept.connections, merged)?;
        let Workspace { device, buffers: [before, ..], .. } = work;
        if let Some(norm) = &self.pre_norm {
            norm.apply(device, update, scratch)?;
        }
        if let Rule::Balanced { .. } = self.merge.rule {
            copy_rows(&**device, rows, streams * width, state, before)?;
            device.zeros(rows, streams * width, state)?;
            device.add_mixed(before, Mixing::ByRow(&kept.connections.mix), width, state)?;
        }
        Ok(BodyInput { rows: scratch, state, step_basis: state, step_share: STEP_SHARE, update })
    }

    fn write(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        let weights = Mixing::ByRow(&stream.kept.connections.write);
        Ok(device.add_mixed(stream.update, weights, self.merge.width, stream.state)?)
    }

    fn write_sums(&self, device: &D, stream: &mut Stream<D>, experts: &Collected<D>) -> Result<()> {
        device.zeros(stream.rows, self.merge.width, stream.update)?;
        device.combine(stream.update, experts.sums, experts.routes, 1.0)?;
        self.write(device, stream)
    }
}

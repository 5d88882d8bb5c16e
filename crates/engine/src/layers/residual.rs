//! The rule by which a layer part reads and writes the residual stream.

use anyhow::Result;
use trackyard_kernels::{Connections, Device, Squash};

use super::weights::RmsNorm;
use super::workspace::Workspace;
use crate::executor::Collected;

/// The combine's step as a share of the residual's RMS, before rounding down to a power of two.
/// Most rows then fit 16 bits, and the error is far below that of 8-bit weights.
const STEP_SHARE: f32 = 1.0 / 2048.0;
/// Where a norm follows the experts, their output may have any size. The step is then this share
/// of their input's RMS.
const FINE_STEP_SHARE: f32 = 1.0 / (1 << 20) as f32;

/// What a part's body computes from, and where it leaves its result.
pub(crate) struct BodyInput<'a, D: Device> {
    pub rows: &'a D::Rows,
    /// The residual stream, for a body that reads it through norms of its own too.
    pub state: &'a D::Rows,
    /// Experts round their outputs to whole steps of `step_share` times the RMS of these rows.
    pub step_basis: &'a D::Rows,
    pub step_share: f32,
    pub update: &'a mut D::Rows,
}

/// What a rule keeps of a micro-batch while its rows are with the experts.
#[derive(Default)]
pub(crate) struct Kept<R> {
    pub connections: Connections<R>,
    /// A shared expert's output, where it cannot go into the state by itself.
    update: R,
}

/// A micro-batch's residual stream, with the buffers for writing to it.
pub(crate) struct Stream<'a, D: Device> {
    pub rows: usize,
    pub state: &'a mut D::Rows,
    /// The body leaves its result here.
    pub update: &'a mut D::Rows,
    pub scratch: &'a mut D::Rows,
    pub kept: &'a mut Kept<D::Rows>,
}

/// The driver calls `read`, runs the body, writes what the body has made, and calls `finish`.
pub(crate) trait Residual<D: Device>: Send {
    fn read<'a>(&self, work: &mut Workspace<D>, stream: Stream<'a, D>) -> Result<BodyInput<'a, D>>;
    /// Writes the body's update to the state.
    fn write(&self, device: &D, stream: &mut Stream<D>) -> Result<()>;
    /// Writes the routed experts' sums to the state. This follows `write` for a shared expert.
    fn write_sums(&self, device: &D, stream: &mut Stream<D>, experts: &Collected<D>) -> Result<()>;
    fn finish(&self, _: &D, _: &mut Stream<D>) -> Result<()> {
        Ok(())
    }
}

pub(crate) enum Normalization<D: Device> {
    Rms(RmsNorm<D>),
    Layer { weight_and_bias: [D::Vector; 2], epsilon: f32 },
}

impl<D: Device> Normalization<D> {
    pub fn apply(&self, device: &D, rows: &D::Rows, out: &mut D::Rows) -> Result<()> {
        match self {
            Self::Rms(norm) => norm.apply(device, rows, out),
            Self::Layer { weight_and_bias, epsilon } => {
                Ok(device.layer_norm(rows, weight_and_bias, *epsilon, out)?)
            }
        }
    }
}

/// Copies rows. Swapping buffers would be cheaper, but a GPU's graphs need the same addresses in
/// every step.
pub(crate) fn copy_rows<D: Device>(
    device: &D,
    rows: usize,
    width: usize,
    from: &D::Rows,
    to: &mut D::Rows,
) -> Result<()> {
    device.zeros(rows, width, to)?;
    Ok(device.add(to, from, 1.0)?)
}

/// The usual rule: `state = post_norm(state + scale × update_norm(body(pre_norm(state))))`.
pub(crate) struct SingleStream<D: Device> {
    pub width: usize,
    pub scale: f32,
    pub pre_norm: Option<Normalization<D>>,
    pub update_norm: Option<Normalization<D>>,
    pub post_norm: Option<Normalization<D>>,
    /// If this is false, the update replaces the state, since another track carries that.
    pub keeps_state: bool,
    /// The norm of the routed experts' sums by themselves.
    pub sums_norm: Option<RmsNorm<D>>,
    pub has_shared_expert: bool,
    /// A factor on the state at the end.
    pub state_scale: Option<f32>,
}

impl<D: Device> SingleStream<D> {
    /// Makes the rule `state += body(state)`.
    pub fn plain(width: usize) -> Self {
        Self {
            width,
            scale: 1.0,
            pre_norm: None,
            update_norm: None,
            post_norm: None,
            keeps_state: true,
            sums_norm: None,
            has_shared_expert: false,
            state_scale: None,
        }
    }

    /// Returns whether an update goes into the state as it is, so that it can go in pieces.
    fn adds_directly(&self) -> bool {
        self.update_norm.is_none() && self.sums_norm.is_none() && self.keeps_state
    }

    fn write_whole(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        let Stream { rows, state, update, scratch, .. } = stream;
        let update = match &self.update_norm {
            Some(norm) => norm.apply(device, update, scratch).map(|()| &**scratch)?,
            None => &**update,
        };
        if !self.keeps_state {
            device.zeros(*rows, self.width, state)?;
        }
        Ok(device.add(state, update, self.scale)?)
    }
}

impl<D: Device> Residual<D> for SingleStream<D> {
    fn read<'a>(&self, work: &mut Workspace<D>, stream: Stream<'a, D>) -> Result<BodyInput<'a, D>> {
        let Stream { state, update, scratch, .. } = stream;
        let state = &*state;
        let rows = match &self.pre_norm {
            Some(norm) => norm.apply(&work.device, state, scratch).map(|()| &*scratch)?,
            None => state,
        };
        let (step_basis, step_share) = match self.adds_directly() {
            true => (state, STEP_SHARE / self.scale),
            false => (rows, FINE_STEP_SHARE),
        };
        Ok(BodyInput { rows, state, step_basis, step_share, update })
    }

    fn write(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        if self.has_shared_expert && !self.adds_directly() {
            return copy_rows(
                device,
                stream.rows,
                self.width,
                stream.update,
                &mut stream.kept.update,
            );
        }
        self.write_whole(device, stream)
    }

    fn write_sums(&self, device: &D, stream: &mut Stream<D>, experts: &Collected<D>) -> Result<()> {
        if self.adds_directly() {
            return Ok(device.combine(stream.state, experts.sums, experts.routes, self.scale)?);
        }
        device.zeros(stream.rows, self.width, stream.update)?;
        device.combine(stream.update, experts.sums, experts.routes, 1.0)?;
        if let Some(norm) = &self.sums_norm {
            norm.apply_to_heads(device, stream.update, 0..self.width)?;
        }
        if self.has_shared_expert {
            device.add(stream.update, &stream.kept.update, 1.0)?;
        }
        self.write_whole(device, stream)
    }

    fn finish(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        if let Some(scale) = self.state_scale {
            device.squash(stream.state, 1.0, Squash::Identity, scale)?;
        }
        let Some(norm) = &self.post_norm else { return Ok(()) };
        norm.apply(device, stream.state, stream.scratch)?;
        copy_rows(device, stream.rows, self.width, stream.scratch, stream.state)
    }
}

//! The rule by which a layer part reads and writes the residual stream.

use anyhow::Result;
use trackyard_kernels::Device;

use super::weights::RmsNorm;
use crate::executor::Collected;

/// The combine's step as a share of the residual's RMS, before rounding down to a power of two.
/// Most rows then fit 16 bits, and the error is far below that of 8-bit weights.
const STEP_SHARE: f32 = 1.0 / 2048.0;
/// Where a norm follows the experts, their output may have any size. The step is then this share
/// of their input's RMS.
const FINE_STEP_SHARE: f32 = 1.0 / (1 << 20) as f32;

/// What a part's body computes from.
pub(crate) struct BodyInput<'a, D: Device> {
    pub rows: &'a D::Rows,
    /// Experts round their outputs to whole steps of `step_share` times the RMS of these rows.
    pub step_basis: &'a D::Rows,
    pub step_share: f32,
}

/// A micro-batch's residual stream, with the buffers for writing to it.
pub(crate) struct Stream<'a, D: Device> {
    pub rows: usize,
    pub state: &'a mut D::Rows,
    /// The body leaves its result here.
    pub update: &'a mut D::Rows,
    pub scratch: &'a mut D::Rows,
}

/// The driver calls `read`, runs the body, writes what the body has made, and calls `finish`.
pub(crate) trait Residual<D: Device>: Send {
    fn read<'a>(
        &self,
        device: &D,
        state: &'a D::Rows,
        scratch: &'a mut D::Rows,
    ) -> Result<BodyInput<'a, D>>;
    /// Writes the body's update to the state.
    fn write(&self, device: &D, stream: &mut Stream<D>) -> Result<()>;
    /// Writes the routed experts' sums to the state. This follows `write` for a shared expert.
    fn write_sums(&self, device: &D, stream: &mut Stream<D>, experts: &Collected<D>) -> Result<()>;
    fn finish(&self, device: &D, stream: &mut Stream<D>) -> Result<()>;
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
        }
    }

    /// Returns whether an update goes into the state as it is, so that it can go in pieces.
    pub fn adds_directly(&self) -> bool {
        self.update_norm.is_none() && self.keeps_state
    }
}

impl<D: Device> Residual<D> for SingleStream<D> {
    fn read<'a>(
        &self,
        device: &D,
        state: &'a D::Rows,
        scratch: &'a mut D::Rows,
    ) -> Result<BodyInput<'a, D>> {
        let rows = match &self.pre_norm {
            Some(norm) => norm.apply(device, state, scratch).map(|()| &*scratch)?,
            None => state,
        };
        Ok(match self.adds_directly() {
            true => BodyInput { rows, step_basis: state, step_share: STEP_SHARE / self.scale },
            false => BodyInput { rows, step_basis: rows, step_share: FINE_STEP_SHARE },
        })
    }

    fn write(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        let Stream { rows, state, update, scratch } = stream;
        let update = match &self.update_norm {
            Some(norm) => norm.apply(device, update, scratch).map(|()| &**scratch)?,
            None => &**update,
        };
        if !self.keeps_state {
            device.zeros(*rows, self.width, state)?;
        }
        Ok(device.add(state, update, self.scale)?)
    }

    fn write_sums(&self, device: &D, stream: &mut Stream<D>, experts: &Collected<D>) -> Result<()> {
        if self.adds_directly() {
            return Ok(device.combine(stream.state, experts.sums, experts.routes, self.scale)?);
        }
        device.zeros(stream.rows, self.width, stream.update)?;
        device.combine(stream.update, experts.sums, experts.routes, 1.0)?;
        self.write(device, stream)
    }

    fn finish(&self, device: &D, stream: &mut Stream<D>) -> Result<()> {
        let Some(norm) = &self.post_norm else { return Ok(()) };
        norm.apply(device, stream.state, stream.scratch)?;
        copy_rows(device, stream.rows, self.width, stream.scratch, stream.state)
    }
}

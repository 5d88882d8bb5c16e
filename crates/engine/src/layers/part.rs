//! Half a layer, and the interface that each kind of mixer and feed-forward implements.

use anyhow::Result;
use trackyard_kernels::Device;
use trackyard_model::LayerId;

use super::micro_batch::BatchContext;
use super::residual::{BodyInput, Residual};
use super::workspace::Workspace;
use crate::cache::CacheSlot;

/// What a body has left in [`BodyInput::update`].
#[derive(PartialEq)]
pub(crate) enum Output {
    Update,
    Nothing,
}

/// The computation of a part, with its weights.
pub(crate) trait Body<D: Device>: Send {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output>;

    /// Returns the layer whose routed experts `run` submits pairs to. The driver collects them.
    fn routed_experts(&self) -> Option<LayerId> {
        None
    }

    /// Returns whether this is one of [`trackyard_model::ModelSpec::feed_forwards`].
    fn is_feed_forward(&self) -> bool {
        false
    }
}

pub(crate) struct Part<D: Device> {
    pub residual: Box<dyn Residual<D>>,
    pub body: Box<dyn Body<D>>,
    /// The caches that the body uses.
    pub caches: Vec<CacheSlot>,
}

/// The body of a part that only normalises the residual stream.
pub(super) struct NoBody;

impl<D: Device> Body<D> for NoBody {
    fn run(
        &self,
        _: &mut Workspace<D>,
        _: &mut BatchContext<D>,
        _: BodyInput<D>,
    ) -> Result<Output> {
        Ok(Output::Nothing)
    }
}

//! The interface between the forward pass and whatever runs experts.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use trackyard_experts::{DeviceCall, LoraParts, TokenCounts};
use trackyard_kernels::{Device, Operand, Routes};
use trackyard_model::LayerId;

/// One micro-batch's rows at one expert layer, as one executor gets them.
pub struct Call<'a, D: Device> {
    /// Identifies the call until it is collected. A micro-batch has one call at a time.
    pub micro_batch: usize,
    pub rows: &'a DeviceCall<'a, D>,
    /// The pairs that this executor is to run. `None` is all of them.
    pub share: Option<Routes>,
}

impl<'a, D: Device> Call<'a, D> {
    /// Returns the activations and this executor's pairs in host memory.
    pub fn download(self, device: &D) -> Result<(Cow<'a, Operand>, Routes)> {
        let (input, all) = device.download_call(self.rows.input, self.rows.routes)?;
        Ok((input, self.share.unwrap_or_else(|| all.into_owned())))
    }
}

/// Handles to shards that are loaded in this process, for other threads.
#[derive(Clone)]
pub struct LocalShards {
    pub token_counts: TokenCounts,
    pub lora_parts: Arc<dyn LoraParts>,
}

/// Runs routed experts for a track on the device `D`.
pub trait Executor<D: Device>: Send {
    /// Returns whether this executor runs that expert. The first executor that does gets its pairs.
    fn runs(&self, layer: LayerId, expert: usize) -> bool;

    /// Starts a call without waiting for another device or node. `out` has the sums at the latest
    /// when [`Executor::collect`] returns.
    fn submit(
        &mut self,
        device: &D,
        call: Call<D>,
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<()>;

    /// Waits for a micro-batch's call. `out` is the buffer that it was submitted with.
    fn collect(&mut self, device: &D, micro_batch: usize, out: &mut D::Sums) -> Result<()>;

    /// Returns whether calls advance while the engine's thread does other work.
    fn works_unattended(&self) -> bool {
        false
    }

    /// Returns the number of micro-batches that gives a step of this size its best time.
    fn micro_batches(&self, _rows: usize) -> usize {
        1
    }

    /// Returns the time that a small call spends on the network.
    fn round_trip_seconds(&self) -> f64 {
        0.0
    }

    /// Gives up all open calls, since no step follows at once.
    fn rest(&mut self) {}

    /// Frees the buffers that still have rows of earlier calls.
    fn free_buffers(&mut self);

    fn local_shards(&self) -> Option<LocalShards>;
}

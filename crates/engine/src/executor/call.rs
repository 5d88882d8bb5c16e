//! The interface between the forward pass and whatever runs experts.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use trackyard_experts::{DeviceCall, LoraParts, ShardSource, TokenCounts};
use trackyard_kernels::{Device, Operand, Pair, Routes};

use super::pair_pace::PairPace;

/// One micro-batch's rows at one expert layer, as one executor gets them.
pub struct Call<'a, D: Device> {
    /// Identifies the call until it is collected. A micro-batch has one call at a time.
    pub micro_batch: usize,
    pub rows: &'a DeviceCall<'a, D>,
    /// The activations in host memory, with the pairs that this executor is to run. `None` stands
    /// for all pairs, which have not left the device.
    pub share: Option<(&'a Operand, Routes)>,
}

impl<'a, D: Device> Call<'a, D> {
    /// Returns the activations and this executor's pairs in host memory.
    pub fn download(self, device: &D) -> Result<(Cow<'a, Operand>, Routes)> {
        if let Some((input, routes)) = self.share {
            return Ok((Cow::Borrowed(input), routes));
        }
        let (input, all) = device.download_call(self.rows.input, self.rows.routes)?;
        Ok((input, all.into_owned()))
    }
}

/// Where an executor's experts can be copied from.
#[derive(Clone)]
pub struct Origin {
    pub shards: Arc<dyn ShardSource>,
    /// The speed of experts that run in this machine's host memory. Only those can be streamed.
    pub host_pace: Option<PairPace>,
}

/// Handles to shards that are loaded in this process, for other threads.
#[derive(Clone)]
pub struct LocalShards {
    pub token_counts: TokenCounts,
    /// Copies of experts have no adapters' parts.
    pub lora_parts: Option<Arc<dyn LoraParts>>,
}

/// Runs routed experts for a track on the device `D`.
pub trait Executor<D: Device>: Send {
    /// Removes the pairs that this executor will run from those that nearer ones have left. All
    /// operations on the device have finished by then.
    fn take_pairs(&mut self, _call: &DeviceCall<D>, pairs: &mut Vec<Pair>) -> Vec<Pair> {
        std::mem::take(pairs)
    }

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

    fn origin(&self) -> Option<Origin> {
        None
    }

    /// Learns how much of the device's memory the KV cache is about to take, and gives that up.
    fn leave_room(&mut self, _kv_bytes: u64) {}
}

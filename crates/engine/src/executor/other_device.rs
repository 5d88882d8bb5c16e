//! Runs experts on another device of this process, such as the CPU beside a GPU track.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use trackyard_experts::AnswerCalls;
use trackyard_kernels::{Device, Operand, Routes};
use trackyard_model::LayerId;

use super::call::{Call, Executor, LocalShards, Origin};
use super::pair_pace::PairPace;

struct Submitted {
    layer: LayerId,
    adapters: Vec<Option<u32>>,
    input: Operand,
    routes: Routes,
}

/// A call is run when it is collected. By then all other executors have their share, and the
/// engine's thread, which the CPU's kernels count among theirs, has nothing else to do.
pub(super) struct OtherDevice {
    experts: Box<dyn AnswerCalls>,
    /// The open call of each micro-batch.
    submitted: BTreeMap<usize, Submitted>,
    pace: PairPace,
}

impl OtherDevice {
    pub fn new(experts: Box<dyn AnswerCalls>) -> Self {
        Self { experts, submitted: BTreeMap::new(), pace: PairPace::default() }
    }
}

impl<D: Device> Executor<D> for OtherDevice {
    fn submit(
        &mut self,
        device: &D,
        call: Call<D>,
        _: &mut D::Scratch,
        _: &mut D::Sums,
    ) -> Result<()> {
        let (micro_batch, layer) = (call.micro_batch, call.rows.layer);
        let adapters = call.rows.adapters.to_vec();
        let (input, routes) = call.download(device)?;
        let input = input.into_owned();
        self.submitted.insert(micro_batch, Submitted { layer, adapters, input, routes });
        Ok(())
    }

    fn collect(&mut self, device: &D, micro_batch: usize, out: &mut D::Sums) -> Result<()> {
        let call = self.submitted.remove(&micro_batch).context("no call was submitted")?;
        let (pairs, start) = (call.routes.pairs.len(), Instant::now());
        let sums = self.experts.answer(call.layer, &call.adapters, call.input, call.routes)?;
        self.pace.observe(pairs, start.elapsed().as_secs_f64());
        Ok(device.upload_sums(&mut sums.into_owned(), out)?)
    }

    fn rest(&mut self) {
        self.submitted.clear();
    }

    fn free_buffers(&mut self) {
        self.experts.free_buffers();
    }

    fn local_shards(&self) -> Option<LocalShards> {
        Some(LocalShards {
            token_counts: self.experts.counts(),
            lora_parts: Some(self.experts.lora_parts()),
        })
    }

    fn origin(&self) -> Option<Origin> {
        Some(Origin { shards: self.experts.source(), host_pace: Some(self.pace.clone()) })
    }
}

//! Runs experts on the track's own device.

use std::sync::Arc;

use anyhow::Result;
use trackyard_experts::{DeviceCall, Shards};
use trackyard_kernels::{Device, Pair};

use super::call::{Call, Executor, LocalShards};

pub(crate) struct ThisDevice<D: Device> {
    shards: Arc<Shards<D>>,
    /// These buffers hold a call that has only some of a layer's pairs.
    input: D::Operand,
    routes: D::Routes,
}

impl<D: Device> ThisDevice<D> {
    pub fn new(shards: Arc<Shards<D>>) -> Self {
        Self { shards, input: Default::default(), routes: Default::default() }
    }
}

impl<D: Device> Executor<D> for ThisDevice<D> {
    fn take_pairs(&mut self, call: &DeviceCall<D>, pairs: &mut Vec<Pair>) -> Vec<Pair> {
        pairs.extract_if(.., |pair| self.shards.holds(call.layer, pair.expert as usize)).collect()
    }

    fn submit(
        &mut self,
        device: &D,
        call: Call<D>,
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<()> {
        let mut rows = DeviceCall { ..*call.rows };
        // A whole layer's routes stay on the device, so a GPU does not wait for the host.
        if call.share.is_some() {
            let (input, routes) = call.download(device)?;
            device.upload_call(input.into_owned(), routes, &mut self.input, &mut self.routes)?;
            (rows.input, rows.routes) = (&self.input, &self.routes);
        }
        Ok(self.shards.run(&rows, &[], scratch, out)?)
    }

    fn collect(&mut self, _: &D, _: usize, _: &mut D::Sums) -> Result<()> {
        Ok(())
    }

    fn free_buffers(&mut self) {
        *self = Self::new(self.shards.clone());
    }

    fn local_shards(&self) -> Option<LocalShards> {
        Some(LocalShards {
            token_counts: self.shards.counts(),
            lora_parts: Some(self.shards.clone()),
        })
    }
}

//! Calls that arrive in host memory: from the network, or from a track on another device.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::{Device, Operand, Routes, Sums};
use trackyard_metrics::Metrics;
use trackyard_model::{LayerId, Model};

use crate::error::Error;
use crate::lora_parts::LoraParts;
use crate::shards::{DeviceCall, ShardSource, Shards, TokenCounts};

/// Answers calls in host memory, whatever device the shards are on.
pub trait AnswerCalls: Send {
    /// Runs all of a call's token-expert pairs, or none of them.
    fn answer(
        &mut self,
        layer: LayerId,
        adapters: &[Option<u32>],
        input: Operand,
        routes: Routes,
    ) -> Result<Cow<'_, Sums>, Error>;
    /// Frees the buffers that still hold the rows of earlier calls.
    fn free_buffers(&mut self);
    fn counts(&self) -> TokenCounts;
    fn lora_parts(&self) -> Arc<dyn LoraParts>;
    fn source(&self) -> Arc<dyn ShardSource>;
}

/// The buffers through which calls reach a device's shards.
pub struct HostCalls<D: Device> {
    shards: Arc<Shards<D>>,
    input: D::Operand,
    routes: D::Routes,
    scratch: D::Scratch,
    sums: D::Sums,
}

impl<D: Device> HostCalls<D> {
    pub fn new(shards: Arc<Shards<D>>) -> Self {
        Self {
            shards,
            input: Default::default(),
            routes: Default::default(),
            scratch: Default::default(),
            sums: Default::default(),
        }
    }
}

impl<D: Device> AnswerCalls for HostCalls<D> {
    fn answer(
        &mut self,
        layer: LayerId,
        adapters: &[Option<u32>],
        input: Operand,
        routes: Routes,
    ) -> Result<Cow<'_, Sums>, Error> {
        let device = &self.shards.device;
        let pairs = routes.pairs.clone();
        device.upload_call(input, routes, &mut self.input, &mut self.routes)?;
        let call = DeviceCall { layer, adapters, input: &self.input, routes: &self.routes };
        self.shards.run(&call, &pairs, &mut self.scratch, &mut self.sums)?;
        Ok(device.download_sums(&self.sums)?)
    }

    fn free_buffers(&mut self) {
        *self = Self::new(self.shards.clone());
    }

    fn counts(&self) -> TokenCounts {
        self.shards.counts()
    }

    fn lora_parts(&self) -> Arc<dyn LoraParts> {
        self.shards.clone()
    }

    fn source(&self) -> Arc<dyn ShardSource> {
        self.shards.clone()
    }
}

/// A device that runs a track's experts, without the track knowing its type.
pub trait ExpertDevice: Send {
    /// Returns the device's description and its numerics class.
    fn identity(&self) -> (String, String);
    fn is_host(&self) -> bool;
    /// Loads every shard of `tracks`.
    fn load_all(
        self: Box<Self>,
        model: Arc<Model>,
        tracks: Range<usize>,
        metrics: &Metrics,
    ) -> Result<Box<dyn AnswerCalls>, Error>;
}

impl<D: Device> ExpertDevice for D {
    fn identity(&self) -> (String, String) {
        (self.describe(), self.numerics())
    }

    fn is_host(&self) -> bool {
        self.caches_on_host()
    }

    fn load_all(
        self: Box<Self>,
        model: Arc<Model>,
        tracks: Range<usize>,
        metrics: &Metrics,
    ) -> Result<Box<dyn AnswerCalls>, Error> {
        let shards = Shards::new(Arc::new(*self), &model.spec, metrics)?;
        shards.load_all(&model, tracks)?;
        Ok(Box::new(HostCalls::new(shards)))
    }
}

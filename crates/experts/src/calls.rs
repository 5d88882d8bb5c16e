//! Calls that arrive in host memory: from the network, or from a track on another device.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::{Device, Operand, Routes, Sums};
use trackyard_metrics::Metrics;
use trackyard_model::{LayerId, Model};

use crate::{DeviceCall, Error, LoraParts, Shards, TokenCounts};

pub trait AnswerCalls: Send {
    /// Runs all pairs or none.
    fn answer(
        &mut self,
        layer: LayerId,
        adapters: &[Option<u32>],
        input: Operand,
        routes: Routes,
    ) -> Result<Cow<'_, Sums>, Error>;
    fn holds(&self, layer: LayerId, expert: usize) -> bool;
    /// Frees the buffers that have the last calls' rows.
    fn forget(&mut self);
    fn counts(&self) -> TokenCounts;
    fn parts(&self) -> Arc<dyn LoraParts>;
}

pub struct HostCalls<D: Device> {
    shards: Arc<Shards<D>>,
    input: D::Operand,
    routes: D::Routes,
    scratch: D::Scratch,
    sums: D::Sums,
}

impl<D: Device> HostCalls<D> {
    pub fn new(shards: Arc<Shards<D>>) -> Self {
        let (input, routes, scratch, sums) = Default::default();
        Self { shards, input, routes, scratch, sums }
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
        let (device, pairs) = (&self.shards.device, routes.pairs.clone());
        device.upload_call(input, routes, &mut self.input, &mut self.routes)?;
        let call = DeviceCall { layer, adapters, input: &self.input, routes: &self.routes };
        self.shards.run(&call, &pairs, &mut self.scratch, &mut self.sums)?;
        Ok(device.download_sums(&self.sums)?)
    }

    fn holds(&self, layer: LayerId, expert: usize) -> bool {
        self.shards.holds(layer, expert)
    }

    fn forget(&mut self) {
        *self = Self::new(self.shards.clone());
    }

    fn counts(&self) -> TokenCounts {
        self.shards.counts()
    }

    fn parts(&self) -> Arc<dyn LoraParts> {
        self.shards.clone()
    }
}

/// Any device, for a track that need not know which.
pub trait ExpertDevice: Send {
    /// Its description, and its numerics class.
    fn identity(&self) -> (String, String);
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

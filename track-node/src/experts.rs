//! A track's way to its experts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_experts::{AnswerCalls, DeviceCall, LoraParts, Shards};
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_model::{LayerId, Model};
use trackyard_placement::Overlap;

use crate::ExpertsAt;
use crate::dispatch::{Dispatcher, LayerCall};
use crate::metrics::ExpertMetrics;

pub(crate) enum Experts<D: Device> {
    Local(Arc<Shards<D>>),
    Beside(Box<dyn AnswerCalls>),
    Remote(Box<Dispatcher>),
}

impl<D: Device> Experts<D> {
    pub fn load(
        at: ExpertsAt,
        dispatcher: Option<Dispatcher>,
        device: &Arc<D>,
        model: &Arc<Model>,
        tracks: Range<usize>,
        metrics: &Metrics,
    ) -> Result<Self> {
        Ok(match at {
            ExpertsAt::Track => {
                let shards = Shards::new(device.clone(), &model.spec, metrics)?;
                shards.load_all(model, tracks)?;
                Self::Local(shards)
            }
            ExpertsAt::Device(other) => {
                Self::Beside(other.load_all(model.clone(), tracks, metrics)?)
            }
            ExpertsAt::Nodes => {
                let dispatcher = dispatcher.context("expert nodes need a cluster")?;
                Self::Remote(Box::new(dispatcher))
            }
        })
    }

    pub fn metrics(&self) -> ExpertMetrics {
        match self {
            Self::Local(shards) => ExpertMetrics::Local(shards.counts()),
            Self::Beside(experts) => ExpertMetrics::Local(experts.counts()),
            Self::Remote(dispatcher) => ExpertMetrics::Remote(dispatcher.metrics.clone()),
        }
    }

    /// Of those in this process.
    pub fn parts(&self) -> Option<Arc<dyn LoraParts>> {
        match self {
            Self::Local(shards) => Some(shards.clone()),
            Self::Beside(experts) => Some(experts.parts()),
            Self::Remote(_) => None,
        }
    }

    pub fn overlap(&self) -> Overlap {
        let Self::Remote(dispatcher) = self else { return Overlap::Nothing };
        dispatcher.overlap()
    }

    /// The sums are in `out` once [`Experts::collect`] has returned for this lane.
    pub fn call(
        &mut self,
        device: &D,
        (lane, layer, adapters): (usize, LayerId, &[Option<u32>]),
        (input, routes): (&D::Operand, &D::Routes),
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<()> {
        match self {
            // All are held, so the routes can stay on the device.
            Self::Local(shards) => {
                shards.run(&DeviceCall { layer, adapters, input, routes }, &[], scratch, out)?
            }
            Self::Beside(experts) => {
                let (input, routes) = device.download_call(input, routes)?;
                let sums =
                    experts.answer(layer, adapters, input.into_owned(), routes.into_owned())?;
                device.upload_sums(&mut sums.into_owned(), out)?;
            }
            Self::Remote(dispatcher) => {
                let (input, routes) = device.download_call(input, routes)?;
                dispatcher
                    .send(lane, LayerCall::new(layer, &input, routes.into_owned(), adapters))?;
            }
        }
        Ok(())
    }

    pub fn collect(&mut self, device: &D, lane: usize, out: &mut D::Sums) -> Result<()> {
        let Self::Remote(dispatcher) = self else { return Ok(()) };
        Ok(device.upload_sums(dispatcher.collect(lane)?, out)?)
    }

    /// Frees what still has the last steps' rows.
    pub fn forget(&mut self) {
        match self {
            Self::Local(_) => {}
            Self::Beside(experts) => experts.forget(),
            Self::Remote(dispatcher) => dispatcher.forget(),
        }
    }

    pub fn rest(&mut self) {
        if let Self::Remote(dispatcher) = self {
            dispatcher.rest();
        }
    }
}

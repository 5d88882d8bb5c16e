//! The operator's choice of where experts run, and the executors that follow from it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use trackyard_experts::{ExpertDevice, Shards};
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_model::Model;

use super::call::Executor;
use super::other_device::OtherDevice;
use super::this_device::ThisDevice;

pub enum ExpertsAt {
    /// The experts are on expert nodes, whose executor the caller adds.
    Nodes,
    /// The experts are on the track's own device.
    Track,
    /// The experts are on another device of this process.
    Device(Box<dyn ExpertDevice>),
}

impl ExpertsAt {
    /// Returns the description and the numerics class of a track on `device`.
    pub fn identity(&self, device: &impl Device) -> (String, String) {
        let (description, numerics) = device.identity();
        match self {
            Self::Nodes | Self::Track => (description, numerics),
            Self::Device(other) => {
                let other = other.identity();
                (format!("{description} + {}", other.0), format!("{numerics}+{}", other.1))
            }
        }
    }

    /// Loads the experts of `tracks` that are to be in this process, and returns their executors.
    pub fn load<D: Device>(
        self,
        device: &Arc<D>,
        model: &Arc<Model>,
        tracks: Range<usize>,
        metrics: &Metrics,
    ) -> Result<Vec<Box<dyn Executor<D>>>> {
        Ok(match self {
            Self::Nodes => Vec::new(),
            Self::Track => {
                let shards = Shards::new(device.clone(), &model.spec, metrics)?;
                shards.load_all(model, tracks)?;
                vec![Box::new(ThisDevice::new(shards))]
            }
            Self::Device(other) => {
                vec![Box::new(OtherDevice::new(other.load_all(model.clone(), tracks, metrics)?))]
            }
        })
    }
}

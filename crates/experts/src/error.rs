//! The errors of loading and running shards.

use trackyard_model::LayerId;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model has no expert {expert} in {layer}")]
    NoSuchShard { layer: LayerId, expert: usize },
    #[error("expert {expert} of {layer} is not held here")]
    NotHeld { layer: LayerId, expert: usize },
    #[error("an adapter's part of {0} is not held here")]
    NoPart(LayerId),
    #[error(transparent)]
    Model(#[from] trackyard_model::Error),
    #[error(transparent)]
    Device(#[from] trackyard_kernels::Error),
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
}

/// Returns whether a device has failed for good, which must end its node.
pub fn is_device_lost(error: &(dyn std::error::Error + 'static)) -> bool {
    let wrapped = error.downcast_ref().and_then(|error| match error {
        Error::Device(cause) => Some(cause),
        _ => None,
    });
    matches!(wrapped.or(error.downcast_ref()), Some(trackyard_kernels::Error::Lost(_)))
}

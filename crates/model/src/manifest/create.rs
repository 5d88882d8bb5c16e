//! Makes a [`Manifest`] by reading a checkpoint and its adapters.

use super::{Listing, Manifest};
use crate::{Adapter, Checkpoint, Error, Fetch, Result};

impl Manifest {
    /// Reads and hashes every weights file of the checkpoint and the adapters.
    pub async fn of(checkpoint: &Checkpoint, adapters: Vec<Adapter>) -> Result<Self> {
        let (files, config) = (checkpoint.files(Fetch::Ranges).await?, checkpoint.config.clone());
        let weights = checkpoint.spec.weights.name().into();
        let list = move || {
            let adapters = adapters.iter().map(|adapter| {
                Ok((adapter.pin.clone(), Listing::of(&adapter.config_text, &adapter.files)?))
            });
            let adapters = adapters.collect::<Result<_>>()?;
            Ok(Self { weights, model: Listing::of(&config, &files)?, adapters })
        };
        let listed = tokio::task::spawn_blocking(list).await;
        listed.map_err(|cause| Error::model(&checkpoint.source, cause))?
    }
}

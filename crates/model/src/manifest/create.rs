//! Makes a [`Manifest`] by reading a checkpoint and its adapters.

use super::{Listing, Manifest};
use crate::files::safetensors_bytes;
use crate::{Adapter, Checkpoint, Error, Fetch, Result};

impl Manifest {
    /// Reads and hashes every weights file of the checkpoint and the adapters.
    pub async fn of(checkpoint: &Checkpoint, adapters: Vec<Adapter>) -> Result<Self> {
        let (files, config) = (checkpoint.files(Fetch::Ranges).await?, checkpoint.config.clone());
        let weights = checkpoint.spec.weights.name().into();
        let container = checkpoint.container.clone();
        let list = move || {
            let adapters = adapters.iter().map(|adapter| {
                let listing = Listing::of(&adapter.config_text, &adapter.files, safetensors_bytes)?;
                Ok((adapter.pin.clone(), listing))
            });
            let adapters = adapters.collect::<Result<_>>()?;
            let model = Listing::of(&config, &files, |file| container.file_bytes(file))?;
            Ok(Self { weights, model, adapters })
        };
        let listed = tokio::task::spawn_blocking(list).await;
        listed.map_err(|cause| Error::model(&checkpoint.source, cause))?
    }
}

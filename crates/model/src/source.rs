//! Finding a checkpoint, and pinning which one it is.

use std::path::{Path, PathBuf};

use trackyard_kernels::WeightFormat;

use crate::error::read_json;
use crate::hub::Snapshot;
use crate::tensors::Tensors;
use crate::{Error, Model, ModelSpec, Result, families};

/// A model whose config has been read. Its other files are fetched only when a role needs them.
pub struct Checkpoint {
    /// A hub id, or a folder's absolute path.
    pub source: String,
    /// The hub commit, or the folder's fingerprint.
    pub pin: String,
    pub spec: ModelSpec,
    folder: PathBuf,
    hub: Option<Snapshot>,
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl ModelSpec {
    /// From a `config.json`, or from the one in a folder.
    pub fn read(path: &Path, weights: WeightFormat) -> Result<Self> {
        let path = &if path.is_dir() { path.join("config.json") } else { path.into() };
        families::spec(read_json(path)?, weights).map_err(|cause| Error::file(path, cause))
    }

    pub fn from_config(config: serde_json::Value, weights: WeightFormat) -> Result<Self> {
        families::spec(config, weights).map_err(|cause| Error::model("config", cause))
    }
}

impl Checkpoint {
    /// `model` is a folder or else a hub id. `revision` applies to the hub only.
    pub async fn find(model: &str, revision: Option<&str>, weights: WeightFormat) -> Result<Self> {
        if Path::new(model).is_dir() {
            if revision.is_some() {
                return Err(Error::model(model, "it is a folder, which has no revisions"));
            }
            Self::in_folder(model, weights)
        } else if is_hub_id(model) {
            Self::on_hub(model, revision.unwrap_or("main"), weights).await
        } else {
            Err(Error::model(model, "it is neither a folder nor a hub id like owner/name"))
        }
    }

    /// Finds what another node found, and refuses anything else.
    pub async fn find_pinned(source: &str, pin: &str, weights: WeightFormat) -> Result<Self> {
        let found = match is_hub_id(source) {
            true => Self::on_hub(source, pin, weights).await?,
            false => Self::in_folder(source, weights)?,
        };
        if found.pin != pin {
            let cause = format!("this copy is {}, but the cluster serves {pin}", found.pin);
            return Err(Error::model(source, cause));
        }
        Ok(found)
    }

    async fn on_hub(id: &str, revision: &str, weights: WeightFormat) -> Result<Self> {
        let snapshot = Snapshot::open(id, revision).await?;
        let (pin, folder) = (snapshot.commit.clone(), snapshot.folder.clone());
        let spec = ModelSpec::read(&folder, weights)?;
        Ok(Self { source: id.into(), pin, spec, folder, hub: Some(snapshot) })
    }

    fn in_folder(path: &str, weights: WeightFormat) -> Result<Self> {
        // Not canonical: a symbolic link is how hosts give one name to different mounts.
        let folder = std::path::absolute(path).map_err(|cause| Error::model(path, cause))?;
        let folder: PathBuf = folder.components().collect();
        let spec = ModelSpec::read(&folder, weights)?;
        let config = folder.join("config.json");
        let config = std::fs::read(&config).map_err(|cause| Error::file(&config, cause))?;
        let pin = Tensors::open(&folder)?.fingerprint(&config)?;
        Ok(Self { source: folder.display().to_string(), pin, spec, folder, hub: None })
    }

    /// The folder with the tokenizer and the chat template.
    pub async fn text_files(&self) -> Result<&Path> {
        if let Some(snapshot) = &self.hub {
            snapshot.fetch_text_files().await?;
        }
        Ok(&self.folder)
    }

    pub async fn weights(&self) -> Result<Model> {
        if let Some(snapshot) = &self.hub {
            snapshot.fetch_weights().await?;
        }
        Model::new(self.spec.clone(), Tensors::open(&self.folder)?)
    }
}

//! A LoRA adapter as PEFT saves it, in a folder or on the hub.

mod config;
mod layout;
mod modules;
mod packing;
mod sizes;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::config::Config;
pub use self::layout::LoraTarget;
use self::modules::{Module, Site};
use crate::config::{parse_json, read_text};
use crate::files::{TensorIndex, WeightsFile, WeightsFiles, index_safetensors};
use crate::hub::{HubFile, Snapshot, is_hub_id};
use crate::manifest::{Listing, Manifest};
use crate::{Error, ModelSpec, Result};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A LoRA adapter whose modules have been checked against a model.
pub struct Adapter {
    /// A hub id, or a folder's absolute path.
    pub source: String,
    /// The hub commit, or the folder's fingerprint.
    pub pin: String,
    pub(crate) config_text: String,
    pub(crate) files: WeightsFiles,
    config: Config,
    tensors: TensorIndex,
    modules: BTreeMap<Site, Module>,
}

/// An adapter's pin, and what a manifest lists under that pin.
struct Listed {
    pin: String,
    listing: Listing,
}

fn refusal(adapter: &str, cause: impl ToString) -> Error {
    Error::Adapter { adapter: adapter.into(), cause: cause.to_string() }
}

impl Adapter {
    /// Finds the adapter at `path`, a folder or else a hub id. `model` is the base model's source.
    pub async fn find(path: &str, model: &str, spec: Arc<ModelSpec>) -> Result<Self> {
        let adapter = if Path::new(path).is_dir() {
            let folder = std::path::absolute(path).map_err(|cause| refusal(path, cause))?;
            let folder: PathBuf = folder.components().collect();
            Self::open(&folder.display().to_string(), None, None, spec).await?
        } else if is_hub_id(path) {
            Self::open(path, Some(Snapshot::open(path, "main", CONFIG_FILE).await?), None, spec)
                .await?
        } else {
            return Err(refusal(path, "it is neither a folder nor a hub id like owner/name"));
        };
        adapter.config.check_base(model).map_err(|cause| refusal(path, cause))?;
        Ok(adapter)
    }

    /// Opens the adapter that another node has found.
    pub async fn pinned(
        source: &str,
        pin: &str,
        manifest: Option<&Manifest>,
        spec: Arc<ModelSpec>,
    ) -> Result<Self> {
        let listed = manifest.map(|it| {
            it.adapter(pin).map(|listing| Listed { pin: pin.into(), listing: listing.clone() })
        });
        let listed = listed.transpose().map_err(|cause| refusal(source, cause))?;
        let hub = is_hub_id(source).then(|| Snapshot::at(source, pin)).transpose()?;
        let adapter = Self::open(source, hub, listed, spec).await?;
        if adapter.pin != pin {
            let cause = format!("this copy is {}, but the cluster serves {pin}", adapter.pin);
            return Err(refusal(source, cause));
        }
        Ok(adapter)
    }

    async fn open(
        source: &str,
        hub: Option<Snapshot>,
        listed: Option<Listed>,
        spec: Arc<ModelSpec>,
    ) -> Result<Self> {
        let (source, hub) = (source.to_owned(), hub.map(Arc::new));
        let folder = hub.as_ref().map_or(source.clone().into(), |hub| hub.folder.clone());
        if let Some(hub) = &hub {
            hub.require(CONFIG_FILE).await?;
        }
        let (commit, name) = (hub.as_ref().map(|hub| hub.commit.clone()), source.clone());
        let hub_file =
            hub.map(|snapshot| HubFile { snapshot, name: WEIGHTS_FILE.into(), keeps_ranges: true });
        let open = move || {
            let path = folder.join(CONFIG_FILE);
            let text = read_text(&path)?;
            let file = WeightsFile::new(folder.join(WEIGHTS_FILE), hub_file);
            let mut files = WeightsFiles::from([(WEIGHTS_FILE.into(), file)]);
            if let Some(Listed { listing, .. }) = &listed {
                let checked =
                    listing.check_config(&text).and_then(|()| listing.enforce(&mut files));
                checked.map_err(|cause| refusal(&source, cause))?;
            }
            let config = Config::read(&parse_json(&text, &path)?);
            let config = config.map_err(|cause| refusal(&source, cause))?;
            let tensors = index_safetensors(files.values().cloned())?;
            let modules = modules::find(&tensors, &config, &spec);
            let modules = modules.map_err(|cause| refusal(&source, cause))?;
            let known = commit.or(listed.map(|listed| listed.pin));
            let pin = known.map_or_else(|| tensors.fingerprint(text.as_bytes()), Ok)?;
            Ok(Self { source, pin, config_text: text, files, config, tensors, modules })
        };
        tokio::task::spawn_blocking(open).await.map_err(|cause| refusal(&name, cause))?
    }

    /// Returns whether the adapter changes routed experts.
    pub fn has_experts(&self) -> bool {
        self.modules.keys().any(Site::is_routed)
    }
}

//! Finds a checkpoint in a folder or on the hub, pins which one it is, and opens its weights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::config::{parse_json, read_text};
use crate::families::HasTensor;
use crate::files::{WeightsFile, WeightsFiles, index_folder, index_safetensors};
use crate::folder::files_in;
use crate::hub::{HubFile, OPTIONAL_TEXT_FILES, Snapshot, TOKENIZER_FILES, is_hub_id};
use crate::manifest::{Listing, Manifest};
use crate::sources::{CompressedSource, PlainSource, TensorSource};
use crate::{Compression, Error, Model, ModelSpec, Result, Weights, families};

/// The number of files that download at a time. One connection seldom fills a fast link.
const DOWNLOADS_AT_ONCE: usize = 4;

/// A model whose config has been read. Its other files are fetched only when a role needs them.
pub struct Checkpoint {
    /// A hub id, or a folder's absolute path.
    pub source: String,
    /// The hub commit, or the folder's fingerprint.
    pub pin: String,
    /// The text of the checkpoint's `config.json`.
    pub config: String,
    /// The spec from the config alone, whose tensor names are a guess. The spec of a [`Model`] has
    /// the names that the files use.
    pub spec: ModelSpec,
    /// The number of track nodes in a group.
    nodes: usize,
    folder: PathBuf,
    hub: Option<Arc<Snapshot>>,
    listing: Option<Listing>,
}

/// How to get weights from the hub that its cache on this machine lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    /// Downloads whole files into the hub's cache.
    WholeFiles,
    /// Fetches only the ranges that are read, each time that they are read.
    Ranges,
    /// Fetches only the ranges that are read, and keeps them on disk.
    KeptRanges,
}

impl ModelSpec {
    /// Reads the spec from a `config.json`, or from the one in a folder.
    pub fn read(path: &Path, weights: Option<Weights>) -> Result<Self> {
        let path = &if path.is_dir() { path.join("config.json") } else { path.into() };
        Self::parse(&read_text(path)?, path, weights, &|_| false)
    }

    /// Reads only the config of `model`, which is a `config.json`, its folder or a hub id.
    pub async fn find(model: &str, weights: Option<Weights>) -> Result<Self> {
        let path = Path::new(model);
        if path.exists() || !is_hub_id(model) || model.ends_with(".json") {
            return Self::read(path, weights);
        }
        Self::read(&Snapshot::open(model, "main", "config.json").await?.folder, weights)
    }

    fn parse(config: &str, path: &Path, weights: Option<Weights>, has: HasTensor) -> Result<Self> {
        families::spec(&parse_json(config, path)?, weights, has)
            .map_err(|cause| Error::file(path, cause))
    }

    pub fn from_config(config: serde_json::Value, weights: Option<Weights>) -> Result<Self> {
        families::spec(&config, weights, &|_| false).map_err(|cause| Error::model("config", cause))
    }
}

impl Checkpoint {
    /// Finds `model`, which is a folder or else a hub id. `revision` applies to the hub only.
    pub async fn find(
        model: &str,
        revision: Option<&str>,
        weights: Option<Weights>,
    ) -> Result<Self> {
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

    /// Returns the checkpoint that another node has found, without asking the hub or the folder.
    pub fn pinned(source: &str, pin: &str, config: &str, weights: Option<Weights>) -> Result<Self> {
        let hub = is_hub_id(source).then(|| Snapshot::at(source, pin)).transpose()?;
        let folder = hub.as_ref().map_or(source.into(), |snapshot| snapshot.folder.clone());
        let spec = ModelSpec::parse(config, &folder.join("config.json"), weights, &|_| false)?;
        if !spec.is_compressed() && !Weights::AT_LOAD.contains(&spec.weights) {
            let cause = format!("for {0}, first run trackyard compress --format {0}", spec.weights);
            return Err(Error::model(source, cause));
        }
        let (source, pin, config) = (source.into(), pin.into(), config.into());
        Ok(Self {
            source,
            pin,
            config,
            spec,
            nodes: 1,
            folder,
            hub: hub.map(Arc::new),
            listing: None,
        })
    }

    /// Returns the hub commit, or `None` for a checkpoint in a folder.
    pub fn revision(&self) -> Option<&str> {
        self.hub.as_ref().map(|_| &self.pin[..])
    }

    /// Returns the model's folder, or its snapshot in the hub's cache.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Splits the model for a track group of `nodes` nodes.
    pub fn for_group(self, nodes: usize) -> Result<Self> {
        Ok(Self { spec: self.spec.for_group(nodes)?, nodes, ..self })
    }

    /// Checks the config against the manifest now, and the weights whenever they are read.
    pub fn checked_against(self, manifest: Option<&Manifest>) -> Result<Self> {
        let listing = manifest.map(|manifest| {
            let listing = manifest.model(self.spec.weights.name())?;
            listing.check_config(&self.config).map(|()| listing.clone())
        });
        let listing = listing.transpose().map_err(|cause| Error::model(&self.source, cause))?;
        Ok(Self { listing, ..self })
    }

    async fn on_hub(id: &str, revision: &str, weights: Option<Weights>) -> Result<Self> {
        let snapshot = Snapshot::open(id, revision, "config.json").await?;
        let config = read_text(&snapshot.folder.join("config.json"))?;
        let found = Self::pinned(id, &snapshot.commit, &config, weights)?;
        // This snapshot already knows whether the hub answers.
        Ok(Self { hub: Some(Arc::new(snapshot)), ..found })
    }

    fn in_folder(path: &str, weights: Option<Weights>) -> Result<Self> {
        // Symbolic links stay unresolved, since hosts use them to give different mounts one name.
        let folder = std::path::absolute(path).map_err(|cause| Error::model(path, cause))?;
        let folder: PathBuf = folder.components().collect();
        if folder.join(Compression::JOB_FILE).exists() {
            return Err(Error::model(
                path,
                "its compression is unfinished; run that command again",
            ));
        }
        let config = read_text(&folder.join("config.json"))?;
        let mut found = Self::pinned(&folder.display().to_string(), "", &config, weights)?;
        found.pin = index_folder(&folder)?.fingerprint(config.as_bytes())?;
        Ok(found)
    }

    /// Returns the folder with the tokenizer and the chat template, which it downloads if need be.
    pub async fn text_files(&self) -> Result<&Path> {
        if let Some(snapshot) = &self.hub {
            snapshot.fetch_text_files().await?;
        }
        Ok(&self.folder)
    }

    /// Returns the path of each tokenizer and template file that exists, and its relative name.
    pub async fn text_file_names(&self) -> Result<Vec<(PathBuf, &'static str)>> {
        let folder = self.text_files().await?;
        let names = OPTIONAL_TEXT_FILES.into_iter().chain(TOKENIZER_FILES);
        Ok(names.map(|name| (folder.join(name), name)).filter(|(path, _)| path.exists()).collect())
    }

    /// Returns whether this machine has all the weights.
    pub fn is_on_disk(&self) -> bool {
        files_in(&self.folder).is_ok_and(|files| files.iter().all(|f| self.folder.join(f).exists()))
    }

    pub(crate) async fn files(&self, fetch: Fetch) -> Result<WeightsFiles> {
        let names = match &self.hub {
            Some(snapshot) => snapshot.weight_files().await?,
            None if self.folder.is_dir() => files_in(&self.folder)?,
            None => return Err(Error::model(&self.source, "this machine has no such folder")),
        };
        if let Some(snapshot) = self.hub.as_ref().filter(|_| fetch == Fetch::WholeFiles) {
            let names = futures::stream::iter(names.clone()).map(Ok);
            let download = |name: String| async move { snapshot.require(&name).await };
            names.try_for_each_concurrent(DOWNLOADS_AT_ONCE, download).await?;
        }
        let keeps_ranges = fetch == Fetch::KeptRanges;
        let mut files = WeightsFiles::new();
        for name in names {
            let hub_file = self.hub.clone().map(|snapshot| HubFile {
                snapshot,
                name: name.clone(),
                keeps_ranges,
            });
            files.insert(name.clone(), WeightsFile::new(self.folder.join(name), hub_file));
        }
        if let Some(listing) = &self.listing {
            listing.enforce(&mut files).map_err(|cause| Error::model(&self.source, cause))?;
        }
        Ok(files)
    }

    /// Opens the weights. It refuses a folder that has other weights than the pinned ones.
    pub async fn weights(&self, fetch: Fetch) -> Result<Model> {
        let files = self.files(fetch).await?;
        let (pin, source, config) = (self.pin.clone(), self.source.clone(), self.config.clone());
        // A manifest covers more than a fingerprint, whose samples would each cost a mebibyte.
        let needs_fingerprint = self.hub.is_none() && self.listing.is_none();
        let (weights, nodes) = (Some(self.spec.weights), self.nodes);
        let formats = self.spec.stored_formats.clone();
        let path = self.folder.join("config.json");
        let open = move || {
            let index = index_safetensors(files.into_values())?;
            if needs_fingerprint {
                let found = index.fingerprint(read_text(&path)?.as_bytes())?;
                if found != pin {
                    let cause = format!("this copy is {found}, but the cluster serves {pin}");
                    return Err(Error::model(&source, cause));
                }
            }
            let compression = Compression::of(&parse_json(&config, &path)?).ok().flatten();
            let tensors: Box<dyn TensorSource> = match compression {
                None => Box::new(PlainSource { index, formats }),
                Some(compression) if compression.digest == index.checksums_digest()? => {
                    Box::new(CompressedSource { index })
                }
                Some(_) => {
                    let cause = "its weights files are not those that its config was made with";
                    return Err(Error::model(&source, cause));
                }
            };
            let spec = ModelSpec::parse(&config, &path, weights, &|name| tensors.has(name))?;
            Model::new(spec, nodes, tensors)
        };
        tokio::task::spawn_blocking(open)
            .await
            .map_err(|cause| Error::model(&self.source, cause))?
    }
}

//! Finding a checkpoint, and pinning which one it is.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::error::{parse_json, read_text};
use crate::families::HasTensor;
use crate::file::{Files, WeightsFile};
use crate::hub::{OPTIONAL_TEXT_FILES, Remote, Snapshot, TOKENIZER_FILES};
use crate::manifest::{Listing, Manifest};
use crate::tensors::{Tensors, files_in};
use crate::{Compression, Error, Model, ModelSpec, Result, Weights, families};

/// One connection to the hub's storage seldom fills a fast link.
const DOWNLOADS_AT_ONCE: usize = 4;

/// A model whose config has been read. Its other files are fetched only when a role needs them.
pub struct Checkpoint {
    /// A hub id, or a folder's absolute path.
    pub source: String,
    /// The hub commit, or the folder's fingerprint.
    pub pin: String,
    /// The text of its `config.json`.
    pub config: String,
    /// Its tensors' names are a guess. Those in a [`Model`] are the ones that the files have.
    pub spec: ModelSpec,
    nodes: usize,
    folder: PathBuf,
    hub: Option<Arc<Snapshot>>,
    listing: Option<Listing>,
}

/// How to get weights from the hub that its cache on this machine lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    WholeFiles,
    /// Only what is read, each time that it is.
    Ranges,
    /// Only what is read, and only once.
    KeptRanges,
}

pub(crate) fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl ModelSpec {
    /// From a `config.json`, or from the one in a folder.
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
    /// `model` is a folder or else a hub id. `revision` applies to the hub only.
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

    /// What another node has found. This needs neither the hub nor the folder yet.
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

    /// The commit, unless it is a folder.
    pub fn revision(&self) -> Option<&str> {
        self.hub.as_ref().map(|_| &self.pin[..])
    }

    /// The model's folder, or its snapshot in the hub's cache.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// For a group of so many track nodes.
    pub fn for_group(self, nodes: usize) -> Result<Self> {
        Ok(Self { spec: self.spec.for_group(nodes)?, nodes, ..self })
    }

    /// Refuses whatever differs from the manifest, now or when it is read.
    pub fn held_to(self, manifest: Option<&Manifest>) -> Result<Self> {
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
        // Not canonical: a symbolic link is how hosts give one name to different mounts.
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
        found.pin = Tensors::in_folder(&folder)?.fingerprint(config.as_bytes())?;
        Ok(found)
    }

    /// The folder with the tokenizer and the chat template.
    pub async fn text_files(&self) -> Result<&Path> {
        if let Some(snapshot) = &self.hub {
            snapshot.fetch_text_files().await?;
        }
        Ok(&self.folder)
    }

    /// Those that this machine has of them, each with its place in the folder.
    pub async fn text_file_names(&self) -> Result<Vec<(PathBuf, &'static str)>> {
        let folder = self.text_files().await?;
        let names = OPTIONAL_TEXT_FILES.into_iter().chain(TOKENIZER_FILES);
        Ok(names.map(|name| (folder.join(name), name)).filter(|(path, _)| path.exists()).collect())
    }

    /// Whether this machine has all the weights.
    pub fn is_on_disk(&self) -> bool {
        files_in(&self.folder).is_ok_and(|files| files.iter().all(|f| self.folder.join(f).exists()))
    }

    pub(crate) async fn files(&self, fetch: Fetch) -> Result<Files> {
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
        let (mut files, keep) = (Files::new(), fetch == Fetch::KeptRanges);
        for name in names {
            let remote =
                self.hub.clone().map(|snapshot| Remote { snapshot, name: name.clone(), keep });
            files.insert(name.clone(), WeightsFile::new(self.folder.join(name), remote));
        }
        if let Some(listing) = &self.listing {
            listing.hold(&mut files).map_err(|cause| Error::model(&self.source, cause))?;
        }
        Ok(files)
    }

    /// Refuses a folder that has other weights than those pinned.
    pub async fn weights(&self, fetch: Fetch) -> Result<Model> {
        let files = self.files(fetch).await?;
        let (pin, source, config) = (self.pin.clone(), self.source.clone(), self.config.clone());
        // A manifest covers more than a fingerprint, whose samples would each cost a mebibyte.
        let needs_fingerprint = self.hub.is_none() && self.listing.is_none();
        let (weights, nodes, path) =
            (Some(self.spec.weights), self.nodes, self.folder.join("config.json"));
        let open = move || {
            let tensors = Tensors::open(files.into_values())?;
            if needs_fingerprint {
                let found = tensors.fingerprint(read_text(&path)?.as_bytes())?;
                if found != pin {
                    let cause = format!("this copy is {found}, but the cluster serves {pin}");
                    return Err(Error::model(&source, cause));
                }
            }
            let compression = Compression::of(&parse_json(&config, &path)?).ok().flatten();
            if compression.map(|it| tensors.digest().map(|found| found == it.digest)).transpose()?
                == Some(false)
            {
                return Err(Error::model(
                    &source,
                    "its weights files are not those that its config was made with",
                ));
            }
            let spec = ModelSpec::parse(&config, &path, weights, &|name| tensors.has(name))?;
            Model::new(spec, nodes, tensors)
        };
        tokio::task::spawn_blocking(open)
            .await
            .map_err(|cause| Error::model(&self.source, cause))?
    }
}

//! Finds a checkpoint on this machine or on the hub, pins which one it is, and opens its weights.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::config::parse_json;
use crate::containers::{self, Container, Opening, TextFolder};
use crate::families::HasTensor;
use crate::files::WeightsFiles;
use crate::hub::blocking;
use crate::manifest::{Listing, Manifest};
use crate::{Error, Model, ModelSpec, Result, Weights, families};

/// The number of files that download at a time. One connection seldom fills a fast link.
const DOWNLOADS_AT_ONCE: usize = 4;

/// A model whose config has been read. Its other files are fetched only when a role needs them.
pub struct Checkpoint {
    /// A hub id or a folder's absolute path. For GGUF it is the first file's absolute path, or a
    /// hub id, a colon and that file's path in the repository.
    pub source: String,
    /// The fingerprint of local files, or the hub commit. For GGUF, a digest of the file's name
    /// follows the commit.
    pub pin: String,
    /// The text of the checkpoint's `config.json`. For GGUF it is made from the header.
    pub config: String,
    /// The spec from the config alone, whose tensor names are a guess. The spec of a [`Model`] has
    /// the names that the files use.
    pub spec: ModelSpec,
    /// The number of track nodes in a group.
    nodes: usize,
    pub(crate) container: Arc<dyn Container>,
    listing: Option<Listing>,
}

/// How to get weights from the hub that its cache on this machine lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    /// Downloads whole files into the hub's cache.
    WholeFiles,
    /// Fetches only the ranges that are read, each time that they are read.
    Ranges,
    /// Fetches only the ranges that are read, and keeps them on disk. It downloads the files that
    /// hold tables.
    KeptRanges,
}

/// Returns whether a path is meant as a `config.json`, which may have any name.
fn is_config(path: &Path) -> bool {
    if !path.is_file() {
        // A pipe can be read only once, and only a config is read that way.
        return !path.is_dir()
            && (path.exists() || path.extension().is_some_and(|it| it == "json"));
    }
    let mut start = [0; 4];
    let is_read = std::fs::File::open(path).and_then(|mut it| it.read_exact(&mut start)).is_ok();
    !(is_read && start == *b"GGUF") && path.extension().is_none_or(|it| it != "gguf")
}

impl ModelSpec {
    /// Reads the spec from a `config.json`, a GGUF file's header, or a folder with either.
    pub fn read(path: &Path, weights: Option<Weights>) -> Result<Self> {
        match path.to_str().filter(|name| !is_config(path) && containers::is_local(name)) {
            Some(model) => Self::of(&*containers::find(model, None)?, weights),
            None => {
                Self::parse(&containers::read_config(path, || Ok(()))?, path, weights, &|_| false)
            }
        }
    }

    /// Reads only the config or the header of `model`, which may also be on the hub.
    pub async fn find(model: &str, weights: Option<Weights>) -> Result<Self> {
        let own = model.to_owned();
        blocking(model, move || match is_config(own.as_ref()) {
            true => Self::read(own.as_ref(), weights),
            false => Self::of(&*containers::find(&own, None)?, weights),
        })
        .await
    }

    fn of(container: &dyn Container, weights: Option<Weights>) -> Result<Self> {
        Self::parse(&container.config()?, &container.config_path(), weights, &|_| false)
    }

    fn parse(config: &str, path: &Path, weights: Option<Weights>, has: HasTensor) -> Result<Self> {
        families::spec(&containers::without_fence(parse_json(config, path)?), weights, has)
            .map_err(|cause| Error::file(path, cause))
    }

    pub fn from_config(config: serde_json::Value, weights: Option<Weights>) -> Result<Self> {
        families::spec(&config, weights, &|_| false).map_err(|cause| Error::model("config", cause))
    }
}

impl Checkpoint {
    /// Finds `model`, which is a folder, a GGUF file or else a hub id. A colon and a quantization
    /// choose among the GGUF files of a folder or a repository. `revision` applies to the hub only.
    pub async fn find(
        model: &str,
        revision: Option<&str>,
        weights: Option<Weights>,
    ) -> Result<Self> {
        let (own, revision) = (model.to_owned(), revision.map(String::from));
        blocking(model, move || {
            let container = containers::find(&own, revision.as_deref())?;
            let found = Self::new(container.clone(), "", &container.config()?, weights)?;
            Ok(Self { pin: container.pin(&found.config)?, ..found })
        })
        .await
    }

    /// Returns the checkpoint that another node has found, without asking the hub or the folder.
    pub fn pinned(source: &str, pin: &str, config: &str, weights: Option<Weights>) -> Result<Self> {
        Self::new(containers::pinned(source, pin, config)?, pin, config, weights)
    }

    fn new(
        container: Arc<dyn Container>,
        pin: &str,
        config: &str,
        weights: Option<Weights>,
    ) -> Result<Self> {
        let source = container.source();
        let spec = ModelSpec::parse(config, &container.config_path(), weights, &|_| false)?;
        let is_made_at_load = !spec.weights.needs_compression();
        if !spec.is_compressed() && !is_made_at_load {
            let cause = format!("for {0}, first run trackyard compress --format {0}", spec.weights);
            return Err(Error::model(&source, cause));
        }
        let (pin, config) = (pin.into(), config.into());
        Ok(Self { source, pin, config, spec, nodes: 1, container, listing: None })
    }

    /// Returns whether [`Checkpoint::find`] would look for `model` on the hub.
    pub fn is_on_hub(model: &str) -> bool {
        !containers::is_local(model)
    }

    /// Returns the commit of a checkpoint's `source` and `pin`, if it is in the hub repository that
    /// `model` names.
    pub fn pinned_revision<'a>(model: &str, source: &str, pin: &'a str) -> Option<&'a str> {
        containers::pinned_commit(model, source, pin)
    }

    pub fn is_gguf(&self) -> bool {
        containers::is_from_gguf(&self.config)
    }

    /// Returns the hub commit, or `None` for a checkpoint on this machine.
    pub fn revision(&self) -> Option<&str> {
        self.container.place().hub.as_ref().map(|snapshot| &snapshot.commit[..])
    }

    /// Returns the folder with the model's files, or its snapshot in the hub's cache.
    pub fn folder(&self) -> &Path {
        &self.container.place().folder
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

    /// Returns the folder with the tokenizer and the chat template, which it downloads or generates
    /// if need be.
    pub async fn text_files(&self) -> Result<TextFolder> {
        let (container, config) = (self.container.clone(), self.config.clone());
        blocking(&self.source, move || container.text_files(&config)).await
    }

    /// Refuses this checkpoint as a draft model if `target` numbers its tokens differently.
    pub async fn check_same_tokens(&self, target: &Self) -> Result<()> {
        let (own, other) = (self.text_files().await?, target.text_files().await?);
        if blocking(&self.source, move || own.has_other_tokens_than(&other)).await? {
            let cause = format!("it cannot draft for {}, which has other tokens", target.source);
            return Err(Error::model(&self.source, cause));
        }
        Ok(())
    }

    /// Returns whether this machine has all the weights.
    pub fn is_on_disk(&self) -> bool {
        self.container.is_on_disk()
    }

    /// Brings these files into the hub's cache, if the checkpoint is on the hub.
    async fn download(&self, names: Vec<String>) -> Result<()> {
        let Some(snapshot) = &self.container.place().hub else { return Ok(()) };
        let download = |name: String| async move { snapshot.require(&name).await };
        futures::stream::iter(names)
            .map(Ok)
            .try_for_each_concurrent(DOWNLOADS_AT_ONCE, download)
            .await
    }

    pub(crate) async fn files(&self, fetch: Fetch) -> Result<WeightsFiles> {
        let (container, place) = (self.container.clone(), self.container.place());
        let names = blocking(&self.source, move || container.file_names()).await?;
        if fetch == Fetch::WholeFiles {
            self.download(names.clone()).await?;
        }
        let file = |name: String| (name.clone(), place.file(&name, fetch == Fetch::KeptRanges));
        let mut files = names.into_iter().map(file).collect();
        if let Some(listing) = &self.listing {
            listing.enforce(&mut files).map_err(|cause| Error::model(&self.source, cause))?;
        }
        Ok(files)
    }

    /// Opens the weights. It refuses local files that are not the pinned ones.
    pub async fn weights(&self, fetch: Fetch) -> Result<Model> {
        let files = self.files(fetch).await?;
        let (container, config) = (self.container.clone(), self.config.clone());
        // A manifest covers more than a fingerprint, whose samples would each cost a mebibyte.
        let needs_fingerprint = self.revision().is_none() && self.listing.is_none();
        let pin = needs_fingerprint.then(|| self.pin.clone());
        let (weights, nodes) = (Some(self.spec.weights), self.nodes);
        let formats = self.spec.stored_formats.clone();
        let guessed: Vec<_> = self.spec.shards().map(|(.., mlp)| mlp.formats).collect();
        let paths: Vec<_> =
            files.iter().map(|(name, it)| (name.clone(), it.path.clone())).collect();
        let model = blocking(&self.source, move || {
            let opening = Opening { files, config: &config, formats, fingerprint: pin.as_deref() };
            let (tensors, path) = (container.open(opening)?, container.config_path());
            let spec = ModelSpec::parse(&config, &path, weights, &|name| tensors.has(name))?;
            spec.check_expert_formats(&guessed)?;
            Model::new(spec, nodes, tensors)
        })
        .await?;
        // A token cannot wait for the hub, so a track needs the whole of each table.
        if fetch == Fetch::KeptRanges {
            let tables = model.table_files()?;
            let names = paths.into_iter().filter(|(_, path)| tables.contains(path));
            self.download(names.map(|(name, _)| name).collect()).await?;
        }
        Ok(model)
    }
}

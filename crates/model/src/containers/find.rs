//! Turns what `--model` says, or a cluster's record of it, into a container.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::container::Container;
use super::gguf::{Gguf, PIN_SEPARATOR, is_from_gguf};
use super::place::Place;
use super::safetensors::Safetensors;
use crate::disk::is_inside;
use crate::folder::{CONFIG_FILE, INDEX_FILE, SINGLE_FILE, names_under};
use crate::gguf::{choose, has_model};
use crate::hub::{Snapshot, is_hub_id};
use crate::{Compression, Error, Result};

/// What a model's name refers to. A tag follows a colon, and chooses among GGUF files.
enum Name<'a> {
    File,
    Folder { path: &'a str, tag: Option<&'a str> },
    Hub { id: &'a str, tag: Option<&'a str> },
}

/// Splits `owner/name:tag`.
fn hub_name(model: &str) -> Option<(&str, Option<&str>)> {
    let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
    is_hub_id(id).then_some((id, tag))
}

impl<'a> Name<'a> {
    fn parse(model: &'a str) -> Result<Self> {
        let path = Path::new(model);
        let tagged_folder = model.rsplit_once(':').filter(|(path, _)| Path::new(path).is_dir());
        // A few repositories are named like files, so the folder has to exist for it to be one.
        let is_mistyped_file = model.ends_with(".gguf")
            && !model.contains(':')
            && (!is_hub_id(model) || path.parent().is_some_and(Path::is_dir));
        if path.is_dir() {
            Ok(Self::Folder { path: model, tag: None })
        } else if path.is_file() {
            Ok(Self::File)
        } else if let Some((path, tag)) = tagged_folder {
            Ok(Self::Folder { path, tag: Some(tag) })
        } else if is_mistyped_file {
            Err(Error::model(model, "there is no such file"))
        } else if let Some((id, tag)) = hub_name(model) {
            Ok(Self::Hub { id, tag })
        } else {
            let cause = "it is neither a folder nor a hub id like owner/name, nor a GGUF file";
            Err(Error::model(model, cause))
        }
    }
}

/// Returns whether a model's name refers to something on this machine.
pub(crate) fn is_local(model: &str) -> bool {
    !matches!(Name::parse(model), Ok(Name::Hub { .. }))
}

/// Leaves symbolic links unresolved, since hosts use them to give different mounts one name.
fn absolute(path: &str) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).map_err(|cause| Error::model(path, cause))?;
    Ok(absolute.components().collect())
}

fn gguf_file(path: &Path) -> Result<Arc<dyn Container>> {
    let name = path.file_name().and_then(|name| name.to_str());
    let (folder, name) = path.parent().zip(name).ok_or_else(|| Error::file(path, "not a file"))?;
    Ok(Arc::new(Gguf::new(Place::local(folder.into()), name)?))
}

/// Returns whether a place's model is a GGUF file. Safetensors come first where there are both.
fn is_gguf(names: &[String]) -> bool {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    !(has(CONFIG_FILE) && (has(SINGLE_FILE) || has(INDEX_FILE))) && has_model(names)
}

fn in_folder(path: &str, tag: Option<&str>) -> Result<Arc<dyn Container>> {
    let folder = absolute(path)?;
    if folder.join(Compression::JOB_FILE).exists() {
        return Err(Error::model(path, "its compression is unfinished; run that command again"));
    }
    let names = names_under(&folder);
    if tag.is_none() && !is_gguf(&names) {
        return Ok(Arc::new(Safetensors(Place::local(folder))));
    }
    gguf_file(&folder.join(choose(&names, path, tag).map_err(|it| Error::model(path, it))?))
}

fn gguf_on_hub(
    snapshot: Snapshot,
    names: &[String],
    tag: Option<&str>,
) -> Result<Arc<dyn Container>> {
    let id = &snapshot.id;
    let first = choose(names, id, tag).map_err(|cause| Error::model(id, cause))?;
    Ok(Arc::new(Gguf::new(Place::on_hub(snapshot), &first)?))
}

/// Opens a repository. Without a tag it asks for a config first, so that a safetensors checkpoint
/// never depends on the hub's list of files, which some mirrors do not serve.
fn on_hub(id: &str, tag: Option<&str>, revision: &str) -> Result<Arc<dyn Container>> {
    if tag.is_some() {
        let (snapshot, names) = Snapshot::list(id, revision)?;
        return gguf_on_hub(snapshot, &names, tag);
    }
    let (listed, failure) = match Snapshot::open_if_it_has(id, revision, CONFIG_FILE) {
        // Some repositories of GGUF files also have the original's config.
        Ok(Some(snapshot)) => {
            return match snapshot.names_unless_safetensors().filter(|names| is_gguf(names)) {
                Some(names) => gguf_on_hub(snapshot, &names, None),
                None => Ok(Arc::new(Safetensors(Place::on_hub(snapshot)))),
            };
        }
        Ok(None) => {
            let missing = Snapshot::missing(id, revision, CONFIG_FILE);
            let listed = Snapshot::list(id, revision);
            (listed.inspect_err(|cause| tracing::warn!("{cause}")).ok(), missing)
        }
        Err(failure) => (Snapshot::list_cached(id, revision), failure),
    };
    let (snapshot, names) = listed.filter(|(_, names)| is_gguf(names)).ok_or(failure)?;
    gguf_on_hub(snapshot, &names, None)
}

/// Finds the model that a user has named. This call blocks.
pub(crate) fn find(model: &str, revision: Option<&str>) -> Result<Arc<dyn Container>> {
    let unversioned = |kind| Error::model(model, format!("it is a {kind}, which has no revisions"));
    match (Name::parse(model)?, revision) {
        (Name::Hub { id, tag }, _) => on_hub(id, tag, revision.unwrap_or("main")),
        (Name::Folder { path, tag }, None) => in_folder(path, tag),
        (Name::File, None) => gguf_file(&absolute(model)?),
        (Name::Folder { .. }, Some(_)) => Err(unversioned("folder")),
        (Name::File, Some(_)) => Err(unversioned("file")),
    }
}

fn commit_of(pin: &str) -> &str {
    pin.split_once(PIN_SEPARATOR).map_or(pin, |(commit, _)| commit)
}

/// Returns the commit in a record's pin, if its source is in the repository that `model` names.
pub(crate) fn pinned_commit<'a>(model: &str, source: &str, pin: &'a str) -> Option<&'a str> {
    (hub_name(model)?.0 == hub_name(source)?.0).then(|| commit_of(pin))
}

/// Returns the container of a cluster's record, without asking the hub or reading a file.
pub(crate) fn pinned(source: &str, pin: &str, config: &str) -> Result<Arc<dyn Container>> {
    let on_hub = |id| Snapshot::at(id, commit_of(pin)).map(Place::on_hub);
    match hub_name(source) {
        Some((id, None)) => Ok(Arc::new(Safetensors(on_hub(id)?))),
        Some((id, Some(first))) if is_inside(first) => Ok(Arc::new(Gguf::new(on_hub(id)?, first)?)),
        Some(_) => Err(Error::model(source, "its file is outside the repository")),
        None if is_from_gguf(config) => gguf_file(source.as_ref()),
        None => Ok(Arc::new(Safetensors(Place::local(source.into())))),
    }
}

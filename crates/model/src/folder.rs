//! Which weights files a checkpoint's folder holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::config::read_json;
use crate::disk::is_inside;
use crate::{Error, Result};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// The limit on the entries of one folder that are looked at for GGUF files.
const MAX_ENTRIES: usize = 4096;

/// Returns the names of the files that an index file lists.
pub(crate) fn indexed_files(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let files: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match files.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(Error::file(index, format!("{name:?} is outside the model's folder"))),
        None => Ok(files),
    }
}

/// Returns the names of the weights files that a folder should have.
pub(crate) fn files_in(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(SINGLE_FILE).exists() {
        Ok([SINGLE_FILE.into()].into())
    } else if folder.join(INDEX_FILE).exists() {
        indexed_files(&folder.join(INDEX_FILE))
    } else {
        Err(Error::file(folder, format!("has neither {SINGLE_FILE} nor {INDEX_FILE}")))
    }
}

/// Returns the names in a folder that are not hidden.
fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES);
    entries.filter_map(|it| it.file_name().into_string().ok()).filter(|it| !it.starts_with('.'))
}

/// Returns the paths of the files in a folder and in its subfolders, which is where repositories
/// keep split models.
pub(crate) fn names_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for name in entries(folder) {
        let path = folder.join(&name);
        match path.is_dir() {
            true => names.extend(entries(&path).map(|inner| format!("{name}/{inner}"))),
            false => names.push(name),
        }
    }
    names
}

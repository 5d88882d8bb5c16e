//! Which weights files a checkpoint's folder holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::config::read_json;
use crate::disk::is_inside;
use crate::{Error, Result};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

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

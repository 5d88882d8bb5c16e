//! Files that hold secrets: only their owner can read them, and they are replaced whole.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::records;

pub(super) fn make_folder(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make the folder {}", folder.display()))
}

pub(super) fn write_text(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        file.write_all(text.as_bytes())?;
        // If root took the file over, the server that runs as its owner could no longer read it.
        if let Ok(old) = path.metadata() {
            fchown(file.as_file(), Some(old.uid()), None)?;
        }
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn write(path: &Path, contents: &impl Serialize) -> Result<()> {
    write_text(path, &records::encode(contents)?)
}

/// Returns `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match std::fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    // The parser's own message may quote a secret.
    let unreadable = |_| anyhow!("{} is damaged, or is from a later release", path.display());
    records::decode(&bytes).map(Some).map_err(unreadable)
}

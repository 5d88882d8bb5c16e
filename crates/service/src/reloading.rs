//! A value that is read from files, and read again when they change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;

/// A change counts once two looks in a row have seen it, so that a half-written file does not.
const LOOK_PAUSE: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub struct Reloading<T>(RwLock<Arc<T>>);

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_FILE_BYTES, "{} is over 4 MiB", path.display());
    Ok(bytes)
}

impl<T: Send + Sync + 'static> Reloading<T> {
    /// Fails if the files do not parse now. Files that break later leave the last good value.
    /// `what` names the value in the log.
    pub fn open(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: impl Fn(&[Vec<u8>]) -> Result<T> + Send + 'static,
    ) -> Result<Arc<Self>> {
        // A pipe, such as a shell's `<(command)`, can be read only once.
        let can_change = paths.iter().all(|path| path.is_file());
        let read_all = move || paths.iter().map(|path| read(path)).collect::<Result<Vec<_>>>();
        let first = read_all()?;
        let value = Arc::new(Self(RwLock::new(Arc::new(parse(&first)?))));
        let weak = Arc::downgrade(&value);
        let follow = move || {
            let (mut used, mut last) = (Ok(first.clone()), Ok(first));
            while let Some(value) = weak.upgrade() {
                let found = read_all().map_err(|cause| format!("{cause:#}"));
                if found == last && found != used {
                    used.clone_from(&found);
                    match found.clone().map_err(anyhow::Error::msg).and_then(|it| parse(&it)) {
                        Ok(new) => {
                            *value.0.write() = Arc::new(new);
                            tracing::info!("using the new {what}");
                        }
                        Err(cause) => tracing::error!("keeping the old {what}: {cause:#}"),
                    }
                }
                last = found;
                drop(value);
                std::thread::sleep(LOOK_PAUSE);
            }
        };
        if can_change {
            std::thread::Builder::new().name("reloading".into()).spawn(follow)?;
        }
        Ok(value)
    }

    pub fn get(&self) -> Arc<T> {
        self.0.read().clone()
    }
}

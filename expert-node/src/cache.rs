//! Parcels on disk. The cache mirrors what its node holds.
//!
//! Nodes may share a folder: each takes the first slot in it that no running node has locked.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;

use trackyard_placement::{ShardId, ShardSet};

pub(crate) struct Cache {
    folder: PathBuf,
    _lock: File,
    warning: Once,
}

fn id_of(path: &Path) -> Option<ShardId> {
    let numbers = path.file_name()?.to_str()?.strip_suffix(".shard")?.split('-');
    let numbers: Vec<u16> = numbers.map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [track, layer, expert] = numbers.try_into().ok()?;
    Some(ShardId { track, layer, expert })
}

impl Cache {
    pub fn open(root: &Path, kind: &str) -> io::Result<Self> {
        let (root, mut slot) = (root.join(&blake3::hash(kind.as_bytes()).to_hex()[..16]), 0);
        loop {
            let folder = root.join(slot.to_string());
            fs::create_dir_all(&folder)?;
            let lock = File::create(folder.join("lock"))?;
            match lock.try_lock() {
                Ok(()) => return Ok(Self { folder, _lock: lock, warning: Once::new() }),
                Err(TryLockError::WouldBlock) => slot += 1,
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
        }
    }

    fn path(&self, id: ShardId) -> PathBuf {
        self.folder.join(format!("{}-{}-{}.shard", id.track, id.layer, id.expert))
    }

    pub fn list(&self) -> ShardSet {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| id_of(&entry.path())).collect()
    }

    pub fn read(&self, id: ShardId) -> Option<Vec<u8>> {
        fs::read(self.path(id)).ok()
    }

    /// A file that is cut short fails its checksum later. A full disk only costs the next start.
    pub fn write(&self, id: ShardId, parcel: &[u8]) {
        if let Err(cause) = fs::write(self.path(id), parcel) {
            let folder = self.folder.display();
            self.warning.call_once(|| tracing::warn!("cannot cache shards in {folder}: {cause}"));
            self.remove(id);
        }
    }

    pub fn remove(&self, id: ShardId) {
        let _ = fs::remove_file(self.path(id));
    }
}

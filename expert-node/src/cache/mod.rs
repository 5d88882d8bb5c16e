//! The disk cache of packed shards. It mirrors what its node holds, as far as its bound allows.
//!
//! Nodes may share a folder. It has a subfolder for each kind of packed shard, with numbered slots,
//! and each node takes the first slot of its kind that no running node has locked.

mod files;
mod quota;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use trackyard_placement::{ShardId, ShardSet};

use self::files::{KIND_DIGITS, LOCK_FILE, children, id_of};
use self::quota::CacheRoot;

/// The pause before a node that found no room looks again, since looking reads the whole folder.
const FULL_PAUSE: Duration = Duration::from_secs(5);

/// The room that the node has reserved and not used yet.
#[derive(Default)]
struct Allowance {
    bytes: u64,
    denied_at: Option<Instant>,
}

pub(crate) struct Cache {
    root: CacheRoot,
    folder: PathBuf,
    _lock: File,
    allowance: Mutex<Allowance>,
    warning: Once,
}

impl Cache {
    /// Takes a slot under `root`. `limit_bytes` is for all of `root`. The default is half of the
    /// space that its disk would have without the cache.
    pub fn open(root: &Path, kind: &str, limit_bytes: Option<u64>) -> io::Result<Self> {
        let kind = root.join(&blake3::hash(kind.as_bytes()).to_hex()[..KIND_DIGITS]);
        fs::create_dir_all(&kind)?;
        let root = CacheRoot { folder: root.into(), kind: kind.clone(), limit_bytes };
        let (_turn, mut slot) = (root.trim()?, 0);
        loop {
            let folder = kind.join(slot.to_string());
            fs::create_dir_all(&folder)?;
            let lock = File::create(folder.join(LOCK_FILE))?;
            match lock.try_lock() {
                Ok(()) => {
                    quota::release(&folder);
                    let (allowance, warning) = (Mutex::default(), Once::new());
                    return Ok(Self { root, folder, _lock: lock, allowance, warning });
                }
                Err(TryLockError::WouldBlock) => slot += 1,
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
        }
    }

    pub fn path(&self, id: ShardId) -> PathBuf {
        self.folder.join(format!("{}-{}-{}.shard", id.track, id.layer, id.expert))
    }

    pub fn list(&self) -> ShardSet {
        children(&self.folder).filter_map(|entry| id_of(&entry.path())).collect()
    }

    /// Caches a shard if there is room. A file that is cut short fails its checksum later. A full
    /// cache only costs the next start.
    pub fn write(&self, id: ShardId, packed: &[u8]) {
        let mut allowance = self.allowance.lock();
        self.remove(id);
        let taken = self.take(&mut allowance, packed.len() as u64);
        if let Err(cause) = taken.and_then(|()| fs::write(self.path(id), packed)) {
            let folder = self.folder.display();
            self.warning.call_once(|| tracing::warn!("cannot cache shards in {folder}: {cause}"));
            self.remove(id);
        }
    }

    fn take(&self, allowance: &mut Allowance, bytes: u64) -> io::Result<()> {
        let may_look = allowance.denied_at.is_none_or(|at| at.elapsed() >= FULL_PAUSE);
        if allowance.bytes < bytes && may_look {
            allowance.bytes = self.root.reserve(&self.folder, bytes)?;
            allowance.denied_at = (allowance.bytes < bytes).then(Instant::now);
        }
        let full = || io::Error::other("running nodes' shards fill --cache-size");
        allowance.bytes = allowance.bytes.checked_sub(bytes).ok_or_else(full)?;
        Ok(())
    }

    /// Removes all other shards, and gives back the room that this node has reserved.
    pub fn keep_only(&self, held: &ShardSet) {
        let mut allowance = self.allowance.lock();
        self.list().difference(held).for_each(|id| self.remove(*id));
        quota::release(&self.folder);
        *allowance = Allowance::default();
    }

    fn remove(&self, id: ShardId) {
        let _ = fs::remove_file(self.path(id));
    }
}

#[cfg(test)]
mod tests;

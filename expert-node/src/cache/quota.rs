//! Keeps a cache folder within its bound, for all the nodes and models that share it.
//!
//! Measuring the folder reads every file's name and size, so a node reserves room for many shards
//! at a time. It notes that in its slot, where other nodes count it as used.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::files::{KIND_DIGITS, LOCK_FILE, children, id_of};
use crate::packed::TAG;

/// The file that is locked by the one node that is measuring the folder, or choosing a slot.
const TURN_FILE: &str = ".trackyard-lock";
/// The file that holds the bytes that a slot's shards may grow to.
const RESERVED_FILE: &str = "reserved";
/// A node reserves this fraction of the bound at a time.
const RESERVATIONS: u64 = 64;

/// The whole cache folder, with its bound.
pub(super) struct CacheRoot {
    pub folder: PathBuf,
    /// The subfolder of this node's kind of packed shard.
    pub kind: PathBuf,
    pub limit_bytes: Option<u64>,
}

struct Shard {
    path: PathBuf,
    bytes: u64,
    written: SystemTime,
}

struct Slot {
    folder: PathBuf,
    shards: Vec<Shard>,
    /// The slot's lock, unless a running node has it.
    lock: Option<File>,
}

/// Describes a cached shard. Returns `None` for any other file, whatever its name.
fn shard(entry: DirEntry) -> Option<Shard> {
    let (path, metadata) = (entry.path(), entry.metadata().ok().filter(|it| it.is_file())?);
    id_of(&path)?;
    let mut start = [0; TAG.len() - 1];
    File::open(&path).ok()?.read_exact(&mut start).ok().filter(|()| TAG.starts_with(&start))?;
    Some(Shard { path, bytes: metadata.len(), written: metadata.modified().ok()? })
}

/// Lists the subfolders with matching names. Symbolic links are not followed.
fn subfolders(folder: &Path, is_ours: fn(&str) -> bool) -> impl Iterator<Item = PathBuf> + use<> {
    let folders = children(folder).filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
    folders.filter(move |entry| entry.file_name().to_str().is_some_and(is_ours)).map(|it| it.path())
}

impl Slot {
    fn read(folder: PathBuf) -> Option<Self> {
        let lock = File::options().write(true).open(folder.join(LOCK_FILE)).ok()?;
        let lock = lock.try_lock().is_ok().then_some(lock);
        Some(Self { shards: children(&folder).filter_map(shard).collect(), folder, lock })
    }

    fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes).sum()
    }

    /// Returns the slot's bytes, with the room that a running node has reserved.
    fn claimed_bytes(&self) -> u64 {
        let reserved = fs::read_to_string(self.folder.join(RESERVED_FILE)).ok();
        let reserved = reserved.filter(|_| self.lock.is_none()).and_then(|text| text.parse().ok());
        self.bytes().max(reserved.unwrap_or(0))
    }
}

/// Gives back the room that the node in `slot` has reserved.
pub(super) fn release(slot: &Path) {
    let _ = fs::remove_file(slot.join(RESERVED_FILE));
}

impl CacheRoot {
    fn take_turn(&self) -> io::Result<File> {
        let turn = File::options().create(true).append(true).open(self.folder.join(TURN_FILE))?;
        turn.lock().map(|()| turn)
    }

    fn slots(&self) -> Vec<Slot> {
        let is_kind =
            |name: &str| name.len() == KIND_DIGITS && name.chars().all(|c| c.is_ascii_hexdigit());
        let kinds = subfolders(&self.folder, is_kind);
        let slots = kinds.flat_map(|kind| subfolders(&kind, |name| name.parse::<u32>().is_ok()));
        slots.filter_map(Slot::read).collect()
    }

    fn limit(&self, slots: &[Slot]) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        let used: u64 = slots.iter().map(Slot::bytes).sum();
        let half = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(used) / 2;
        Ok(self.limit_bytes.unwrap_or(half))
    }

    /// Deletes shards of slots that no node uses until at most `target` bytes are claimed: those
    /// of other models first, and the oldest first. Returns the bytes that are claimed then.
    fn shrink(&self, slots: &[Slot], target: u64) -> u64 {
        let mut claimed = slots.iter().map(Slot::claimed_bytes).fold(0, u64::saturating_add);
        let unused = slots.iter().filter(|slot| slot.lock.is_some());
        let mut shards: Vec<_> = unused.flat_map(|slot| &slot.shards).collect();
        shards.sort_by_cached_key(|shard| (shard.path.starts_with(&self.kind), shard.written));
        for shard in shards {
            if claimed > target && fs::remove_file(&shard.path).is_ok() {
                claimed -= shard.bytes;
            }
        }
        claimed
    }

    /// Brings the folder within its bound. No other node measures it until the file is dropped.
    pub fn trim(&self) -> io::Result<File> {
        let (turn, slots) = (self.take_turn()?, self.slots());
        self.shrink(&slots, self.limit(&slots)?);
        Ok(turn)
    }

    /// Reserves bytes for the node in slot `own`, and returns how many it may add. They are fewer
    /// than `wanted` if running nodes leave no more.
    pub fn reserve(&self, own: &Path, wanted: u64) -> io::Result<u64> {
        let _turn = self.take_turn()?;
        release(own);
        let slots = self.slots();
        let limit = self.limit(&slots)?;
        let step = wanted.max(limit / RESERVATIONS);
        let granted =
            step.min(limit.saturating_sub(self.shrink(&slots, limit.saturating_sub(step))));
        let used: u64 = slots.iter().filter(|slot| slot.folder == own).map(Slot::bytes).sum();
        fs::write(own.join(RESERVED_FILE), (used + granted).to_string())?;
        Ok(granted)
    }
}

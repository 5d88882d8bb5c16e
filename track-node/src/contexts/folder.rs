//! The files of `--prefix-dir`: one for each page, within a size limit.
//!
//! A file has the name of its page's id, and holds [`TAG`], the page's digest and its bytes. Nothing
//! is synced, since the digest shows a file that a crash has cut short.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use prometheus::IntGauge;

const TAG: &[u8] = b"TYPREFX1";
const HEADER_BYTES: usize = TAG.len() + blake3::OUT_LEN;
const LOCK_FILE: &str = "lock";

type Id = [u8; 32];

pub(super) struct Folder {
    path: PathBuf,
    pub limit_bytes: u64,
    /// Each file's size, with the least recently used first to go.
    files: Mutex<LruCache<Id, u64>>,
    /// The sum of those sizes.
    used_bytes: IntGauge,
    /// Keeps two writers from taking the same room.
    writing: Mutex<()>,
    _lock: File,
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Takes the first numbered subfolder that no running track has locked.
fn take_slot(root: &Path) -> io::Result<(PathBuf, File)> {
    let mut slot = 0;
    loop {
        let path = root.join(format!("pages-{slot}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let lock = create(&path.join(LOCK_FILE))?;
        match lock.try_lock() {
            Ok(()) => return Ok((path, lock)),
            Err(TryLockError::WouldBlock) => slot += 1,
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
}

impl Folder {
    /// By default, the limit is half of the space that the disk would have without these files.
    pub fn open(root: &Path, limit_bytes: Option<u64>, used_bytes: IntGauge) -> io::Result<Self> {
        let (path, _lock) = take_slot(root)?;
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let id: Id = blake3::Hash::from_hex(entry.file_name().to_str()?).ok()?.into();
            let facts = entry.metadata().ok()?;
            Some((facts.modified().ok()?, id, facts.len()))
        };
        let mut found: Vec<_> = fs::read_dir(&path)?.filter_map(describe).collect();
        found.sort_unstable();
        let mut files = LruCache::unbounded();
        for (_, id, bytes) in found {
            files.put(id, bytes);
            used_bytes.add(bytes as i64);
        }
        let disk = rustix::fs::statvfs(&path)?;
        let space =
            disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(used_bytes.get() as u64);
        let limit_bytes = limit_bytes.unwrap_or(space / 2);
        let (files, writing) = (Mutex::new(files), Mutex::default());
        let folder = Self { path, limit_bytes, files, used_bytes, writing, _lock };
        folder.shrink_to(limit_bytes);
        Ok(folder)
    }

    /// Returns the size of the file for a page of this size.
    pub fn file_bytes(page_bytes: u64) -> u64 {
        HEADER_BYTES as u64 + page_bytes
    }

    fn file(&self, id: Id) -> PathBuf {
        self.path.join(blake3::Hash::from(id).to_string())
    }

    pub fn has(&self, id: Id) -> bool {
        self.files.lock().contains(&id)
    }

    pub fn remove(&self, id: Id) {
        let bytes = self.files.lock().pop(&id);
        self.used_bytes.sub(bytes.unwrap_or(0) as i64);
        // A file that stays is found again at the next start.
        let _ = fs::remove_file(self.file(id));
    }

    fn shrink_to(&self, bytes: u64) {
        while self.used_bytes.get() as u64 > bytes {
            let Some(oldest) = self.files.lock().peek_lru().map(|(id, _)| *id) else { return };
            self.remove(oldest);
        }
    }

    /// Returns the digest and the bytes that a file has, if it is of this format.
    pub fn read(&self, id: Id) -> Option<([u8; 32], Bytes)> {
        let content = Bytes::from(fs::read(self.file(id)).ok()?);
        let digest = *content.strip_prefix(TAG)?.first_chunk()?;
        Some((digest, content.slice(HEADER_BYTES..)))
    }

    /// On a full disk, the oldest files make room as they do at the limit.
    pub fn write(&self, id: Id, digest: [u8; 32], bytes: &[u8]) -> io::Result<()> {
        let (size, _turn) = (Self::file_bytes(bytes.len() as u64), self.writing.lock());
        let Some(rest) = self.limit_bytes.checked_sub(size).filter(|_| !self.has(id)) else {
            return Ok(());
        };
        self.shrink_to(rest);
        let write = || {
            let mut file = create(&self.file(id))?;
            [TAG, &digest, bytes].into_iter().try_for_each(|part| file.write_all(part))
        };
        let retry = |cause: io::Error| {
            if !matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                return Err(cause);
            }
            self.shrink_to((self.used_bytes.get() as u64).saturating_sub(2 * size));
            write()
        };
        write().or_else(retry).inspect_err(|_| self.remove(id))?;
        self.files.lock().put(id, size);
        self.used_bytes.add(size as i64);
        Ok(())
    }

    /// Makes these files the last to go, in this order. Their times say so to the next process.
    pub fn refresh(&self, ids: impl Iterator<Item = Id>) {
        let now = SystemTime::now();
        for (later, id) in (0..).zip(ids.filter(|id| self.files.lock().get(id).is_some())) {
            // A file with an older time only goes sooner.
            let _ = File::open(self.file(id))
                .and_then(|it| it.set_modified(now + Duration::from_nanos(later)));
        }
    }
}

//! Transfers that resume: of a range into memory, and of a whole file into the cache.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::Snapshot;
use super::blob::Blob;
use super::client::{Link, UNKNOWN_END};
use super::retry::{Failure, Retry};

/// What an earlier process has left of a download may be wrong, so a second try starts from nothing.
const TRIES: usize = 2;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Says whether a blob in the cache may be used.
pub(super) type Check = fn(&Blob) -> io::Result<bool>;

fn bar(name: &str, size: Option<u64>, done: u64) -> ProgressBar {
    if !io::stderr().is_terminal() {
        let size = size.map(|size| format!(" ({})", HumanBytes(size))).unwrap_or_default();
        let done = (done > 0).then(|| format!(", resuming after {}", HumanBytes(done)));
        tracing::info!("downloading {name}{size}{}", done.unwrap_or_default());
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = BARS.add(size.map_or_else(ProgressBar::no_length, ProgressBar::new));
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(name.to_owned())
        .with_position(done)
        .with_finish(ProgressFinish::AndClear)
}

impl Snapshot {
    /// Asks the hub only once for each file, and again when the link has expired.
    pub(super) fn link(&self, name: &str) -> Result<Arc<Link>, Failure> {
        let slot = self.links.lock().entry(name.into()).or_default().clone();
        let mut slot = slot.lock();
        if let Some(link) = &*slot {
            return Ok(link.clone());
        }
        let link = self.settings.resolve(&self.id, &self.commit, name)?;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(slot.insert(Arc::new(link)).clone())
    }

    fn forget(&self, name: &str, link: &Arc<Link>) {
        let slot = self.links.lock().get(name).cloned();
        // Another thread may have renewed the link already.
        slot.and_then(|slot| slot.lock().take_if(|known| Arc::ptr_eq(known, link)));
    }

    /// Gives `sink` each byte of `wanted` once, over as many connections as that takes.
    pub(super) fn transfer(
        &self,
        name: &str,
        mut wanted: Range<u64>,
        mut retry: Retry,
        sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), Failure> {
        while !wanted.is_empty() {
            let before = wanted.start;
            let attempt = self.link(name).and_then(|link| {
                if let Some(size) = link.size.filter(|&size| size < wanted.end) {
                    return Err(Failure::Lasting(format!(
                        "it is damaged, and ends at byte {size}"
                    )));
                }
                let read = self.settings.read(&link, &mut wanted, sink);
                if matches!(read, Err(Failure::Expired(_))) {
                    self.forget(name, &link);
                }
                read
            });
            let Err(failure) = attempt else { break };
            if wanted.start > before {
                retry.note_progress();
            }
            retry.after(failure)?;
        }
        Ok(())
    }

    /// Puts a file into the snapshot. A blob that is there already is used if it passes `check`.
    pub(super) fn download(&self, name: &str, link: &Link, check: Check) -> Result<(), Failure> {
        let blob = self.cache.blob(name, &link.etag);
        let _lock = self.cache.lock(name, &link.etag)?;
        if !(blob.path.exists() && check(&blob)?) {
            fs::rename(self.verified_download(name, link, &blob)?.path, &blob.path)?;
        }
        Ok(self.cache.link(&self.commit, name, &blob)?)
    }

    fn verified_download(&self, name: &str, link: &Link, blob: &Blob) -> Result<Blob, Failure> {
        let incomplete = self.cache.incomplete(blob)?;
        for _ in 0..TRIES {
            let mut file = File::options().append(true).create(true).open(&incomplete.path)?;
            let rest = file.metadata()?.len()..link.size.unwrap_or(UNKNOWN_END);
            let bar = bar(name, link.size, rest.start);
            self.transfer(name, rest, self.patient_retry(), &mut |bytes| {
                bar.inc(bytes.len() as u64);
                file.write_all(bytes)
            })?;
            file.sync_all()?;
            if incomplete.verify()? {
                return Ok(incomplete);
            }
            fs::remove_file(&incomplete.path)?;
        }
        Err(Failure::Lasting(format!("what arrives does not have the hub's digest {}", link.etag)))
    }
}

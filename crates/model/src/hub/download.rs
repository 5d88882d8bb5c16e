//! Transfers that resume: of a range into memory, and of a whole file into the cache.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use super::blob::{Blob, Check};
use super::cache::Cache;
use super::client::{Link, UNKNOWN_END};
use super::retry::{Failure, Retry};
use super::settings::Settings;

/// The number of tries at a whole file. What an earlier process left of a download may be wrong, so
/// the second try starts from nothing.
const TRIES: usize = 2;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A file's link, whose lock makes threads that need it at the same time share one request.
type LinkSlot = Arc<Mutex<Option<Arc<Link>>>>;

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

/// Fetches the files of one repository at one commit.
pub(super) struct Downloader {
    pub settings: Settings,
    cache: Cache,
    id: String,
    commit: String,
    links: Mutex<BTreeMap<String, LinkSlot>>,
    has_answered: AtomicBool,
}

impl Downloader {
    pub fn new(settings: Settings, cache: Cache, id: &str, commit: &str) -> Self {
        Self {
            settings,
            cache,
            id: id.into(),
            commit: commit.into(),
            links: Mutex::default(),
            has_answered: false.into(),
        }
    }

    /// Keeps a link that the hub has already given, which saves asking for it again.
    pub fn remember(&self, name: &str, link: Link) {
        self.note_answer();
        self.links.lock().insert(name.into(), Arc::new(Some(link.into()).into()));
    }

    pub fn note_answer(&self) {
        self.has_answered.store(true, Ordering::Relaxed);
    }

    /// Returns a long retry if the hub has answered before, since it is then probably back soon.
    /// A hub that has never answered is probably not there.
    pub fn patient_retry(&self) -> Retry {
        if self.has_answered.load(Ordering::Relaxed) { Retry::long() } else { Retry::brief() }
    }

    /// Returns a file's link. The hub is asked once for each file, and again when a link expires.
    pub fn link(&self, name: &str) -> Result<Arc<Link>, Failure> {
        let slot = self.links.lock().entry(name.into()).or_default().clone();
        let mut slot = slot.lock();
        if let Some(link) = &*slot {
            return Ok(link.clone());
        }
        let link = self.settings.resolve(&self.id, &self.commit, name)?;
        self.note_answer();
        Ok(slot.insert(Arc::new(link)).clone())
    }

    fn forget(&self, name: &str, link: &Arc<Link>) {
        let slot = self.links.lock().get(name).cloned();
        // Another thread may have renewed the link already.
        slot.and_then(|slot| slot.lock().take_if(|known| Arc::ptr_eq(known, link)));
    }

    /// Gives `sink` each byte of `wanted` once, over as many connections as that takes.
    pub fn transfer(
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
                    return Err(Failure::Permanent(format!(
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
    pub fn download(&self, name: &str, link: &Link, check: Check) -> Result<(), Failure> {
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
        Err(Failure::Permanent(format!(
            "what arrives does not have the hub's digest {}",
            link.etag
        )))
    }
}

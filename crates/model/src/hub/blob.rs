//! A whole file in the cache, which is named after the hub's digest of it.
//!
//! That digest can only be checked by reading a file from its start, and nodes read parts of
//! weights files. So verifying a weights file leaves a CRC-32 of each page for later reads.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::is_hex;
use crate::disk::{read_at, unfinished_file, within};
use crate::progress;

/// A checksums file has this tag, the blob's length as a u64, and a u32 for each page.
const TAG: &[u8; 8] = b"TYPAGES1";
const HEADER_BYTES: u64 = 16;
/// The kernel reads whole pages anyway, so a check reads no more of the disk.
const PAGE_BYTES: u64 = 4096;
const SUM_BYTES: u64 = 4;
const READ_BYTES: u64 = 256 * PAGE_BYTES;

/// A function that says whether a blob in the cache may be used.
pub(super) type Check = fn(&Blob) -> io::Result<bool>;

#[derive(Clone)]
pub(super) struct Blob {
    pub path: PathBuf,
    pub etag: String,
    /// The path of the checksums of the blob's pages. Only a weights file has them.
    pub checksums: Option<PathBuf>,
}

fn header(length: u64) -> Vec<u8> {
    [*TAG, length.to_le_bytes()].concat()
}

fn page_sums(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(PAGE_BYTES as usize).flat_map(|page| crc32fast::hash(page).to_le_bytes()).collect()
}

impl Blob {
    /// The hub's digest is SHA-256 for a file in LFS, and git's hash for others. A mirror's tag may
    /// be neither.
    fn hasher(&self, length: u64) -> Option<Context> {
        match Some(self.etag.len()).filter(|_| is_hex(&self.etag))? {
            64 => Some(Context::new(&SHA256)),
            40 => {
                let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hasher.update(format!("blob {length}\0").as_bytes());
                Some(hasher)
            }
            _ => None,
        }
    }

    /// Reads the whole blob to see whether it has the hub's digest, and if so saves its checksums.
    pub fn verify(&self) -> io::Result<bool> {
        let file = File::open(&self.path)?;
        let length = file.metadata()?.len();
        let mut sums =
            self.checksums.as_ref().and_then(|path| unfinished_file(path).ok()).map(BufWriter::new);
        sums.iter_mut().try_for_each(|sums| sums.write_all(&header(length)))?;
        let mut hasher = self.hasher(length);
        let mut bytes = Vec::new();
        while (&file).take(READ_BYTES).read_to_end(&mut bytes)? > 0 {
            hasher.iter_mut().for_each(|hasher| hasher.update(&bytes));
            sums.iter_mut().try_for_each(|sums| sums.write_all(&page_sums(&bytes)))?;
            progress::advance(bytes.len() as u64);
            bytes.clear();
        }
        if hasher.is_some_and(|it| !hex::encode(it.finish()).eq_ignore_ascii_case(&self.etag)) {
            return Ok(false);
        }
        if let Some((sums, path)) = sums.zip(self.checksums.as_ref()) {
            let sums = sums.into_inner()?;
            sums.as_file().sync_all()?;
            sums.persist(path)?;
        }
        Ok(true)
    }

    /// Returns whether the blob may be used. A weights file is verified only once, since its reads
    /// are checked from then on. In a read-only cache it is never verified, since that would have
    /// to happen at every start.
    pub fn is_sound(&self) -> io::Result<bool> {
        let Some(path) = &self.checksums else { return self.verify() };
        let mut found = [0; HEADER_BYTES as usize];
        match File::open(path).and_then(|mut sums| sums.read_exact(&mut found)) {
            Ok(()) if found[..] == header(self.path.metadata()?.len()) => Ok(true),
            Err(_) if unfinished_file(path).is_err() => Ok(true),
            _ => self.verify(),
        }
    }

    /// Reads byte ranges. Returns `None` if some of the bytes fail their checksums.
    pub fn read(&self, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Vec<u8>>>> {
        let file = File::open(&self.path)?;
        let Some(sums) = self.checksums.as_ref().and_then(|path| File::open(path).ok()) else {
            return ranges.iter().map(|range| read_at(&file, range).map(Some)).collect();
        };
        let length = file.metadata()?.len();
        let read = |range: &Range<u64>| {
            let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
            let end = pages.end.saturating_mul(PAGE_BYTES).min(length).max(range.end);
            let cover = pages.start * PAGE_BYTES..end;
            let mut bytes = read_at(&file, &cover)?;
            let found = page_sums(&bytes);
            let mut kept = vec![0; found.len()];
            let is_read =
                sums.read_exact_at(&mut kept, HEADER_BYTES + pages.start * SUM_BYTES).is_ok();
            let own = within(range, &cover);
            bytes.truncate(own.end);
            bytes.drain(..own.start);
            Ok((is_read && found == kept).then_some(bytes))
        };
        ranges.iter().map(read).collect()
    }
}

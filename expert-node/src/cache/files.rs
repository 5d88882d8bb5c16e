//! The names of the cache's files and folders.

use std::fs;
use std::path::Path;

use trackyard_placement::ShardId;

/// The number of hex digits in the name of a kind's subfolder.
pub(super) const KIND_DIGITS: usize = 16;
/// The file that a running node keeps locked in its slot.
pub(super) const LOCK_FILE: &str = "lock";

/// Returns the shard that a file is named after.
pub(super) fn id_of(path: &Path) -> Option<ShardId> {
    let numbers = path.file_name()?.to_str()?.strip_suffix(".shard")?.split('-');
    let numbers: Vec<u16> = numbers.map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [track, layer, expert] = numbers.try_into().ok()?;
    Some(ShardId { track, layer, expert })
}

pub(super) fn children(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

//! Tests the cache's bound, with several nodes and models in one folder.

use tempfile::tempdir;

use super::*;
use crate::packed::TAG;

const SHARD_BYTES: u64 = 100;

fn open(root: &Path, kind: &str, shards: u64) -> Cache {
    Cache::open(root, kind, Some(shards * SHARD_BYTES)).unwrap()
}

fn write(cache: &Cache, experts: std::ops::Range<usize>) {
    let mut packed = TAG.to_vec();
    packed.resize(SHARD_BYTES as usize, 0);
    experts.for_each(|expert| cache.write(ShardId::new(0, expert), &packed));
}

fn count(folder: &Path) -> usize {
    children(folder).filter(|entry| id_of(&entry.path()).is_some()).count()
}

#[test]
fn other_models_go_first_and_a_running_nodes_shards_never() {
    let root = tempdir().unwrap();
    let [own, same, other, running] = ["a", "a", "b", "c"].map(|kind| open(root.path(), kind, 10));
    [&same, &other, &running].into_iter().for_each(|cache| write(cache, 0..3));
    let folders = [&own, &same, &other, &running].map(|cache| cache.folder.clone());
    let counts = || folders.each_ref().map(|folder| count(folder));
    drop((same, other));

    write(&own, 0..3);
    assert_eq!(counts(), [3, 3, 1, 3]);
    write(&own, 3..5);
    assert_eq!(counts(), [5, 2, 0, 3]);
    write(&own, 5..20);
    assert_eq!(counts(), [7, 0, 0, 3]);

    own.keep_only(&ShardSet::default());
    write(&own, 20..22);
    assert_eq!(counts(), [2, 0, 0, 3]);
}

#[test]
fn nodes_that_write_in_turns_stay_within_the_bound_together() {
    let root = tempdir().unwrap();
    let [early, busy] = ["a", "b"].map(|kind| open(root.path(), kind, 256));
    write(&early, 0..1);
    write(&busy, 0..300);
    write(&early, 1..300);
    assert_eq!([count(&early.folder), count(&busy.folder)], [4, 252]);
}

#[test]
fn a_lower_bound_holds_from_the_start_and_spares_all_that_is_not_a_packed_shard() {
    let (root, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let [old, linked] = [&root, &elsewhere].map(|root| open(root.path(), "old", 10));
    [&old, &linked].into_iter().for_each(|cache| write(cache, 0..5));
    let (folder, linked_folder) = (old.folder.clone(), linked.folder.clone());
    drop((old, linked));

    let packed = folder.join("0-0-0.shard");
    let copies = [folder.join("backup"), root.path().join("mine/0/0-0-0.shard")];
    fs::create_dir_all(root.path().join("mine/0")).unwrap();
    fs::write(root.path().join("mine/0").join(LOCK_FILE), "").unwrap();
    for copy in &copies {
        fs::copy(&packed, copy).unwrap();
    }
    fs::write(folder.join("9-9-9.shard"), "another program's file").unwrap();
    std::os::unix::fs::symlink(&linked_folder, folder.with_file_name("1")).unwrap();

    open(root.path(), "new", 0);
    assert!(copies.iter().all(|copy| copy.exists()) && folder.join("9-9-9.shard").exists());
    assert_eq!([count(&folder), count(&linked_folder)], [1, 5]);
}

#[test]
fn the_default_bound_leaves_half_of_the_disk() {
    let root = tempdir().unwrap();
    let cache = Cache::open(root.path(), "a", None).unwrap();
    let granted = cache.root.reserve(&cache.folder, u64::MAX).unwrap();
    let disk = rustix::fs::statvfs(root.path()).unwrap();
    // Other programs use the disk meanwhile.
    let share = granted as f64 / (disk.f_bavail * disk.f_frsize) as f64;
    assert!((0.4..0.6).contains(&share), "{share}");
}

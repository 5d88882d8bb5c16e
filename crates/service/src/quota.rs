//! The CPU limit of this process's control group, and how often it has throttled the process.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct CpuQuota {
    pub cores: f64,
    /// The number of scheduler periods in which the group wanted to run.
    pub periods: u64,
    /// The number of periods in which the limit stopped the group.
    pub throttled_periods: u64,
}

/// Returns the folders where the control group may be mounted. In a container, its own group is the
/// root.
pub(crate) fn cgroup_folders(groups: &str, root: &Path) -> Vec<PathBuf> {
    let found = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_first_version = controllers.split(',').any(|name| name == "cpu");
        let mount = if is_first_version { root.join("cpu") } else { root.into() };
        let own = mount.join(path.trim_start_matches('/'));
        (is_first_version || controllers.is_empty()).then_some([own, mount])
    });
    found.flatten().collect()
}

impl CpuQuota {
    /// Reads this process's CPU limit. Returns `None` if it has none.
    pub fn detect() -> Option<Self> {
        let groups = read_to_string("/proc/self/cgroup").ok()?;
        cgroup_folders(&groups, Path::new("/sys/fs/cgroup"))
            .iter()
            .find_map(|folder| Self::read(folder))
    }

    fn read(folder: &Path) -> Option<Self> {
        let file = |name| read_to_string(folder.join(name)).ok();
        let limit = file("cpu.max")
            .or_else(|| Some(file("cpu.cfs_quota_us")? + &file("cpu.cfs_period_us")?))?;
        // No limit is written as `max` or -1.
        let mut numbers = limit.split_whitespace().map(|word| word.parse::<u64>().ok());
        let (cores, counts) =
            (numbers.next()?? as f64 / numbers.next()?? as f64, file("cpu.stat")?);
        let count = |name| counts.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
        Some(Self {
            cores,
            periods: count("nr_periods ")?,
            throttled_periods: count("nr_throttled ")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(groups: &str, folder: &str, limits: &[(&str, &str)]) -> Option<CpuQuota> {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join(folder);
        std::fs::create_dir_all(&folder).unwrap();
        for (name, text) in [("cpu.stat", "nr_periods 9\nnr_throttled 4\n")].iter().chain(limits) {
            std::fs::write(folder.join(name), text).unwrap();
        }
        cgroup_folders(groups, root.path()).iter().find_map(|folder| CpuQuota::read(folder))
    }

    #[test]
    fn both_versions_are_read_inside_a_container_and_outside() {
        let half = Some(CpuQuota { cores: 0.5, periods: 9, throttled_periods: 4 });
        let first = |quota| [("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", "100000\n")];
        for folder in ["", "a/b"] {
            assert_eq!(quota("0::/a/b\n", folder, &[("cpu.max", "50000 100000\n")]), half);
            assert_eq!(quota("0::/a/b\n", folder, &[("cpu.max", "max 100000\n")]), None);
            let (groups, folder) = ("3:cpuset:/c\n2:cpu,cpuacct:/a/b\n", format!("cpu/{folder}"));
            assert_eq!(quota(groups, &folder, &first("50000\n")), half);
            assert_eq!(quota(groups, &folder, &first("-1\n")), None);
        }
    }
}

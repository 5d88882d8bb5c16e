//! Keeps a process's memory from debuggers, core dumps and swap.

use std::fs::read_to_string;
use std::io;
use std::path::Path;

use nix::libc::MCL_ONFAULT;
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::prctl::set_dumpable;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use sysinfo::System;

use crate::quota::cgroup_folders;

/// Forbids core dumps and debuggers for this process. Root is not kept out.
pub fn forbid_inspection() -> io::Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    set_dumpable(false)?;
    // Clearing the dumpable flag stops new tracers only.
    let status = read_to_string("/proc/self/status")?;
    let is_free = status.lines().any(|line| line == "TracerPid:\t0");
    is_free.then_some(()).ok_or_else(|| io::Error::other("a debugger is attached"))
}

/// Locks each page as it is first used, so that an empty KV cache still takes no memory.
pub fn lock_memory() -> io::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    // Within a finite limit this could succeed, and a later allocation fail. At zero, it takes the
    // capability that lifts the limit.
    setrlimit(Resource::RLIMIT_MEMLOCK, if most == RLIM_INFINITY { most } else { 0 }, most)?;
    let on_fault = MlockAllFlags::from_bits_retain(MCL_ONFAULT);
    let locked = mlockall(MlockAllFlags::MCL_CURRENT | MlockAllFlags::MCL_FUTURE | on_fault);
    setrlimit(Resource::RLIMIT_MEMLOCK, most, most)?;
    Ok(locked?)
}

/// Returns whether the machine has swap that this process's control group may use.
pub fn has_swap() -> bool {
    let (mut system, groups) = (System::new(), read_to_string("/proc/self/cgroup"));
    system.refresh_memory();
    let folders = cgroup_folders(&groups.unwrap_or_default(), Path::new("/sys/fs/cgroup"));
    let mut limits = folders.iter().flat_map(|it| read_to_string(it.join("memory.swap.max")));
    system.total_swap() > 0 && !limits.any(|limit| limit.trim() == "0")
}

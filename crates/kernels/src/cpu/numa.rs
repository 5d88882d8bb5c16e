//! The NUMA nodes that this process may run on.
//!
//! Each node holds a run of every matrix's rows, and its threads start a loop at that run. So even
//! one token's few experts are read through all memory controllers, each from its own side.

use std::fs::{read_dir, read_to_string};
use std::path::Path;

use libc::{CPU_ISSET, CPU_SET, CPU_SETSIZE, cpu_set_t};

pub(super) const MAX_NODES: usize = 16;

/// The processors of each NUMA node. The list is empty where all memory counts as one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Nodes(pub Vec<Vec<usize>>);

/// Returns the processors that this thread may run on.
pub(super) fn allowed_processors() -> Vec<usize> {
    // SAFETY: the set is plain bits, of the size that is passed, and no index is beyond it.
    unsafe {
        let mut set: cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..CPU_SETSIZE as usize).filter(|&processor| CPU_ISSET(processor, &set)).collect()
    }
}

/// Restricts this thread to `processors`. If the system refuses, the thread only runs slower.
fn allow(processors: &[usize]) {
    // SAFETY: the set is plain bits, of the size that is passed, and the numbers come from
    // `allowed_processors`.
    unsafe {
        let mut set: cpu_set_t = std::mem::zeroed();
        processors.iter().for_each(|&processor| CPU_SET(processor, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

/// Returns whether a list such as `0-3,8` contains `processor`.
fn list_contains(list: &str, processor: usize) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(a), Ok(b)) if (a..=b).contains(&processor))
    })
}

impl Nodes {
    pub fn detect(threads: usize) -> Self {
        Self::read(Path::new("/sys/devices/system/node"), &allowed_processors(), threads)
    }

    fn read(folder: &Path, allowed: &[usize], threads: usize) -> Self {
        let nodes = read_dir(folder).into_iter().flatten().flatten().filter_map(|node| {
            let list = read_to_string(node.path().join("cpulist")).ok()?;
            let own: Vec<_> =
                allowed.iter().copied().filter(|&p| list_contains(&list, p)).collect();
            (!own.is_empty()).then_some(own)
        });
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort();
        // With fewer threads than nodes, the system knows best which to use.
        Self(if (2..=threads.min(MAX_NODES)).contains(&nodes.len()) { nodes } else { Vec::new() })
    }

    pub fn count(&self) -> usize {
        self.0.len().max(1)
    }

    /// Returns the node that this thread is running on.
    pub fn current(&self) -> usize {
        // SAFETY: the call takes no argument and touches no memory.
        let processor = || unsafe { libc::sched_getcpu() } as usize;
        self.0.iter().position(|own| own.contains(&processor())).unwrap_or(0)
    }

    /// Pins this thread, the `index`-th of `threads`, to a node. Nodes get threads in proportion to
    /// their processors.
    pub fn pin_thread(&self, index: usize, threads: usize) {
        let all: Vec<_> = self.0.iter().flat_map(|own| own.iter().map(move |_| own)).collect();
        all.get(index * all.len() / threads).into_iter().for_each(|own| allow(own));
    }

    /// Puts unused memory on a node by touching it from there. Containers may not call `mbind`.
    pub fn place(&self, node: usize, memory: &mut [u8]) {
        let Some(own) = self.0.get(node) else { return };
        let before = allowed_processors();
        allow(own);
        // SAFETY: each pointer comes from a reference. The write is volatile because the compiler
        // could drop a plain write of what is there already.
        memory
            .iter_mut()
            .step_by(4096)
            .for_each(|byte| unsafe { std::ptr::write_volatile(byte, 0) });
        allow(&before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nodes_with_an_allowed_processor_count() {
        let folder = tempfile::tempdir().unwrap();
        for (name, list) in [("node0", "0-1,4-5\n"), ("node1", "2-3,6\n"), ("node2", "\n")] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
            std::fs::write(folder.path().join(name).join("cpulist"), list).unwrap();
        }
        let nodes = |allowed: &[usize], threads| Nodes::read(folder.path(), allowed, threads).0;
        assert_eq!(nodes(&[1, 2, 4, 6], 4), [[1, 4], [2, 6]]);
        assert!(nodes(&[0, 1, 5], 4).is_empty() && nodes(&[1, 2], 1).is_empty());
    }

    #[test]
    fn placing_memory_leaves_a_thread_where_it_was_and_pinning_moves_it() {
        let allowed = allowed_processors();
        let nodes = Nodes(vec![vec![allowed[0]], vec![allowed[allowed.len() - 1]]]);
        nodes.place(1, &mut [0; 9000]);
        assert_eq!(allowed_processors(), allowed);
        nodes.pin_thread(3, 4);
        assert_eq!(allowed_processors(), nodes.0[1]);
    }
}

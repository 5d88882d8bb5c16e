//! A list of launches and copies, which runs as a CUDA graph once it recurs.
//!
//! A graph stands in only for a list that is equal in every argument. So the forward pass needs no
//! notion of graphs: what changes from step to step travels in memory, and a decode step repeats.

use std::hash::BuildHasher;

use cudarc::driver::sys;
use foldhash::HashMap;

use super::driver::{Address, Gpu, Graph, Kernel};
use crate::Result;

/// How often a list must run to get a graph. Making one costs about ten plain runs, and prefill
/// chunks may be alike by chance.
const RUNS_FOR_A_GRAPH: u8 = 3;
/// The most commands in all graphs: enough for every batch size of a deep model, at several lengths
/// of context.
const MAX_GRAPH_COMMANDS: usize = 200_000;
const MAX_LISTS_SEEN: usize = 20_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Command {
    /// A kernel launch. `argument` is the index of its first word in [`Work::arguments`].
    Launch {
        kernel: Kernel,
        grid: [u32; 2],
        argument: usize,
    },
    Upload {
        staged: usize,
        to: Address,
        bytes: usize,
    },
    Download {
        from: Address,
        staged: usize,
        bytes: usize,
    },
    Copy {
        from: Address,
        to: Address,
        bytes: usize,
    },
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Work {
    pub commands: Vec<Command>,
    pub arguments: Vec<u64>,
}

impl Work {
    unsafe fn issue(&self, gpu: &Gpu, staging: *mut u8) -> Result<()> {
        self.commands.iter().try_for_each(|command| unsafe {
            match *command {
                Command::Launch { kernel, grid, argument } => {
                    kernel.launch(gpu, grid, &self.arguments[argument..])
                }
                Command::Upload { staged, to, bytes } => {
                    let from = staging.add(staged).cast();
                    Ok(sys::cuMemcpyHtoDAsync_v2(to, from, bytes, gpu.stream).result()?)
                }
                Command::Copy { from, to, bytes } => {
                    Ok(sys::cuMemcpyDtoDAsync_v2(to, from, bytes, gpu.stream).result()?)
                }
                Command::Download { from, staged, bytes } => {
                    let to = staging.add(staged).cast();
                    Ok(sys::cuMemcpyDtoHAsync_v2(to, from, bytes, gpu.stream).result()?)
                }
            }
        })
    }
}

#[derive(Default)]
pub(super) struct Graphs {
    ready: HashMap<Work, Graph>,
    commands: usize,
    /// How often each list has run, by its hash.
    run_counts: HashMap<u64, u8>,
}

impl Graphs {
    /// # Safety
    /// The memory that `work` names must stay valid until the stream has run it.
    pub unsafe fn start(&mut self, gpu: &Gpu, work: &Work, staging: *mut u8) -> Result<()> {
        if let Some(graph) = self.ready.get(work) {
            return unsafe { graph.launch(gpu) };
        }
        if self.commands > MAX_GRAPH_COMMANDS || self.run_counts.len() > MAX_LISTS_SEEN {
            self.clear();
        }
        let runs = self.run_counts.entry(self.ready.hasher().hash_one(work)).or_default();
        *runs = runs.saturating_add(1);
        if *runs < RUNS_FOR_A_GRAPH {
            return unsafe { work.issue(gpu, staging) };
        }
        let graph = match Graph::capture(gpu, || unsafe { work.issue(gpu, staging) }) {
            Ok(graph) => graph,
            // Nothing has run yet. If the GPU itself has failed, that shows in the plain launches.
            Err(cause) => {
                tracing::warn!("a step runs without a graph: {cause}");
                self.clear();
                return unsafe { work.issue(gpu, staging) };
            }
        };
        self.commands += work.commands.len();
        unsafe { self.ready.entry(work.clone()).or_insert(graph).launch(gpu) }
    }

    pub fn clear(&mut self) {
        self.ready.clear();
        self.run_counts.clear();
        self.commands = 0;
    }
}

//! The resources that every CPU kernel runs with.

use std::num::NonZeroUsize;

use super::isa::Isa;
use super::memory::Arena;
use super::numa::Nodes;
use super::pool::Pool;
use crate::{Error, Result};

/// A CPU device: an instruction set, a pool of threads, and memory for weights.
pub struct Cpu {
    pub(super) isa: Isa,
    pub(super) pool: Pool,
    /// One arena for each NUMA node.
    pub(super) arenas: Vec<Arena>,
}

impl Cpu {
    /// Starts a pool of `threads` threads, the caller included.
    pub fn new(isa: Isa, threads: NonZeroUsize) -> Result<Self> {
        Self::on_nodes(isa, threads, Nodes::detect(threads.get()))
    }

    pub(super) fn on_nodes(isa: Isa, threads: NonZeroUsize, nodes: Nodes) -> Result<Self> {
        let arenas = (0..nodes.count()).map(|_| Arena::default()).collect();
        let pool = Pool::new(threads.get(), nodes)
            .map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self { isa, pool, arenas })
    }
}

//! Takes turns at trying grammars, so that slow ones wait only for each other.
//!
//! Each grammar starts in a quick lane. One that needs more time or memory than that has is
//! stopped, and queues for the slow lane.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};
use trackyard_wire::generation::Failure;

use crate::MAX_GRAMMAR_BYTES;
use crate::process::{Fault, Job, Outcome, Process, until_spent};

/// The most memory for one compilation.
const MOST_BYTES: u64 = 128 << 20;
const QUICK_LANES: usize = 2;
/// The CPU time in a quick lane, which is enough for dozens of tools.
const QUICK_TIME: Duration = Duration::from_millis(100);
/// The bound on all grammars that wait. A small one counts as `LEAST_QUEUED_BYTES`.
const QUEUE_BYTES: usize = 64 << 20;
const LEAST_QUEUED_BYTES: usize = 64 << 10;
const SLOW_QUEUE: usize = 16;

#[derive(Debug)]
pub enum Refusal {
    Fault(Fault),
    /// The grammar was not tried.
    Failed(Failure),
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Self::Failed(Failure::Internal(format!("the constraint could not be compiled: {cause}")))
    }
}

impl From<TryAcquireError> for Refusal {
    fn from(_: TryAcquireError) -> Self {
        Self::Failed(Failure::Overloaded("too many large constraints wait to be compiled".into()))
    }
}

/// A grammar that compiles within the limits. This holds its lane, for compiling it again.
pub struct Passed {
    /// The most memory that the compilation took.
    pub bytes: u64,
    _lane: Option<OwnedSemaphorePermit>,
}

impl Passed {
    fn new(outcome: Outcome, lane: Option<OwnedSemaphorePermit>) -> Result<Self, Refusal> {
        Ok(Self { bytes: outcome.verdict().map_err(Refusal::Fault)?, _lane: lane })
    }
}

pub struct Trials {
    quick_bytes: u64,
    slow_bytes: u64,
    is_private: bool,
    queue: Semaphore,
    quick: Arc<Semaphore>,
    slow_queue: Semaphore,
    slow: Arc<Semaphore>,
}

impl Trials {
    /// The memory for all lanes together, where a node can spare it.
    pub const MEMORY_BYTES: u64 = 2 * MOST_BYTES;

    /// The lanes share `memory_bytes`. A private node has no slow lane.
    pub fn new(memory_bytes: u64, is_private: bool) -> Self {
        let slow_bytes = if is_private { 0 } else { (memory_bytes / 3 * 2).min(MOST_BYTES) };
        Self {
            quick_bytes: (memory_bytes - slow_bytes) / QUICK_LANES as u64,
            slow_bytes,
            is_private,
            queue: Semaphore::new(QUEUE_BYTES),
            quick: Semaphore::new(QUICK_LANES).into(),
            slow_queue: Semaphore::new(SLOW_QUEUE),
            slow: Semaphore::new(1).into(),
        }
    }

    /// Dropping the future stops the work, unless the node is private.
    pub async fn run(&self, job: Arc<Job>) -> Result<Passed, Refusal> {
        if job.lark.len() > MAX_GRAMMAR_BYTES {
            let cause = format!("its grammar has over {MAX_GRAMMAR_BYTES} bytes");
            return Err(Refusal::Fault(Fault { part: None, cause }));
        }
        let queued_bytes = job.lark.len().max(LEAST_QUEUED_BYTES) as u32;
        let _queued = self.queue.try_acquire_many(queued_bytes)?;
        let quick = self.quick.clone().acquire_owned().await.ok();
        let (process, quick_bytes) = (Process::start(self.is_private)?, self.quick_bytes);
        if self.is_private {
            // A process that is killed cannot wipe its memory, so this one runs to its end.
            let trial = async move { Passed::new(process.run(&job, quick_bytes).await?, quick) };
            return tokio::spawn(trial).await.map_err(io::Error::other)?;
        }
        let quick_time = until_spent(process.id, QUICK_TIME);
        tokio::select! {
            biased;
            outcome = process.run(&job, quick_bytes) => match outcome? {
                Outcome::OutOfMemory(_) => {}
                outcome => return Passed::new(outcome, quick),
            },
            () = quick_time => {}
        }
        drop(quick);
        let _waiting = self.slow_queue.try_acquire()?;
        let slow = self.slow.clone().acquire_owned().await.ok();
        Passed::new(Process::start(false)?.run(&job, self.slow_bytes).await?, slow)
    }
}

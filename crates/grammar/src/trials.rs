//! Schedules the trials of grammars, so that slow ones hold up no others.
//!
//! Each grammar starts in a quick slot. One that needs more time or memory than that slot has is
//! stopped, and queues for the slow slot. One quick slot takes the grammar that has waited longest
//! and the other the newest, which therefore does not wait for a flood that came before it.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError, watch};
use trackyard_generation::Failure;
use trackyard_privacy::Privacy;

use crate::MAX_GRAMMAR_BYTES;
use crate::process::{Fault, Job, Outcome, Process, until_spent};

/// The most memory for one compilation.
const MAX_COMPILATION_BYTES: u64 = 128 << 20;
const QUICK_SLOTS: usize = 2;
/// The CPU time in a quick slot, which is enough for dozens of tools.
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

/// A grammar that compiles within the limits. This holds its slot, for compiling it again.
pub struct Passed {
    /// The most memory that the compilation took.
    pub bytes: u64,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Passed {
    fn new(outcome: Outcome, slot: Option<OwnedSemaphorePermit>) -> Result<Self, Refusal> {
        Ok(Self { bytes: outcome.verdict().map_err(Refusal::Fault)?, _slot: slot })
    }
}

/// Tries grammars in child processes, a few at a time and within limits on time and memory.
pub struct Trials {
    quick_bytes: u64,
    slow_bytes: u64,
    privacy: Privacy,
    queue: Semaphore,
    for_oldest: Arc<Semaphore>,
    for_newest: Arc<Semaphore>,
    /// The numbers of the grammars that wait for a quick slot, in the order of their arrival.
    waiting: watch::Sender<BTreeSet<u64>>,
    slow_queue: Semaphore,
    slow: Arc<Semaphore>,
}

/// A place among [`Trials::waiting`], which dropping gives up.
struct Ticket<'a> {
    waiting: &'a watch::Sender<BTreeSet<u64>>,
    number: u64,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.waiting.send_if_modified(|waiting| waiting.remove(&self.number));
    }
}

impl Trials {
    /// The memory for all slots together, where a node can spare it.
    pub const MEMORY_BYTES: u64 = 2 * MAX_COMPILATION_BYTES;

    /// Creates the slots, which share `memory_bytes`. A private node has no slow slot.
    pub fn new(memory_bytes: u64, privacy: Privacy) -> Self {
        let slow_bytes = if privacy.wipes_memory() {
            0
        } else {
            (memory_bytes / 3 * 2).min(MAX_COMPILATION_BYTES)
        };
        Self {
            quick_bytes: (memory_bytes - slow_bytes) / QUICK_SLOTS as u64,
            slow_bytes,
            privacy,
            queue: Semaphore::new(QUEUE_BYTES),
            for_oldest: Semaphore::new(1).into(),
            for_newest: Semaphore::new(1).into(),
            waiting: watch::Sender::default(),
            slow_queue: Semaphore::new(SLOW_QUEUE),
            slow: Semaphore::new(1).into(),
        }
    }

    async fn quick_slot(&self) -> Option<OwnedSemaphorePermit> {
        let mut number = 0;
        self.waiting.send_modify(|waiting| {
            number = waiting.last().map_or(0, |last| last + 1);
            waiting.insert(number);
        });
        let _ticket = Ticket { waiting: &self.waiting, number };
        let mut waiting = self.waiting.subscribe();
        let as_newest = async {
            loop {
                let is_newest = waiting.borrow_and_update().last() == Some(&number);
                tokio::select! {
                    slot = self.for_newest.clone().acquire_owned(), if is_newest => return slot,
                    _ = waiting.changed() => {}
                }
            }
        };
        tokio::select! {
            slot = self.for_oldest.clone().acquire_owned() => slot.ok(),
            slot = as_newest => slot.ok(),
        }
    }

    /// Tries a grammar. Dropping the future stops the work, unless the node is private.
    pub async fn run(&self, job: Arc<Job>) -> Result<Passed, Refusal> {
        if job.lark.len() > MAX_GRAMMAR_BYTES {
            let cause = format!("its grammar has over {MAX_GRAMMAR_BYTES} bytes");
            return Err(Refusal::Fault(Fault { part: None, cause }));
        }
        let queued_bytes = job.lark.len().max(LEAST_QUEUED_BYTES) as u32;
        let _queued = self.queue.try_acquire_many(queued_bytes)?;
        let quick = self.quick_slot().await;
        let (process, quick_bytes) = (Process::start(self.privacy)?, self.quick_bytes);
        if self.privacy.wipes_memory() {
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
        Passed::new(Process::start(self.privacy)?.run(&job, self.slow_bytes).await?, slow)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    #[test]
    fn one_quick_slot_serves_the_newest_and_the_other_the_oldest() {
        let trials = Trials::new(0, Privacy::Plain);
        let mut context = Context::from_waker(Waker::noop());
        let mut take = || pin!(trials.quick_slot()).poll(&mut context);
        let busy = [take(), take()];
        let mut waiting: Vec<_> = (0..5).map(|_| Box::pin(trials.quick_slot())).collect();
        let mut poll_all =
            || -> Vec<_> { waiting.iter_mut().map(|it| it.as_mut().poll(&mut context)).collect() };
        assert!(busy.iter().all(Poll::is_ready));
        assert!((0..2).all(|_| poll_all().iter().all(Poll::is_pending)));
        drop(busy);
        let are_served: Vec<_> = poll_all().iter().map(Poll::is_ready).collect();
        assert_eq!(are_served, [true, false, false, false, true]);
    }
}

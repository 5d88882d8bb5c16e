//! A persistent pool for the many short parallel loops of a step.
//!
//! A decode step runs hundreds of loops of tens of microseconds, less than it takes to wake a
//! thread. So workers spin for a moment between loops, and the caller works too and never waits
//! for a worker that has not started.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::numa::{MAX_NODES, Nodes};

/// How long an idle worker spins. It bridges a layer's trip over the network, after which the caller
/// would otherwise wake each worker in turn. A worker yields as it spins, since nodes may share cores.
const SPIN: Duration = Duration::from_millis(3);

/// The most runs that a loop is cut into. A thread that has finished looks at each of them, so more
/// threads than this share runs.
const MAX_RUNS: usize = MAX_NODES;

/// A counter with a cache line to itself, so that writing it disturbs no reader of another.
#[derive(Default)]
#[repr(align(64))]
struct OwnLine(AtomicUsize);

struct Job<'a> {
    body: &'a (dyn Fn(Range<usize>) + Sync),
    count: usize,
    threads: usize,
    nodes: usize,
    /// The number of runs that each NUMA node's part of the loop is cut into.
    runs_per_node: usize,
    /// How many ranges of each run have been claimed.
    claims: [OwnLine; MAX_RUNS],
    panicked: AtomicBool,
}

impl Job<'_> {
    /// Claims and runs ever smaller ranges, which gives an even finish. A thread starts with a run of
    /// its own, so that what it prefetches at the end of one range is the start of its next. It then
    /// helps with its node's other runs, and last with other nodes'.
    fn work(&self, node: usize, thread: usize) {
        let Self { nodes, runs_per_node, .. } = *self;
        let runs = nodes * runs_per_node;
        for turn in 0..runs {
            let run = (node + turn / runs_per_node) % nodes * runs_per_node
                + (thread + turn) % runs_per_node;
            let first = self.count * run / runs;
            let count = self.count * (run + 1) / runs - first;
            let end = |start: usize| start + ((count - start) * runs / (2 * self.threads)).max(1);
            // A claim is a range's number, so that no thread has to try again.
            let (mut number, mut start) = (0, 0);
            loop {
                let claim = self.claims[run].0.fetch_add(1, SeqCst);
                while number < claim && start < count {
                    (number, start) = (number + 1, end(start));
                }
                if start >= count {
                    break;
                }
                let range = first + start..first + end(start).min(count);
                if catch_unwind(AssertUnwindSafe(|| (self.body)(range))).is_err() {
                    self.panicked.store(true, SeqCst);
                }
            }
        }
    }
}

/// The state that the caller and the workers share.
#[derive(Default)]
struct Shared {
    /// The current job, or null. A job stays alive until this is null again and `active_workers`
    /// has been zero.
    job: AtomicPtr<Job<'static>>,
    active_workers: OwnLine,
    parked_workers: OwnLine,
    /// A counter that the caller raises to wake the workers.
    generation: OwnLine,
    closed: AtomicBool,
    nodes: Nodes,
}

impl Shared {
    fn serve(&self, thread: usize) {
        let (mut seen, node) = (0, self.nodes.current());
        while !self.closed.load(SeqCst) {
            let idle_since = Instant::now();
            while self.generation.0.load(SeqCst) == seen {
                if idle_since.elapsed() < SPIN {
                    thread::yield_now();
                    continue;
                }
                // The caller either sees this count, or has raised the generation already.
                self.parked_workers.0.fetch_add(1, SeqCst);
                if self.generation.0.load(SeqCst) == seen {
                    thread::park();
                }
                self.parked_workers.0.fetch_sub(1, SeqCst);
            }
            seen = self.generation.0.load(SeqCst);
            self.active_workers.0.fetch_add(1, SeqCst);
            // SAFETY: this worker counted itself as active before it read the pointer.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                job.work(node, thread);
            }
            self.active_workers.0.fetch_sub(1, SeqCst);
        }
    }
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    in_use: Mutex<()>,
}

impl Pool {
    /// Starts a pool of `threads` threads, of which the caller is one.
    pub fn new(threads: usize, nodes: Nodes) -> std::io::Result<Self> {
        let shared = Arc::new(Shared { nodes, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), in_use: Mutex::new(()) };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.workers.push(builder.spawn(move || {
                shared.nodes.pin_thread(index, threads);
                shared.serve(index);
            })?);
        }
        Ok(pool)
    }

    pub fn nodes(&self) -> &Nodes {
        &self.shared.nodes
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `body` on ranges that cover `0..count` exactly once.
    pub fn run(&self, count: usize, body: impl Fn(Range<usize>) + Sync) {
        self.run_erased(count, &body);
    }

    fn run_erased(&self, count: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
        // A second caller, such as a loader beside a serving node, works alone instead of waiting.
        let is_parallel = count > 1 && !self.workers.is_empty();
        let Some(guard) = is_parallel.then(|| self.in_use.try_lock().ok()).flatten() else {
            return body(0..count);
        };

        let job = Job {
            body,
            count,
            threads: self.threads(),
            nodes: self.nodes().count(),
            runs_per_node: (self.threads().min(MAX_RUNS) / self.nodes().count()).max(1),
            claims: Default::default(),
            panicked: AtomicBool::new(false),
        };
        self.shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.wake(count - 1);
        job.work(self.nodes().current(), 0);
        self.shared.job.store(std::ptr::null_mut(), SeqCst);
        while self.shared.active_workers.0.load(SeqCst) > 0 {
            thread::yield_now();
        }
        drop(guard);
        assert!(!job.panicked.load(SeqCst), "a kernel panicked");
    }

    fn wake(&self, workers: usize) {
        self.shared.generation.0.fetch_add(1, SeqCst);
        if self.shared.parked_workers.0.load(SeqCst) > 0 {
            self.workers.iter().take(workers).for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.wake(usize::MAX);
        for worker in self.workers.drain(..) {
            // Workers catch the panics of their jobs, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

/// A slice that the tasks of one loop write in separate places.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` obliges its callers not to share elements.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No two slices that are alive at once may overlap.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// # Safety
    /// The result may overlap no slice from [`Disjoint::slice`] that is alive.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start);
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_runs_once_even_with_two_callers() {
        // Threads have a run each, or share runs, or are fewer than the nodes.
        for (threads, nodes) in [(3, 3), (3, 0), (5, 2), (MAX_RUNS + 3, 3), (2, 3)] {
            let nodes = Nodes(vec![super::super::numa::allowed_processors(); nodes]);
            let pool = Pool::new(threads, nodes).unwrap();
            let call = || {
                for count in 0..300 {
                    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    pool.run(count, |range| range.for_each(|i| _ = runs[i].fetch_add(1, SeqCst)));
                    assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
                }
            };
            thread::scope(|scope| {
                scope.spawn(call);
                call();
            });
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(2, Nodes::default()).unwrap();
        let failing = || pool.run(8, |range| assert!(!range.contains(&5)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let total = AtomicUsize::new(0);
        pool.run(8, |range| _ = total.fetch_add(range.len(), SeqCst));
        assert_eq!(total.load(SeqCst), 8);
    }
}

//! Runs QUIC on whichever thread is waiting for it.
//!
//! A token crosses the network twice in each layer. If the network thread moved the packets, each
//! crossing would wake a thread at either end, which takes longer than the crossing. So a compute
//! thread that waits borrows the endpoint, and reads and writes the socket itself. The network
//! thread takes it back once that thread has stayed away, so a busy or stuck node still answers.

use std::future::poll_fn;
use std::io::ErrorKind::WouldBlock;
use std::net::UdpSocket;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use quinn::{AsyncTimer, AsyncUdpSocket, Runtime};
use tokio::io::Interest;
use tokio::runtime::Handle;

use crate::contention::CoreContention;
use crate::socket::Socket;

/// A loan of the endpoint ends after one or two such times in which the borrower has not polled.
/// That is about the delay that peers allow an acknowledgement.
const LOAN: Duration = Duration::from_millis(3);
/// A flood of packets must not keep the borrower from its work.
const POLLS_PER_TURN: usize = 16;

const ON_NETWORK_THREAD: u8 = 0;
const LENT: u8 = 1;
const OVERDUE: u8 = 2;

/// The waker of all tasks.
#[derive(Default)]
struct Signal {
    has_work: AtomicBool,
    place: AtomicU8,
    network_thread: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.has_work.store(true, SeqCst);
        if self.place.load(SeqCst) == ON_NETWORK_THREAD {
            self.network_thread.wake();
        }
    }
}

/// The executor of quinn's tasks, which the network thread or a waiting compute thread runs.
pub(crate) struct Pump {
    pub socket: Arc<Socket>,
    runtime: Handle,
    tasks: Mutex<FuturesUnordered<BoxFuture<'static, ()>>>,
    /// New tasks wait apart from `tasks`, since tasks spawn others while that is locked.
    spawned: Mutex<Vec<BoxFuture<'static, ()>>>,
    signal: Arc<Signal>,
    contention: Mutex<CoreContention>,
}

/// Drops the tasks when the network thread's part ends. They refer to the pump, so they would
/// otherwise outlive the runtime.
struct TaskGuard(Arc<Pump>);

impl Drop for TaskGuard {
    fn drop(&mut self) {
        let spawned = std::mem::take(&mut *self.0.spawned.lock());
        drop((spawned, std::mem::take(&mut *self.0.tasks.lock())));
    }
}

impl Pump {
    pub fn new(socket: UdpSocket) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            socket: Arc::new(Socket::new(socket)?),
            runtime: Handle::current(),
            tasks: Mutex::default(),
            spawned: Mutex::default(),
            signal: Arc::default(),
            contention: Mutex::default(),
        }))
    }

    /// Starts the network thread's part, which ends with the last task.
    pub fn start(self: &Arc<Self>) {
        let guard = TaskGuard(self.clone());
        self.runtime.spawn(async move {
            loop {
                match guard.0.run_until_lent().await {
                    Ok(true) => guard.0.until_returned().await,
                    Ok(false) => return,
                    Err(cause) => return tracing::error!("cannot watch the UDP socket: {cause}"),
                }
            }
        });
    }

    /// Polls the tasks that have work, and returns whether any task is left.
    fn poll_tasks(&self) -> bool {
        let (mut tasks, waker) = (self.tasks.lock(), Waker::from(self.signal.clone()));
        self.signal.has_work.store(false, SeqCst);
        tasks.extend(self.spawned.lock().drain(..));
        while tasks.poll_next_unpin(&mut Context::from_waker(&waker)) == Poll::Ready(Some(())) {}
        !tasks.is_empty() || !self.spawned.lock().is_empty()
    }

    /// Runs the tasks until a thread borrows the endpoint. Returns false once no task is left. The
    /// socket is watched only meanwhile, or each packet for a borrower would wake this thread too.
    async fn run_until_lent(&self) -> io::Result<bool> {
        let watched = self.socket.watch()?;
        poll_fn(|context| {
            self.signal.network_thread.register(context.waker());
            if self.signal.place.load(SeqCst) != ON_NETWORK_THREAD {
                return Poll::Ready(Ok(true));
            }
            while watched.poll_recv_ready(context)?.is_ready() {
                // This only takes note of the event: the reader goes on until the socket is empty.
                let _ = watched.try_io(Interest::READABLE, || Err::<(), _>(WouldBlock.into()));
                self.socket.reader.wake();
            }
            if self.poll_tasks() { Poll::Pending } else { Poll::Ready(Ok(false)) }
        })
        .await
    }

    async fn until_returned(&self) {
        let Signal { place, network_thread, .. } = &*self.signal;
        let mut returned = poll_fn(|context| {
            network_thread.register(context.waker());
            if place.load(SeqCst) == ON_NETWORK_THREAD { Poll::Ready(()) } else { Poll::Pending }
        });
        while tokio::time::timeout(LOAN, &mut returned).await.is_err() {
            place.update(
                SeqCst,
                SeqCst,
                |place| if place == LENT { OVERDUE } else { ON_NETWORK_THREAD },
            );
        }
    }

    fn borrow(&self) {
        if self.signal.place.swap(LENT, SeqCst) == ON_NETWORK_THREAD {
            self.signal.network_thread.wake();
        }
    }

    pub fn give_back(&self) {
        if self.signal.place.swap(ON_NETWORK_THREAD, SeqCst) != ON_NETWORK_THREAD {
            self.signal.network_thread.wake();
        }
    }

    /// Does on this thread what the tasks have to do, such as sending what was written.
    fn flush(&self) {
        let _context = self.runtime.enter();
        self.borrow();
        for _ in 0..POLLS_PER_TURN {
            if !self.signal.has_work.load(SeqCst) {
                break;
            }
            self.poll_tasks();
        }
    }

    pub fn block_on<F: Future>(&self, future: F, awake: Duration) -> F::Output {
        let (mut future, start) = (pin!(future), Instant::now());
        let stays_awake = !awake.is_zero() && !self.contention.lock().must_sleep();
        while stays_awake && start.elapsed() < awake {
            self.flush();
            let _context = self.runtime.enter();
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                self.flush();
                return output;
            }
            if !self.signal.has_work.load(SeqCst) {
                let before = Instant::now();
                std::thread::yield_now();
                self.contention.lock().yielded_for(before.elapsed(), awake);
                self.socket.reader.wake();
            }
        }
        self.give_back();
        self.runtime.block_on(future)
    }
}

impl Runtime for Pump {
    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        quinn::TokioRuntime.new_timer(at)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        // As on tokio, a panic ends its own task only.
        self.spawned.lock().push(AssertUnwindSafe(task).catch_unwind().map(drop).boxed());
        self.signal.clone().wake();
    }

    fn wrap_udp_socket(&self, _: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        Err(io::Error::other("an endpoint keeps its socket"))
    }
}

impl fmt::Debug for Pump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pump")
    }
}

//! A complete group, as one member's engine uses it.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use trackyard_cluster::Node;
use trackyard_generation::Failure;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::time_awake;
use trackyard_wire::group::{Capacity, Message, Step, Wipe};

/// How long a member waits for another while no loading advances. It outlasts a wait for experts.
pub(super) const SYNC_LIMIT: Duration = Duration::from_secs(120);
/// Well below the time after which the watchdog suspects a hang.
const HEARTBEAT_PAUSE: Duration = Duration::from_secs(1);
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

pub(super) type Stream = Channel<Message, Message>;

/// What a lead has its followers do.
pub(crate) enum Order {
    Step(Step),
    Wipe(Wipe),
}

/// Another member.
pub(super) struct Mate {
    pub id: String,
    pub rank: usize,
    pub stream: Stream,
}

/// Dropping it ends the group for all its members, so none is left waiting.
pub(crate) struct Session {
    /// The members' caches hold what one lead wrote within one session.
    pub id: u64,
    /// The least that any member has.
    pub capacity: Capacity,
    /// The lead comes first.
    pub(super) mates: Vec<Mate>,
    /// `None` for a track that is alone.
    node: Option<Node>,
    /// As for the latest step.
    awake: Duration,
    pub(super) over: CancellationToken,
}

fn lost(id: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Interrupted(format!("the track group lost {id}: {cause}"))
}

impl Mate {
    async fn exchange(
        &mut self,
        sent: &[Message],
        expected: usize,
    ) -> Result<Vec<Message>, Failure> {
        let (received, result) = self.stream.exchange(sent, expected).await;
        match received.last() {
            Some(Message::Failed(failure)) => Err(failure.clone()),
            _ => result.map(|()| received).map_err(|cause| lost(&self.id, cause)),
        }
    }
}

impl Session {
    pub fn alone(capacity: Capacity) -> Self {
        Self::new(0, capacity, Vec::new(), None)
    }

    pub(super) fn new(id: u64, capacity: Capacity, mates: Vec<Mate>, node: Option<Node>) -> Self {
        Self { id, capacity, mates, node, awake: Duration::ZERO, over: CancellationToken::new() }
    }

    fn note(&mut self, step: &Step) {
        self.awake = time_awake(step.sequences.iter().map(|stretch| stretch.rows as usize).sum());
    }

    pub fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    /// `plan(rank)` is what to send to that member, and how many messages it owes.
    pub(super) fn exchange<'a>(
        &mut self,
        limit: Option<Duration>,
        plan: impl Fn(usize) -> (&'a [Message], usize),
    ) -> Result<Vec<Vec<Message>>> {
        let Some(Node { endpoint, loading, heartbeat, .. }) = &self.node else {
            return Ok(Vec::new());
        };
        let start = Instant::now();
        let all = try_join_all(self.mates.iter_mut().map(async |mate| {
            let (sent, expected) = plan(mate.rank);
            let limit = {
                let mut exchange = pin!(mate.exchange(sent, expected));
                loop {
                    heartbeat.beat();
                    if let Ok(result) = timeout(HEARTBEAT_PAUSE, &mut exchange).await {
                        return result;
                    }
                    if let Some(limit) = limit.filter(|&limit| loading.has_stalled(start, limit)) {
                        break limit;
                    }
                }
            };
            Err(lost(&mate.id, format!("it sent nothing for {limit:?}")))
        }));
        // A member that waits for a live one must still learn that another is gone.
        let ended = || Failure::Interrupted("the track group lost a member".into());
        Ok(endpoint
            .block_on(self.over.run_until_cancelled(all), self.awake)
            .ok_or_else(ended)??)
    }

    pub fn announce(&mut self, step: &Step) -> Result<()> {
        if !self.mates.is_empty() {
            self.note(step);
            let step = [Message::Step(step.clone())];
            self.exchange(Some(SYNC_LIMIT), |_| (&step, 0))?;
        }
        Ok(())
    }

    pub fn announce_wipe(&mut self, wipe: &Wipe) -> Result<()> {
        self.renew_buffers(wipe);
        let wipe = [Message::Wipe(wipe.clone())];
        self.exchange(Some(SYNC_LIMIT), |_| (&wipe, 0)).map(drop)
    }

    fn renew_buffers(&mut self, wipe: &Wipe) {
        self.mates.iter_mut().filter(|_| wipe.buffers).for_each(|it| it.stream.renew_buffer());
    }

    pub fn next_order(&mut self) -> Result<Order> {
        let heard = self.exchange(None, |rank| (&[], usize::from(rank == 0)))?;
        match heard.into_iter().flatten().next() {
            Some(Message::Step(step)) => {
                self.note(&step);
                Ok(Order::Step(step))
            }
            Some(Message::Wipe(wipe)) => {
                self.renew_buffers(&wipe);
                Ok(Order::Wipe(wipe))
            }
            _ => bail!("the lead spoke out of turn"),
        }
    }

    /// For a wait since `start` that does not read the streams: whether to give it up.
    pub(super) fn is_broken(&self, start: Instant) -> bool {
        self.node.iter().for_each(|node| node.heartbeat.beat());
        self.is_over()
            || self.node.iter().any(|node| node.loading.has_stalled(start, SYNC_LIMIT))
            || self.mates.iter().any(|mate| mate.stream.abandoned().now_or_never().is_some())
    }

    /// Prefers the reason that a member has left behind.
    pub(super) fn explain(&mut self, cause: impl std::fmt::Display) -> Failure {
        let mut last_words =
            self.mates.iter_mut().filter_map(|mate| match mate.stream.receive().now_or_never() {
                Some(Ok(Some(Message::Failed(failure)))) => Some(failure),
                _ => None,
            });
        last_words.next().unwrap_or_else(|| lost("a member", cause))
    }

    /// Tells the others why, and ends the group. A node alone goes on.
    pub fn abort(&mut self, failure: &Failure) {
        let Some(Node { endpoint, .. }) = &self.node else { return };
        let last = Message::Failed(failure.clone());
        let farewells = join_all(self.mates.iter_mut().map(|mate| mate.stream.send(&last)));
        let farewells = async { timeout(FAREWELL_LIMIT, farewells).await };
        let _ = endpoint.block_on(farewells, Duration::ZERO);
        self.over.cancel();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.over.cancel();
    }
}

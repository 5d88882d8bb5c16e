//! A complete group, as one member's engine uses it.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use trackyard_cluster::Node;
use trackyard_engine::{Heartbeat, Order, PageCopy, Step, Wipe};
use trackyard_generation::Failure;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::time_awake;
use trackyard_wire::group::{Capacity, Message};

use super::messages::{
    decode_copy, decode_step, decode_wipe, encode_copy, encode_step, encode_wipe,
};

/// How long a group may take to form, once its lead has found a node of each rank.
pub(super) const MEETING_LIMIT: Duration = Duration::from_secs(5);
/// How long a member waits for another while no loading advances. It outlasts a wait for experts.
pub(super) const SYNC_LIMIT: Duration = Duration::from_secs(120);
/// A waiting member beats this often, well before the watchdog suspects a hang.
const HEARTBEAT_PAUSE: Duration = Duration::from_secs(1);
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

pub(super) type Stream = Channel<Message, Message>;

/// Another member of the group.
pub(super) struct GroupPeer {
    pub id: String,
    pub rank: usize,
    pub stream: Stream,
}

/// One meeting of a group's members. Dropping it ends the group for all, so none is left waiting.
pub(crate) struct Session {
    /// The members' caches hold what one lead wrote within one session.
    pub id: u64,
    /// The KV cache that every member has.
    pub capacity: Capacity,
    /// Whether all followers speak a version in which pages can be copied. Only a lead knows.
    pub(super) copies_pages: bool,
    /// The other members. For a follower, the lead comes first.
    pub(super) peers: Vec<GroupPeer>,
    node: Node,
    heartbeat: Heartbeat,
    /// How long a wait spins before it sleeps, which depends on the latest step's size.
    awake: Duration,
    pub(super) over: CancellationToken,
}

fn lost(id: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Interrupted(format!("the track group lost {id}: {cause}"))
}

impl GroupPeer {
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
    pub(super) fn new(
        id: u64,
        capacity: Capacity,
        peers: Vec<GroupPeer>,
        node: Node,
        heartbeat: Heartbeat,
    ) -> Self {
        let over = CancellationToken::new();
        Self {
            id,
            capacity,
            copies_pages: true,
            peers,
            node,
            heartbeat,
            awake: Duration::ZERO,
            over,
        }
    }

    pub fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    /// Exchanges messages with all members. `plan` gives for a rank what to send to that member,
    /// and how many messages it owes.
    pub(super) fn exchange<'a>(
        &mut self,
        limit: Option<Duration>,
        plan: impl Fn(usize) -> (&'a [Message], usize),
    ) -> Result<Vec<Vec<Message>>> {
        let (Node { endpoint, loading, .. }, heartbeat) = (&self.node, &self.heartbeat);
        let start = Instant::now();
        let all = try_join_all(self.peers.iter_mut().map(async |member| {
            let (sent, expected) = plan(member.rank);
            let limit = {
                let mut exchange = pin!(member.exchange(sent, expected));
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
            Err(lost(&member.id, format!("it sent nothing for {limit:?}")))
        }));
        // A member that waits for a live one must still learn that another is gone.
        let ended = || Failure::Interrupted("the track group lost a member".into());
        Ok(endpoint
            .block_on(self.over.run_until_cancelled(all), self.awake)
            .ok_or_else(ended)??)
    }

    pub(super) fn announce(&mut self, step: &Step) -> Result<()> {
        self.awake = time_awake(step.rows());
        let step = [Message::Step(encode_step(step))];
        self.exchange(Some(SYNC_LIMIT), |_| (&step, 0)).map(drop)
    }

    pub(super) fn announce_wipe(&mut self, wipe: &Wipe) -> Result<()> {
        self.renew_buffers(wipe);
        let wipe = [Message::Wipe(encode_wipe(wipe))];
        self.exchange(Some(SYNC_LIMIT), |_| (&wipe, 0)).map(drop)
    }

    pub(super) fn export_page(&mut self, copy: &PageCopy) -> Result<Vec<Bytes>> {
        let order = [Message::Export(encode_copy(copy))];
        let answers = self.exchange(Some(SYNC_LIMIT), |_| (&order, 1))?.into_iter().flatten();
        let part = |answer| match answer {
            Message::Part(part) => Ok(part),
            _ => bail!("a follower spoke out of turn"),
        };
        answers.map(part).collect()
    }

    pub(super) fn import_page(&mut self, copy: &PageCopy, parts: Vec<Bytes>) -> Result<()> {
        let orders: Vec<_> =
            parts.into_iter().map(|it| [Message::Import(encode_copy(copy), it)]).collect();
        self.exchange(Some(SYNC_LIMIT), |rank| (&orders[rank - 1], 0)).map(drop)
    }

    pub(super) fn hand_in(&mut self, part: Bytes) -> Result<()> {
        let answer = [Message::Part(part)];
        self.exchange(Some(SYNC_LIMIT), |rank| (&answer[..usize::from(rank == 0)], 0)).map(drop)
    }

    /// Replaces the streams' buffers, which may hold states of a sequence that has ended.
    fn renew_buffers(&mut self, wipe: &Wipe) {
        self.peers.iter_mut().filter(|_| wipe.buffers).for_each(|it| it.stream.renew_buffer());
    }

    /// Waits for the lead's next order. It fails once the group has ended.
    pub fn next_order(&mut self) -> Result<Order> {
        let heard = self.exchange(None, |rank| (&[], usize::from(rank == 0)))?;
        match heard.into_iter().flatten().next() {
            Some(Message::Step(step)) => {
                let step = decode_step(step)?;
                self.awake = time_awake(step.rows());
                Ok(Order::Step(step))
            }
            Some(Message::Wipe(wipe)) => {
                let wipe = decode_wipe(wipe);
                self.renew_buffers(&wipe);
                Ok(Order::Wipe(wipe))
            }
            Some(Message::Export(copy)) => Ok(Order::Export(decode_copy(copy))),
            Some(Message::Import(copy, part)) => Ok(Order::Import(decode_copy(copy), part)),
            _ => bail!("the lead spoke out of turn"),
        }
    }

    /// Returns whether to give up a wait that began at `start`, and that does not read the streams.
    pub(super) fn is_broken(&self, start: Instant) -> bool {
        self.heartbeat.beat();
        self.is_over()
            || self.node.loading.has_stalled(start, SYNC_LIMIT)
            || self.peers.iter().any(|member| member.stream.abandoned().now_or_never().is_some())
    }

    /// Returns why the group broke: the reason that a member has left behind, or else `cause`.
    pub(super) fn explain(&mut self, cause: impl std::fmt::Display) -> Failure {
        let mut last_words = self.peers.iter_mut().filter_map(|member| {
            match member.stream.receive().now_or_never() {
                Some(Ok(Some(Message::Failed(failure)))) => Some(failure),
                _ => None,
            }
        });
        last_words.next().unwrap_or_else(|| lost("a member", cause))
    }

    /// Tells the others why, and ends the group.
    pub(super) fn abort(&mut self, failure: &Failure) {
        let last = Message::Failed(failure.clone());
        let farewells = join_all(self.peers.iter_mut().map(|member| member.stream.send(&last)));
        let farewells = async { timeout(FAREWELL_LIMIT, farewells).await };
        let _ = self.node.endpoint.block_on(farewells, Duration::ZERO);
        self.over.cancel();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.over.cancel();
    }
}

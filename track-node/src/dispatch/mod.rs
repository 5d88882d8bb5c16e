//! Sends each lane's rows to the expert nodes, and adds up what comes back.
//!
//! [`Gather`] decides where pairs go and which replies count. This is its I/O.

mod exchange;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::{AbortHandle, Aborted, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};
use trackyard_cluster::{Node, Peer};
use trackyard_generation::Failure;
use trackyard_kernels::{Pair, Sums};
use trackyard_model::LayerId;
use trackyard_placement::{Action, CallId, Failover, Gather, Overlap, PROBE_PAUSE, ShardId};
use trackyard_service::{Heartbeat, Loading};
use trackyard_wire::Endpoint;
use trackyard_wire::dispatch::time_awake;

pub(crate) use self::exchange::LayerCall;
use self::exchange::{Answer, Stream, exchange};
use crate::Options;
use crate::directory::Directory;
use crate::metrics::DispatchMetrics;

/// A call under way. Dropping it drops its stream, which tells the node.
struct Flight {
    peer: Arc<Peer>,
    pairs: Vec<Pair>,
    canceller: AbortHandle,
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.canceller.abort();
    }
}

/// With its lane.
type Landing = (usize, CallId, Result<Result<Answer>, Aborted>);

/// A lane's layer that has not all its sums yet.
struct Open {
    call: LayerCall,
    gather: Gather,
    flights: HashMap<CallId, Flight>,
    sent_at: Instant,
    /// The track has worked on other things for so long since. What that hides of a link is free.
    unattended: Duration,
    /// The latest failure of a call.
    trouble: String,
}

pub(crate) struct Dispatcher {
    endpoint: Endpoint,
    loading: Loading,
    heartbeat: Heartbeat,
    directory: Directory,
    failover: Failover,
    /// Both by lane.
    open: BTreeMap<usize, Open>,
    sums: BTreeMap<usize, Sums>,
    landings: FuturesUnordered<BoxFuture<'static, Landing>>,
    /// The idle streams of each link.
    streams: HashMap<usize, Vec<Stream>>,
    start: Instant,
    /// When the track last turned to its own work.
    left_at: Instant,
    /// It runs on from layer to layer, since setting a timer wakes the network thread.
    ticks: Interval,
    wait: Duration,
    pub metrics: DispatchMetrics,
}

impl Dispatcher {
    pub fn new(node: &Node, options: &Options) -> Result<Self> {
        let mut ticks = interval(PROBE_PAUSE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (open, sums, landings, streams) = Default::default();
        Ok(Self {
            endpoint: node.endpoint.clone(),
            loading: node.loading.clone(),
            heartbeat: node.heartbeat.clone(),
            directory: Directory::new(node),
            failover: Failover::new(options.ignores_link),
            open,
            sums,
            landings,
            streams,
            start: Instant::now(),
            left_at: Instant::now(),
            ticks,
            wait: options.expert_wait,
            metrics: DispatchMetrics::new(&node.metrics)?,
        })
    }

    pub fn overlap(&self) -> Overlap {
        match (self.failover.is_bound_by_link(), self.directory.shares_processors) {
            (true, _) => Overlap::Link,
            (false, true) => Overlap::Nothing,
            (false, false) => Overlap::Experts,
        }
    }

    fn come_back(&mut self) {
        let away = self.left_at.elapsed();
        self.open.values_mut().for_each(|open| open.unattended += away);
    }

    /// Returns once the frames are on their way.
    pub fn send(&mut self, lane: usize, call: LayerCall) -> Result<()> {
        self.come_back();
        let (LayerId { track, layer }, pairs) = (call.layer, &call.routes.pairs);
        let shards = pairs
            .iter()
            .map(|pair| (pair.row as usize, ShardId::on_track(track, layer, pair.expert as usize)));
        let gather = Gather::new(shards, self.wait);
        let has_adapters = call.adapters.iter().any(Option::is_some);
        let gather =
            if has_adapters { gather.with_adapters(call.adapters.clone()) } else { gather };
        self.sums.entry(lane).or_default().reset(call.rows(), call.width);
        let (awake, (flights, unattended, trouble)) = (time_awake(call.rows()), Default::default());
        let (gather, sent_at) = (gather.behind(self.open.len()), Instant::now());
        self.open.insert(lane, Open { call, gather, flights, sent_at, unattended, trouble });
        let endpoint = self.endpoint.clone();
        let sending = async {
            self.act(false)?;
            while let Some(Some(landing)) = self.landings.next().now_or_never() {
                self.land(landing);
            }
            Ok(())
        };
        endpoint.block_on(sending, awake).inspect(|()| self.left_at = Instant::now())
    }

    pub fn collect(&mut self, lane: usize) -> Result<&mut Sums> {
        self.come_back();
        let awake =
            self.open.get(&lane).map_or(Duration::ZERO, |open| time_awake(open.call.rows()));
        self.endpoint.clone().block_on(self.gather(lane), awake)?;
        self.left_at = Instant::now();
        Ok(self.sums.entry(lane).or_default())
    }

    /// Cancels all calls, and leaves the packets to the network thread.
    pub fn rest(&mut self) {
        self.open.clear();
        self.landings.clear();
        self.endpoint.give_back();
    }

    /// The end of a stream has its node free its buffers too.
    pub fn forget(&mut self) {
        self.sums.clear();
        self.streams.clear();
    }

    async fn gather(&mut self, lane: usize) -> Result<()> {
        let mut ticked = false;
        while self.open.contains_key(&lane) {
            self.act(ticked)?;
            let landing = tokio::select! {
                biased;
                Some(landing) = self.landings.next() => Some(landing),
                _ = self.ticks.tick() => None,
            };
            ticked = landing.is_none();
            landing.into_iter().for_each(|landing| self.land(landing));
        }
        Ok(())
    }

    fn act(&mut self, ticked: bool) -> Result<()> {
        self.heartbeat.beat();
        if let Some(late_nodes) = self.failover.take_late_nodes() {
            self.directory.report_late(late_nodes);
        }
        if self.directory.refresh() {
            let peers = &self.directory.peers;
            self.streams.retain(|id, _| peers.iter().any(|peer| peer.link.id() == *id));
            self.failover.retain(|id| peers.iter().any(|peer| peer.member.id == id));
        }
        let (Directory { peers, replicas, .. }, now) = (&self.directory, self.start.elapsed());
        let heard = |node: usize| peers[node].link.acknowledgements();
        for (&lane, Open { call, gather, flights, trouble, .. }) in &mut self.open {
            if ticked && gather.lacks_part(replicas) {
                return Err(crate::adapters::missing().into());
            }
            if let Some(at) = ticked.then(|| self.loading.advanced_at()).flatten() {
                gather.note_loading(at.saturating_duration_since(self.start));
            }
            let probes = ticked.then(|| gather.tick(&mut self.failover, replicas, heard, now));
            let actions =
                gather.poll(&mut self.failover, replicas, heard, now).map_err(|shard| {
                    Failure::Unavailable(format!(
                        "no live copy of {shard} for {:?}, and no progress in loading one{trouble}",
                        self.wait
                    ))
                })?;
            for action in probes.into_iter().flatten().chain(actions) {
                match action {
                    Action::Send { call: id, node, pairs, again } => {
                        self.metrics.retries.inc_by(again.into());
                        let pairs: Vec<_> =
                            pairs.into_iter().map(|p| call.routes.pairs[p]).collect();
                        let (peer, frame) = (peers[node].clone(), (call.frame(&pairs), call.width));
                        let stream = self.streams.get_mut(&peer.link.id()).and_then(Vec::pop);
                        let sent_bytes = self.metrics.sent_bytes.clone();
                        let (landing, canceller) =
                            abortable(exchange(peer.clone(), stream, frame, sent_bytes));
                        self.landings.push(landing.map(move |result| (lane, id, result)).boxed());
                        flights.insert(id, Flight { peer, pairs, canceller });
                    }
                    Action::Cancel(id) => drop(flights.remove(&id)),
                    Action::Probe(node) => peers[node].link.probe(),
                }
            }
        }
        Ok(())
    }

    fn land(&mut self, (lane, id, result): Landing) {
        // A call that was cancelled may have the id of one in the lane's next layer.
        let (Ok(result), Some(open)) = (result, self.open.get_mut(&lane)) else { return };
        let (Some(flight), now) = (open.flights.remove(&id), self.start.elapsed()) else { return };
        let answer = match result {
            Ok(answer) => answer,
            Err(cause) => {
                open.trouble = format!(" ({}: {cause})", flight.peer.member.id);
                return open.gather.failed(id, now);
            }
        };
        let [queue, compute] = answer.spent;
        let queued = queue + open.unattended;
        if let Some(network) = open.gather.replied(id, queued, compute, &mut self.failover, now) {
            let bytes = answer.add_to(&flight.pairs, self.sums.entry(lane).or_default());
            self.metrics.received_bytes.inc_by(bytes as u64);
            if open.gather.is_done() {
                let parts = self.metrics.parts.iter().zip([network, queue, compute]);
                parts.for_each(|(part, time)| part.observe(time.as_secs_f64()));
                self.metrics.seconds.observe(open.sent_at.elapsed().as_secs_f64());
                self.open.remove(&lane);
            }
        }
        self.streams.entry(flight.peer.link.id()).or_default().push(answer.stream);
    }
}

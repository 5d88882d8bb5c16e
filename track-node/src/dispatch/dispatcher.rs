//! Sends frames to the expert nodes and waits for their replies, on the compute thread.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::{AbortHandle, Aborted, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use prometheus::IntCounter;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};
use trackyard_cluster::{Node, Peer};
use trackyard_engine::{Executor, Heartbeat, LocalShards, Origin, ShardSource};
use trackyard_kernels::{Device, Sums};
use trackyard_placement::{CallId, Failover, Overlap, PROBE_PAUSE};
use trackyard_service::Loading;
use trackyard_wire::dispatch::{Call, Reply, time_awake};
use trackyard_wire::{Channel, Endpoint};

use super::layer::{Answer, Command, LayerRows, OpenLayer, Surroundings};
use super::metrics::DispatchMetrics;
use crate::directory::Directory;
use crate::options::Options;

type Stream = Channel<Call, Reply>;

/// A call under way. Dropping it drops its stream, which tells the node.
struct PendingCall {
    peer: Arc<Peer>,
    canceller: AbortHandle,
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        self.canceller.abort();
    }
}

/// How a call has ended. An answer comes with its stream, which can carry another call.
struct CallOutcome {
    micro_batch: usize,
    call: CallId,
    result: Result<Result<(Answer, Stream)>, Aborted>,
}

/// A micro-batch's layer that has not all its sums yet.
struct Dispatch {
    layer: OpenLayer,
    calls: HashMap<CallId, PendingCall>,
    sent_at: Instant,
}

pub(crate) struct Dispatcher {
    endpoint: Endpoint,
    loading: Loading,
    heartbeat: Heartbeat,
    directory: Directory,
    failover: Failover,
    /// The open dispatch of each micro-batch.
    open: BTreeMap<usize, Dispatch>,
    /// The sums of each micro-batch's last dispatch. The next one reuses the buffer.
    sums: BTreeMap<usize, Sums>,
    outcomes: FuturesUnordered<BoxFuture<'static, CallOutcome>>,
    /// The idle streams of each link.
    streams: HashMap<usize, Vec<Stream>>,
    start: Instant,
    /// When the track last turned to its own work.
    left_at: Instant,
    /// The timer runs on from layer to layer, since setting one wakes the network thread.
    ticks: Interval,
    wait: Duration,
    source: Option<Arc<dyn ShardSource>>,
    pub metrics: DispatchMetrics,
}

async fn exchange(
    peer: Arc<Peer>,
    idle_stream: Option<Stream>,
    frame: Call,
    width: usize,
    sent_bytes: IntCounter,
) -> Result<(Answer, Stream)> {
    let mut stream = match idle_stream {
        Some(stream) => stream,
        None => peer.link.dispatch().await?,
    };
    sent_bytes.inc_by(stream.send(&frame).await? as u64);
    Ok((Answer::parse(stream.expect().await?, frame.rows.len(), width)?, stream))
}

impl Dispatcher {
    pub fn new(node: &Node, options: &Options, heartbeat: Heartbeat) -> Result<Self> {
        let mut ticks = interval(PROBE_PAUSE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            endpoint: node.endpoint.clone(),
            loading: node.loading.clone(),
            heartbeat,
            directory: Directory::new(node),
            failover: Failover::new(options.ignores_link),
            open: BTreeMap::new(),
            sums: BTreeMap::new(),
            outcomes: FuturesUnordered::new(),
            streams: HashMap::new(),
            start: Instant::now(),
            left_at: Instant::now(),
            ticks,
            wait: options.expert_wait,
            source: options.shard_source.clone(),
            metrics: DispatchMetrics::new(&node.metrics)?,
        })
    }

    fn note_return(&mut self) {
        let away = self.left_at.elapsed();
        self.open.values_mut().for_each(|open| open.layer.unattended += away);
    }

    /// Returns once the frames are on their way.
    fn send(&mut self, micro_batch: usize, rows: LayerRows) -> Result<()> {
        self.note_return();
        let awake = time_awake(rows.count());
        let sums = self.sums.remove(&micro_batch).unwrap_or_default();
        let layer = OpenLayer::new(rows, sums, self.open.len(), self.wait);
        let dispatch = Dispatch { layer, calls: HashMap::new(), sent_at: Instant::now() };
        self.open.insert(micro_batch, dispatch);
        let endpoint = self.endpoint.clone();
        let sending = async {
            self.poll_layers(false)?;
            while let Some(Some(outcome)) = self.outcomes.next().now_or_never() {
                self.handle_outcome(outcome);
            }
            Ok(())
        };
        endpoint.block_on(sending, awake).inspect(|()| self.left_at = Instant::now())
    }

    fn wait_for(&mut self, micro_batch: usize) -> Result<&mut Sums> {
        self.note_return();
        let open = self.open.get(&micro_batch);
        let awake = open.map_or(Duration::ZERO, |open| time_awake(open.layer.rows().count()));
        self.endpoint.clone().block_on(self.gather(micro_batch), awake)?;
        self.left_at = Instant::now();
        Ok(self.sums.entry(micro_batch).or_default())
    }

    /// Serves all open dispatches until this micro-batch's is done.
    async fn gather(&mut self, micro_batch: usize) -> Result<()> {
        let mut has_ticked = false;
        while self.open.contains_key(&micro_batch) {
            self.poll_layers(has_ticked)?;
            let outcome = tokio::select! {
                biased;
                Some(outcome) = self.outcomes.next() => Some(outcome),
                _ = self.ticks.tick() => None,
            };
            has_ticked = outcome.is_none();
            outcome.into_iter().for_each(|outcome| self.handle_outcome(outcome));
        }
        Ok(())
    }

    /// Carries out what each open layer wants next.
    fn poll_layers(&mut self, has_ticked: bool) -> Result<()> {
        self.heartbeat.beat();
        if let Some(late_nodes) = self.failover.take_late_nodes() {
            self.directory.report_late(late_nodes);
        }
        if self.directory.refresh() {
            let peers = &self.directory.peers;
            self.streams.retain(|id, _| peers.iter().any(|peer| peer.link.id() == *id));
            self.failover.retain(|id| peers.iter().any(|peer| peer.member.id == id));
        }
        let Directory { peers, replicas, .. } = &self.directory;
        let advanced_at = has_ticked.then(|| self.loading.advanced_at()).flatten();
        let surroundings = Surroundings {
            replicas,
            heard: &|node| peers[node].link.acknowledgements(),
            loading_advanced_at: advanced_at.map(|at| at.saturating_duration_since(self.start)),
            now: self.start.elapsed(),
        };
        for (&micro_batch, Dispatch { layer, calls, .. }) in &mut self.open {
            for command in layer.poll(&mut self.failover, &surroundings, has_ticked)? {
                match command {
                    Command::Send { call, node, frame, is_retry } => {
                        self.metrics.retries.inc_by(is_retry.into());
                        let (peer, width) = (peers[node].clone(), layer.rows().width);
                        let stream = self.streams.get_mut(&peer.link.id()).and_then(Vec::pop);
                        let sent_bytes = self.metrics.sent_bytes.clone();
                        let (reply, canceller) =
                            abortable(exchange(peer.clone(), stream, frame, width, sent_bytes));
                        let outcome = move |result| CallOutcome { micro_batch, call, result };
                        self.outcomes.push(reply.map(outcome).boxed());
                        calls.insert(call, PendingCall { peer, canceller });
                    }
                    Command::Cancel(call) => drop(calls.remove(&call)),
                    Command::Probe(node) => peers[node].link.probe(),
                }
            }
        }
        Ok(())
    }

    fn handle_outcome(&mut self, outcome: CallOutcome) {
        let CallOutcome { micro_batch, call, result } = outcome;
        // A call that was cancelled may have the id of one in the micro-batch's next layer.
        let (Ok(result), Some(open)) = (result, self.open.get_mut(&micro_batch)) else { return };
        let Some(pending) = open.calls.remove(&call) else { return };
        let (peer, now) = (&pending.peer, self.start.elapsed());
        let (answer, stream) = match result {
            Ok(answered) => answered,
            Err(cause) => return open.layer.handle_failure(call, &peer.member.id, &cause, now),
        };
        self.streams.entry(peer.link.id()).or_default().push(stream);
        let Some(counted) = open.layer.handle_answer(call, &answer, &mut self.failover, now) else {
            return;
        };
        self.metrics.received_bytes.inc_by(counted.bytes as u64);
        if open.layer.is_done() {
            let parts = self.metrics.parts.iter().zip(counted.times);
            parts.for_each(|(part, time)| part.observe(time.as_secs_f64()));
            self.metrics.seconds.observe(open.sent_at.elapsed().as_secs_f64());
            self.sums.extend(self.open.remove(&micro_batch).map(|it| (micro_batch, it.layer.sums)));
        }
    }
}

impl<D: Device> Executor<D> for Dispatcher {
    fn submit(
        &mut self,
        device: &D,
        call: trackyard_engine::Call<D>,
        _: &mut D::Scratch,
        _: &mut D::Sums,
    ) -> Result<()> {
        let (micro_batch, layer) = (call.micro_batch, call.rows.layer);
        let adapters = call.rows.adapters.to_vec();
        let (input, routes) = call.download(device)?;
        let (width, activations) = (input.width(), input.to_bytes());
        self.send(micro_batch, LayerRows { layer, width, routes, adapters, activations })
    }

    fn collect(&mut self, device: &D, micro_batch: usize, out: &mut D::Sums) -> Result<()> {
        Ok(device.upload_sums(self.wait_for(micro_batch)?, out)?)
    }

    fn works_unattended(&self) -> bool {
        true
    }

    fn micro_batches(&self, rows: usize) -> usize {
        let overlap = match (self.failover.is_bound_by_link(), self.directory.shares_processors) {
            (true, _) => Overlap::Link,
            (false, true) => Overlap::Nothing,
            (false, false) => Overlap::Experts,
        };
        overlap.micro_batches(rows)
    }

    fn round_trip_seconds(&self) -> f64 {
        self.failover.round_trip_seconds()
    }

    /// Cancels all calls, and leaves the packets to the network thread.
    fn rest(&mut self) {
        self.open.clear();
        self.outcomes.clear();
        self.endpoint.give_back();
    }

    /// Ending the streams has the expert nodes free their buffers too.
    fn free_buffers(&mut self) {
        self.sums.clear();
        self.streams.clear();
    }

    fn local_shards(&self) -> Option<LocalShards> {
        None
    }

    fn origin(&self) -> Option<Origin> {
        Some(Origin { shards: self.source.clone()?, host_pace: None })
    }
}

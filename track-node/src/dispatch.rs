//! Sends a layer's rows to the expert nodes, and adds up what comes back.
//!
//! [`Gather`] decides where pairs go and which replies count. This is its I/O.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::abortable;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use prometheus::IntCounter;
use tokio::runtime::Handle;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};
use trackyard_cluster::{Node, Peer};
use trackyard_kernels::{Operand, Pair, Routes, Sums};
use trackyard_model::LayerId;
use trackyard_placement::{Action, Failover, Gather, PROBE_PAUSE, ShardId};
use trackyard_wire::Channel;
use trackyard_wire::dispatch::{Call, PackedRow, Reply, Row};
use trackyard_wire::generation::Failure;

use crate::directory::Directory;
use crate::metrics::DispatchMetrics;

pub(crate) struct LayerCall<'a> {
    pub layer: LayerId,
    pub input: &'a Operand,
    pub routes: &'a Routes,
    /// For each row.
    pub adapters: &'a [Option<u32>],
}

impl LayerCall<'_> {
    /// One node's frame. `pairs` are in order of row.
    fn frame(&self, pairs: &[Pair]) -> Result<Call> {
        let (mut rows, mut activations) = (Vec::new(), Vec::new());
        for pairs in by_row(pairs) {
            let row = pairs[0].row as usize;
            self.input.write_row(row, &mut activations)?;
            rows.push(Row {
                step_exponent: self.routes.step_exponents[row],
                adapter: self.adapters[row],
                experts: pairs.iter().map(|pair| (pair.expert as u16, pair.weight)).collect(),
            });
        }
        let (track, layer) = (self.layer.track as u16, self.layer.layer as u16);
        Ok(Call { track, layer, rows, activations: activations.into() })
    }
}

fn by_row(pairs: &[Pair]) -> impl Iterator<Item = &[Pair]> {
    pairs.chunk_by(|a, b| a.row == b.row)
}

type Stream = Channel<Call, Reply>;

/// A whole and valid reply.
struct Answer {
    stream: Stream,
    pairs: Vec<Pair>,
    rows: Vec<Option<PackedRow>>,
    /// On the network, in the node's queue, and in its compute.
    seconds: [f64; 3],
}

async fn exchange(
    peer: Arc<Peer>,
    stream: Option<Stream>,
    (call, pairs): (&LayerCall<'_>, Vec<Pair>),
    sent_bytes: &IntCounter,
) -> Result<Answer> {
    let mut stream = match stream {
        Some(stream) => stream,
        None => peer.link.dispatch().await?,
    };
    let (start, frame) = (Instant::now(), call.frame(&pairs)?);
    sent_bytes.inc_by(stream.send(&frame).await? as u64);
    let (rows, spent) = match stream.expect().await? {
        Reply::Sums(rows, spent) => (rows, spent),
        Reply::NotHeld => bail!("it no longer holds the shard"),
        Reply::Refused(cause) => bail!("it refused the call: {cause}"),
    };
    let (got, sent) = (rows.len(), frame.rows.len());
    ensure!(got == sent, "it sent {got} of {sent} rows");
    rows.iter().flatten().try_for_each(|row| row.check(call.input.width()))?;
    let [queue, compute] = [spent.queue_us, spent.compute_us].map(|us| f64::from(us) / 1e6);
    let network = (start.elapsed().as_secs_f64() - queue - compute).max(0.0);
    Ok(Answer { stream, pairs, rows, seconds: [network, queue, compute] })
}

impl Answer {
    /// Returns the bytes of its rows.
    fn add_to(&self, sums: &mut Sums) -> usize {
        for (pairs, packed) in by_row(&self.pairs).zip(&self.rows) {
            let row = pairs[0].row as usize;
            match packed {
                Some(packed) => packed.add_to(sums.row_mut(row)),
                None => sums.mark_faulty(row),
            }
        }
        self.rows.iter().flatten().map(PackedRow::bytes).sum()
    }
}

pub(crate) struct Dispatcher {
    runtime: Handle,
    directory: Directory,
    failover: Failover,
    /// The idle stream of each link.
    streams: HashMap<usize, Stream>,
    start: Instant,
    /// It runs on from layer to layer, since setting a timer wakes the network thread.
    ticks: Interval,
    wait: Duration,
    pub metrics: DispatchMetrics,
}

impl Dispatcher {
    pub fn new(node: &Node, wait: Duration) -> Result<Self> {
        let mut ticks = interval(PROBE_PAUSE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            runtime: Handle::current(),
            directory: Directory::new(node),
            failover: Failover::default(),
            streams: HashMap::new(),
            start: Instant::now(),
            ticks,
            wait,
            metrics: DispatchMetrics::new(&node.metrics)?,
        })
    }

    /// The engine's thread drives the streams itself, which saves two hand-overs per layer.
    pub fn dispatch(&mut self, call: &LayerCall, sums: &mut Sums) -> Result<()> {
        let _timer = self.metrics.seconds.start_timer();
        sums.reset(call.adapters.len(), call.input.width());
        self.runtime.clone().block_on(self.gather(call, sums))
    }

    async fn gather(&mut self, call: &LayerCall<'_>, sums: &mut Sums) -> Result<()> {
        let (LayerId { track, layer }, all) = (call.layer, &call.routes.pairs);
        let shards = all.iter().map(|pair| ShardId::on_track(track, layer, pair.expert as usize));
        let mut gather = Gather::new(shards.collect(), self.wait);
        let (mut flights, mut cancellers) = (FuturesUnordered::new(), HashMap::new());
        let (mut trouble, mut ticked) = (String::new(), false);
        while !gather.is_done() {
            if self.directory.refresh() {
                let peers = &self.directory.peers;
                self.streams.retain(|id, _| peers.iter().any(|peer| peer.link.id() == *id));
                self.failover.retain(|id| peers.iter().any(|peer| peer.member.id == id));
            }
            let (Directory { peers, replicas, .. }, now) = (&self.directory, self.start.elapsed());
            let heard = |node: usize| peers[node].link.acknowledgements();
            let probes = ticked.then(|| gather.tick(&mut self.failover, replicas, heard, now));
            let actions =
                gather.poll(&mut self.failover, replicas, heard, now).map_err(|shard| {
                    Failure::Unavailable(format!(
                        "no live copy of {shard} for {:?}{trouble}",
                        self.wait
                    ))
                })?;
            for action in probes.into_iter().flatten().chain(actions) {
                match action {
                    Action::Send { call: id, node, pairs, again } => {
                        self.metrics.retries.inc_by(again.into());
                        let mut pairs: Vec<_> = pairs.into_iter().map(|pair| all[pair]).collect();
                        pairs.sort_by_key(|pair| pair.row);
                        let (peer, stream) =
                            (peers[node].clone(), self.streams.remove(&peers[node].link.id()));
                        let (flight, canceller) = abortable(exchange(
                            peer.clone(),
                            stream,
                            (call, pairs),
                            &self.metrics.sent_bytes,
                        ));
                        flights.push(flight.map(move |result| (id, peer, result)));
                        cancellers.insert(id, canceller);
                    }
                    // This drops its stream, which tells the node.
                    Action::Cancel(id) => {
                        cancellers.remove(&id).into_iter().for_each(|c| c.abort())
                    }
                    Action::Probe(node) => peers[node].link.probe(),
                }
            }

            let landed = tokio::select! {
                biased;
                Some(landed) = flights.next() => Some(landed),
                _ = self.ticks.tick() => None,
            };
            ticked = landed.is_none();
            match landed {
                Some((id, peer, Ok(Ok(answer)))) => {
                    if gather.replied(id, &mut self.failover, self.start.elapsed()) {
                        self.metrics.received_bytes.inc_by(answer.add_to(sums) as u64);
                    }
                    if gather.is_done() {
                        let parts = self.metrics.parts.iter().zip(answer.seconds);
                        parts.for_each(|(part, seconds)| part.observe(seconds));
                    }
                    self.streams.insert(peer.link.id(), answer.stream);
                }
                Some((id, peer, Ok(Err(cause)))) => {
                    trouble = format!(" ({}: {cause})", peer.member.id);
                    gather.failed(id, self.start.elapsed());
                }
                Some((.., Err(_))) | None => {}
            }
        }
        Ok(())
    }
}

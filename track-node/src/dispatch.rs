//! Sends a layer's rows to the expert nodes, and adds up what comes back.
//!
//! A pair is either pending or counted. It is counted only from a whole, valid reply, and the
//! stream of any other call is dropped, so each pair counts exactly once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::join_all;
use prometheus::{Histogram, IntCounter};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};
use trackyard_cluster::{Peer, Peers};
use trackyard_kernels::{Operand, Pair, Routes, Sums};
use trackyard_model::LayerId;
use trackyard_placement::{Demand, ShardId, choose_replicas};
use trackyard_service::Metrics;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::{Call, PackedRow, Reply, Row};
use trackyard_wire::generation::Failure;

/// A node whose worker is stuck still acknowledges packets, so a call needs its own limit.
const CALL_LIMIT: Duration = Duration::from_secs(60);
/// Before a node that failed is tried again, where no other holds the shard.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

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

/// Gives each node its pairs. Fails with a shard that none of them holds.
fn share_out(
    layer: LayerId,
    pairs: &[Pair],
    nodes: &[&Arc<Peer>],
) -> Result<Vec<Vec<Pair>>, ShardId> {
    let mut tokens = BTreeMap::new();
    pairs.iter().for_each(|pair| *tokens.entry(pair.expert).or_default() += 1);
    let shard = |expert: u32| ShardId::on_track(layer.track, layer.layer, expert as usize);
    let demands = tokens.iter().map(|(&expert, &tokens)| {
        let holders = (0..nodes.len()).filter(|&n| nodes[n].member.shards.contains(&shard(expert)));
        Demand { tokens, holders: holders.collect() }
    });
    let chosen = choose_replicas(&demands.collect::<Vec<_>>(), nodes.len());
    let chosen: BTreeMap<_, _> = tokens.into_keys().zip(chosen).collect();
    let mut shares = vec![Vec::new(); nodes.len()];
    for pair in pairs {
        shares[chosen[&pair.expert].ok_or(shard(pair.expert))?].push(*pair);
    }
    shares.iter_mut().for_each(|share| share.sort_by_key(|pair| pair.row));
    Ok(shares)
}

type Stream = Channel<Call, Reply>;

pub(crate) struct Dispatcher {
    runtime: Handle,
    peers: Peers,
    /// The idle stream of each link.
    streams: HashMap<usize, Stream>,
    wait: Duration,
    seconds: Histogram,
    retries: IntCounter,
    sent_bytes: IntCounter,
    received_bytes: IntCounter,
}

impl Dispatcher {
    pub fn new(peers: Peers, wait: Duration, metrics: &Metrics) -> Result<Self> {
        Ok(Self {
            runtime: Handle::current(),
            peers,
            streams: HashMap::new(),
            wait,
            seconds: metrics
                .durations("dispatch_seconds", "Time from a layer's dispatch to its sums")?,
            retries: metrics
                .counter("dispatch_retries_total", "Calls that failed and were redone")?,
            sent_bytes: metrics.counter("dispatch_sent_bytes_total", "Bytes of calls")?,
            received_bytes: metrics.counter("dispatch_received_bytes_total", "Bytes of sums")?,
        })
    }

    /// The engine's thread drives the streams itself, which saves two hand-overs per layer.
    pub fn dispatch(&mut self, call: &LayerCall, sums: &mut Sums) -> Result<()> {
        let _timer = self.seconds.start_timer();
        sums.reset(call.adapters.len(), call.input.width());
        self.runtime.clone().block_on(self.gather(call, sums))
    }

    async fn gather(&mut self, call: &LayerCall<'_>, sums: &mut Sums) -> Result<()> {
        let mut pending = call.routes.pairs.clone();
        let mut failed: Vec<String> = Vec::new();
        let (mut trouble, mut stuck_since) = (String::new(), None);
        while !pending.is_empty() {
            let table = self.peers.table();
            self.streams.retain(|id, _| table.live.values().any(|peer| peer.link.id() == *id));
            let nodes: Vec<_> =
                table.live.values().filter(|p| !failed.contains(&p.member.id)).collect();
            let shares = match share_out(call.layer, &pending, &nodes) {
                Ok(shares) => shares,
                Err(shard) => {
                    if stuck_since.get_or_insert_with(Instant::now).elapsed() >= self.wait {
                        let cause = format!("no live copy of {shard} for {:?}{trouble}", self.wait);
                        bail!(Failure::Unavailable(cause));
                    }
                    let _ = timeout(RETRY_PAUSE, self.peers.changed()).await;
                    failed.clear();
                    continue;
                }
            };

            let work: Vec<_> =
                nodes.into_iter().zip(shares).filter(|(_, s)| !s.is_empty()).collect();
            let streams: Vec<_> =
                work.iter().map(|(p, _)| self.streams.remove(&p.link.id())).collect();
            let calls = work.iter().zip(streams).map(|((peer, pairs), stream)| {
                timeout(CALL_LIMIT, self.exchange(peer, stream, call, pairs))
            });
            let replies = join_all(calls).await;

            pending.clear();
            for ((peer, pairs), reply) in work.into_iter().zip(replies) {
                match reply.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    Ok((stream, rows)) => {
                        self.streams.insert(peer.link.id(), stream);
                        self.add(&pairs, rows, sums);
                    }
                    Err(cause) => {
                        self.retries.inc();
                        trouble = format!(" ({}: {cause})", peer.member.id);
                        failed.push(peer.member.id.clone());
                        pending.extend(pairs);
                    }
                }
            }
        }
        Ok(())
    }

    async fn exchange(
        &self,
        peer: &Peer,
        stream: Option<Stream>,
        call: &LayerCall<'_>,
        pairs: &[Pair],
    ) -> Result<(Stream, Vec<Option<PackedRow>>)> {
        let mut stream = match stream {
            Some(stream) => stream,
            None => peer.link.dispatch().await?,
        };
        let frame = call.frame(pairs)?;
        self.sent_bytes.inc_by(stream.send(&frame).await? as u64);
        let rows = match stream.expect().await? {
            Reply::Sums(rows) => rows,
            Reply::NotHeld => bail!("it no longer holds the shard"),
            Reply::Refused(cause) => bail!("it refused the call: {cause}"),
        };
        ensure!(
            rows.len() == frame.rows.len(),
            "it sent {} of {} rows",
            rows.len(),
            frame.rows.len()
        );
        rows.iter().flatten().try_for_each(|row| row.check(call.input.width()))?;
        Ok((stream, rows))
    }

    fn add(&self, pairs: &[Pair], rows: Vec<Option<PackedRow>>, sums: &mut Sums) {
        for (pairs, packed) in by_row(pairs).zip(rows) {
            let row = pairs[0].row as usize;
            match packed {
                Some(packed) => {
                    self.received_bytes.inc_by(packed.bytes() as u64);
                    packed.add_to(sums.row_mut(row));
                }
                None => sums.mark_faulty(row),
            }
        }
    }
}

//! One layer of one micro-batch, from its dispatch until it has all its sums.
//!
//! [`Gather`] decides where pairs go and which replies count. This makes the frames for its
//! decisions, and checks and adds the replies.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use trackyard_engine::missing_adapter;
use trackyard_generation::Failure;
use trackyard_kernels::{Pair, Routes, Sums};
use trackyard_model::LayerId;
use trackyard_placement::{Action, CallId, Failover, Gather, Replicas, ShardId};
use trackyard_wire::dispatch::{Call, PackedRow, Reply, Row};

/// All that a layer has to send. It is kept until the last reply, in case a node fails.
pub(super) struct LayerRows {
    pub layer: LayerId,
    pub width: usize,
    pub routes: Routes,
    /// Each row's adapter.
    pub adapters: Vec<Option<u32>>,
    /// The rows, one after the other, in the encoding that the experts take.
    pub activations: Vec<u8>,
}

/// What the dispatcher must do on the network. Nodes are indices of the [`Replicas`].
pub(super) enum Command {
    Send { call: CallId, node: usize, frame: Call, is_retry: bool },
    Cancel(CallId),
    Probe(usize),
}

/// What the dispatcher knows of the expert nodes at one moment.
pub(super) struct Surroundings<'a> {
    pub replicas: &'a Replicas,
    /// Counts the packets that a node has acknowledged.
    pub heard: &'a dyn Fn(usize) -> u64,
    /// When some node's loading of weights last advanced.
    pub loading_advanced_at: Option<Duration>,
    pub now: Duration,
}

/// A whole and valid reply.
pub(super) struct Answer {
    rows: Vec<Option<PackedRow>>,
    queue: Duration,
    compute: Duration,
}

/// The cost of a reply that has counted.
pub(super) struct Counted {
    pub bytes: usize,
    /// The call's time on the network, in the node's queue and in its compute.
    pub times: [Duration; 3],
}

pub(super) struct OpenLayer {
    rows: LayerRows,
    gather: Gather,
    /// The pairs of each call that is under way.
    sent: HashMap<CallId, Vec<Pair>>,
    pub sums: Sums,
    /// The time that the track has since spent on other work. What that hides of a link is free.
    pub unattended: Duration,
    /// The latest failure of a call, for the error message.
    trouble: String,
    wait: Duration,
}

fn by_row(pairs: &[Pair]) -> impl Iterator<Item = &[Pair]> {
    pairs.chunk_by(|a, b| a.row == b.row)
}

impl LayerRows {
    pub fn count(&self) -> usize {
        self.adapters.len()
    }

    /// Makes one node's frame, which has each of its rows once. `pairs` are in order of row.
    fn frame(&self, pairs: &[Pair]) -> Call {
        let row_bytes = self.activations.len() / self.count();
        let (mut rows, mut activations) = (Vec::new(), Vec::new());
        for pairs in by_row(pairs) {
            let row = pairs[0].row as usize;
            activations.push(&self.activations[row * row_bytes..][..row_bytes]);
            rows.push(Row {
                step_exponent: self.routes.step_exponents[row],
                adapter: self.adapters[row],
                experts: pairs.iter().map(|pair| (pair.expert as u16, pair.weight)).collect(),
            });
        }
        let (track, layer) = (self.layer.track as u16, self.layer.layer as u16);
        Call { track, layer, rows, activations: activations.concat().into() }
    }
}

impl Answer {
    /// Accepts a reply to a frame of `sent_rows` rows, or says what is wrong with it.
    pub fn parse(reply: Reply, sent_rows: usize, width: usize) -> Result<Self> {
        let (rows, spent) = match reply {
            Reply::Sums(rows, spent) => (rows, spent),
            Reply::NotHeld => bail!("it no longer holds the shard"),
            Reply::Refused(cause) => bail!("it refused the call: {cause}"),
        };
        ensure!(rows.len() == sent_rows, "it sent {} of {sent_rows} rows", rows.len());
        rows.iter().flatten().try_for_each(|row| row.check(width))?;
        let [queue, compute] =
            [spent.queue_us, spent.compute_us].map(|micros| Duration::from_micros(micros.into()));
        Ok(Self { rows, queue, compute })
    }
}

impl OpenLayer {
    /// `sums` is a buffer to reuse, and `layers_ahead` the number of this track's other open layers.
    /// A pair may go without a working replica for `wait`.
    pub fn new(rows: LayerRows, mut sums: Sums, layers_ahead: usize, wait: Duration) -> Self {
        let LayerId { track, layer } = rows.layer;
        let pairs =
            rows.routes.pairs.iter().map(|pair| {
                (pair.row as usize, ShardId::on_track(track, layer, pair.expert as usize))
            });
        let mut gather = Gather::new(pairs, wait).behind(layers_ahead);
        if rows.adapters.iter().any(Option::is_some) {
            gather = gather.with_adapters(rows.adapters.clone());
        }
        sums.reset(rows.count(), rows.width);
        let (sent, trouble) = (HashMap::new(), String::new());
        Self { rows, gather, sent, sums, unattended: Duration::ZERO, trouble, wait }
    }

    pub fn rows(&self) -> &LayerRows {
        &self.rows
    }

    pub fn is_done(&self) -> bool {
        self.gather.is_done()
    }

    /// Call this at first, and after anything has happened. `has_ticked` says that another
    /// [`trackyard_placement::PROBE_PAUSE`] has passed.
    pub fn poll(
        &mut self,
        failover: &mut Failover,
        surroundings: &Surroundings,
        has_ticked: bool,
    ) -> Result<Vec<Command>, Failure> {
        let &Surroundings { replicas, heard, loading_advanced_at, now } = surroundings;
        let mut actions = Vec::new();
        if has_ticked {
            if self.gather.lacks_part(replicas) {
                return Err(missing_adapter());
            }
            loading_advanced_at.into_iter().for_each(|at| self.gather.note_loading(at));
            actions = self.gather.tick(failover, replicas, heard, now);
        }
        actions.extend(self.gather.poll(failover, replicas, heard, now).map_err(|shard| {
            let Self { wait, trouble, .. } = self;
            Failure::Unavailable(format!(
                "no live copy of {shard} for {wait:?}, and no progress in loading one{trouble}"
            ))
        })?);
        Ok(actions.into_iter().map(|action| self.command(action)).collect())
    }

    fn command(&mut self, action: Action) -> Command {
        match action {
            Action::Send { call, node, pairs, again } => {
                let pairs: Vec<_> =
                    pairs.into_iter().map(|it| self.rows.routes.pairs[it]).collect();
                let frame = self.rows.frame(&pairs);
                self.sent.insert(call, pairs);
                Command::Send { call, node, frame, is_retry: again }
            }
            Action::Cancel(call) => {
                self.sent.remove(&call);
                Command::Cancel(call)
            }
            Action::Probe(node) => Command::Probe(node),
        }
    }

    pub fn handle_failure(
        &mut self,
        call: CallId,
        node: &str,
        cause: &anyhow::Error,
        now: Duration,
    ) {
        self.trouble = format!(" ({node}: {cause})");
        self.sent.remove(&call);
        self.gather.failed(call, now);
    }

    /// Adds an answer to the sums, unless another replica has answered one of its pairs first.
    pub fn handle_answer(
        &mut self,
        call: CallId,
        answer: &Answer,
        failover: &mut Failover,
        now: Duration,
    ) -> Option<Counted> {
        let (pairs, Answer { rows, queue, compute }) = (self.sent.remove(&call)?, answer);
        let network =
            self.gather.replied(call, *queue + self.unattended, *compute, failover, now)?;
        for (pairs, packed) in by_row(&pairs).zip(rows) {
            let row = pairs[0].row as usize;
            match packed {
                Some(packed) => packed.add_to(self.sums.row_mut(row)),
                None => self.sums.mark_faulty(row),
            }
        }
        let bytes = rows.iter().flatten().map(PackedRow::bytes).sum();
        Some(Counted { bytes, times: [network, *queue, *compute] })
    }
}

//! One call to one expert node, and its reply.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use prometheus::IntCounter;
use trackyard_cluster::Peer;
use trackyard_kernels::{Operand, Pair, Routes, Sums};
use trackyard_model::LayerId;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::{Call, PackedRow, Reply, Row};

pub(super) type Stream = Channel<Call, Reply>;

/// All that a layer has to send, kept until it is answered.
pub(crate) struct LayerCall {
    pub(super) layer: LayerId,
    pub(super) width: usize,
    pub(super) routes: Routes,
    /// Both for each row.
    pub(super) adapters: Vec<Option<u32>>,
    activations: Vec<u8>,
}

fn by_row(pairs: &[Pair]) -> impl Iterator<Item = &[Pair]> {
    pairs.chunk_by(|a, b| a.row == b.row)
}

impl LayerCall {
    pub fn new(layer: LayerId, input: &Operand, routes: Routes, adapters: &[Option<u32>]) -> Self {
        let (width, activations) = (input.width(), input.to_bytes());
        Self { layer, width, routes, adapters: adapters.to_vec(), activations }
    }

    pub(super) fn rows(&self) -> usize {
        self.adapters.len()
    }

    /// One node's frame. `pairs` are in order of row.
    pub(super) fn frame(&self, pairs: &[Pair]) -> Call {
        let row_bytes = self.activations.len() / self.rows();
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

/// A whole and valid reply.
pub(super) struct Answer {
    pub stream: Stream,
    rows: Vec<Option<PackedRow>>,
    /// In the node's queue, and in its compute.
    pub spent: [Duration; 2],
}

pub(super) async fn exchange(
    peer: Arc<Peer>,
    stream: Option<Stream>,
    (frame, width): (Call, usize),
    sent_bytes: IntCounter,
) -> Result<Answer> {
    let mut stream = match stream {
        Some(stream) => stream,
        None => peer.link.dispatch().await?,
    };
    sent_bytes.inc_by(stream.send(&frame).await? as u64);
    let (rows, spent) = match stream.expect().await? {
        Reply::Sums(rows, spent) => (rows, spent),
        Reply::NotHeld => bail!("it no longer holds the shard"),
        Reply::Refused(cause) => bail!("it refused the call: {cause}"),
    };
    let (got, sent) = (rows.len(), frame.rows.len());
    ensure!(got == sent, "it sent {got} of {sent} rows");
    rows.iter().flatten().try_for_each(|row| row.check(width))?;
    let spent = [spent.queue_us, spent.compute_us].map(|us| Duration::from_micros(us.into()));
    Ok(Answer { stream, rows, spent })
}

impl Answer {
    /// `pairs` are those that were sent. Returns the bytes of its rows.
    pub fn add_to(&self, pairs: &[Pair], sums: &mut Sums) -> usize {
        for (pairs, packed) in by_row(pairs).zip(&self.rows) {
            let row = pairs[0].row as usize;
            match packed {
                Some(packed) => packed.add_to(sums.row_mut(row)),
                None => sums.mark_faulty(row),
            }
        }
        self.rows.iter().flatten().map(PackedRow::bytes).sum()
    }
}

//! Moves the tracks' states between the members at a sync point, over QUIC or NCCL.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use prometheus::Histogram;
use tokio::time::Instant;
use trackyard_engine::{Capacity, Group, GroupRank, PageCopy, Step, SyncPoint, Wipe};
use trackyard_experts::is_device_lost;
use trackyard_generation::Failure;
use trackyard_kernels::{Device, Transfer};
use trackyard_metrics::Metrics;
use trackyard_wire::group::Message;

use super::messages::{KV_POOL, decode_capacity};
use super::session::{SYNC_LIMIT, Session};

/// The state of a member's syncs, which stays on the compute thread from session to session.
pub(crate) struct Syncer<D: Device> {
    own: GroupRank,
    offers_nccl: bool,
    /// The session for which `collective` was agreed.
    session_id: Option<u64>,
    /// The direct way between the members' devices, if all of them could agree on one.
    collective: Option<D::Collective>,
    waited: Histogram,
}

/// A session as the engine uses it.
pub(crate) struct SessionGroup<'a, D: Device> {
    syncer: &'a mut Syncer<D>,
    session: &'a mut Session,
}

/// Runs a device's wait for the others, and ends it when one of them is gone.
fn watched<T>(
    session: &mut Session,
    wait: impl FnOnce(&mut dyn FnMut() -> bool) -> trackyard_kernels::Result<T>,
) -> Result<T> {
    let start = Instant::now();
    match wait(&mut || session.is_broken(start)) {
        Err(cause) if !is_device_lost(&cause) => Err(session.explain(cause).into()),
        result => Ok(result?),
    }
}

impl<D: Device> Syncer<D> {
    pub fn new(own: GroupRank, offers_nccl: bool, metrics: &Metrics) -> Result<Self> {
        let waited = metrics.durations("sync_seconds", "Time that a state takes to exchange")?;
        Ok(Self { own, offers_nccl, session_id: None, collective: None, waited })
    }

    pub fn with<'a>(&'a mut self, session: &'a mut Session) -> SessionGroup<'a, D> {
        SessionGroup { syncer: self, session }
    }

    /// Sets up NCCL if all members offer it. Each hears every offer, so all decide alike.
    fn agree(&self, device: &D, session: &mut Session) -> Result<Option<D::Collective>> {
        let GroupRank { rank, nodes } = self.own;
        let own =
            self.offers_nccl.then(|| device.offer_collective(self.own.leads())).transpose()?;
        let own = own.map(|offer| (offer.hardware, offer.address));
        let sent = [Message::Offer(own.clone())];
        let heard = session.exchange(Some(SYNC_LIMIT), |_| (&sent, 1))?.into_iter().flatten();
        let heard =
            heard.map(|message| if let Message::Offer(offer) = message { offer } else { None });
        let mut offers: Vec<_> = heard.collect();
        offers.insert(if self.own.leads() { 0 } else { offers.len() }, own);
        let gpus: HashSet<_> = offers.iter().flatten().map(|(hardware, _)| hardware).collect();
        let Some((_, address)) = offers[0].as_ref().filter(|_| gpus.len() == nodes) else {
            if self.offers_nccl {
                tracing::warn!(
                    "syncing over QUIC: NCCL needs --sync nccl and its own GPU on every member"
                );
            }
            return Ok(None);
        };
        let joined = watched(session, |stop| device.join_collective(address, rank, nodes, stop))?;
        tracing::info!("syncing over NCCL, which is not encrypted");
        Ok(Some(joined))
    }

    fn sync(&mut self, device: &D, session: &mut Session, point: SyncPoint<D>) -> Result<()> {
        if self.session_id != Some(session.id) {
            // The old communicator must be gone before a new one is made.
            (self.session_id, self.collective) = (None, None);
            self.collective = self.agree(device, session)?;
            self.session_id = Some(session.id);
        }
        let SyncPoint { states, rows, width, readers } = point;
        let (own, count) = (self.own, states.len());
        // These are the tracks whose states this node gives to a member, and gets from it.
        let given = |rank: usize| own.tracks(if rank < readers { count } else { 0 });
        let owed = |rank: usize| {
            GroupRank { rank, ..own }.tracks(if own.rank < readers { count } else { 0 })
        };
        let others = (0..own.nodes).filter(|&rank| rank != own.rank);

        if let Some(collective) = &mut self.collective {
            let mut transfers = Vec::new();
            for rank in others {
                owed(rank).try_for_each(|part| device.zeros(rows, width, &mut states[part]))?;
                transfers.extend(given(rank).map(|part| Transfer { part, rank, sends: true }));
                transfers.extend(owed(rank).map(|part| Transfer { part, rank, sends: false }));
            }
            device.finish()?;
            let _timer = self.waited.start_timer();
            return watched(session, |stop| device.transfer(collective, states, &transfers, stop));
        }

        let mut sent = Vec::new();
        for state in &states[others.map(given).find(|own| !own.is_empty()).unwrap_or_default()] {
            let bytes: Vec<u8> =
                device.download_rows(state)?.iter().flat_map(|it| it.to_le_bytes()).collect();
            sent.push(Message::State(bytes.into()));
        }
        let timer = self.waited.start_timer();
        let received = session
            .exchange(Some(SYNC_LIMIT), |rank| (&sent[..given(rank).len()], owed(rank).len()))?;
        timer.observe_duration();
        for (peer, messages) in session.peers.iter().zip(received) {
            for (state, message) in states[owed(peer.rank)].iter_mut().zip(messages) {
                let Message::State(bytes) = message else { bail!("{} spoke out of turn", peer.id) };
                ensure!(
                    bytes.len() == rows * width * size_of::<f32>(),
                    "{} sent a state of another size",
                    peer.id
                );
                let values: Vec<f32> =
                    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                device.upload_rows(&values, width, state)?;
            }
        }
        Ok(())
    }
}

impl<D: Device> Group<D> for SessionGroup<'_, D> {
    fn id(&self) -> u64 {
        self.session.id
    }

    /// Only the lead has recurrent states, so their pool is its own affair.
    fn capacity(&self, pool: usize, own: Capacity) -> Capacity {
        if pool == KV_POOL { decode_capacity(self.session.capacity) } else { own }
    }

    fn announce(&mut self, step: &Step) -> Result<()> {
        self.session.announce(step)
    }

    fn announce_wipe(&mut self, wipe: &Wipe) -> Result<()> {
        self.session.announce_wipe(wipe)
    }

    fn copies_pages(&self) -> bool {
        self.session.copies_pages
    }

    fn export_page(&mut self, copy: &PageCopy) -> Result<Vec<Bytes>> {
        self.session.export_page(copy)
    }

    fn import_page(&mut self, copy: &PageCopy, parts: Vec<Bytes>) -> Result<()> {
        self.session.import_page(copy, parts)
    }

    fn hand_in(&mut self, part: Bytes) -> Result<()> {
        self.session.hand_in(part)
    }

    fn sync(&mut self, device: &D, point: SyncPoint<D>) -> Result<()> {
        self.syncer.sync(device, self.session, point)
    }

    fn abort(&mut self, failure: &Failure) {
        self.session.abort(failure);
    }
}

//! Moves the tracks' states between the members at a sync point, over QUIC or NCCL.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use prometheus::Histogram;
use tokio::time::Instant;
use trackyard_experts::is_device_lost;
use trackyard_kernels::{Device, Transfer};
use trackyard_wire::group::Message;

use super::Seat;
use super::session::{SYNC_LIMIT, Session};

pub(crate) struct Syncer<D: Device> {
    seat: Seat,
    offers_nccl: bool,
    /// A session, and the way between its devices if all its members could agree on one.
    agreed: Option<(u64, Option<D::Collective>)>,
    waited: Histogram,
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
    pub fn new(seat: Seat, offers_nccl: bool, waited: Histogram) -> Self {
        Self { seat, offers_nccl, agreed: None, waited }
    }

    /// Every member hears every offer, so all come to the same answer.
    fn agree(&self, device: &D, session: &mut Session) -> Result<Option<D::Collective>> {
        let own =
            self.offers_nccl.then(|| device.offer_collective(self.seat.leads())).transpose()?;
        let own = own.map(|offer| (offer.hardware, offer.address));
        let sent = [Message::Offer(own.clone())];
        let heard = session.exchange(Some(SYNC_LIMIT), |_| (&sent, 1))?.into_iter().flatten();
        let heard =
            heard.map(|message| if let Message::Offer(offer) = message { offer } else { None });
        let mut offers: Vec<_> = heard.collect();
        offers.insert(if self.seat.leads() { 0 } else { offers.len() }, own);
        let gpus: HashSet<_> = offers.iter().flatten().map(|(hardware, _)| hardware).collect();
        let Some((_, address)) = offers[0].as_ref().filter(|_| gpus.len() == self.seat.nodes)
        else {
            if self.offers_nccl {
                tracing::warn!(
                    "syncing over QUIC: NCCL needs --sync nccl and its own GPU on every member"
                );
            }
            return Ok(None);
        };
        let Seat { rank, nodes } = self.seat;
        let joined = watched(session, |stop| device.join_collective(address, rank, nodes, stop))?;
        tracing::info!("syncing over NCCL, which is not encrypted");
        Ok(Some(joined))
    }

    /// Gives the members below rank `readers` all `parts`, which are dealt over the group.
    pub fn share(
        &mut self,
        (device, session): (&D, &mut Session),
        parts: &mut [D::Rows],
        (rows, width): (usize, usize),
        readers: usize,
    ) -> Result<()> {
        if self.agreed.as_ref().is_none_or(|(id, _)| *id != session.id) {
            self.agreed = None;
            self.agreed = Some((session.id, self.agree(device, session)?));
        }
        let (seat, count) = (self.seat, parts.len());
        let given = |rank: usize| seat.tracks(if rank < readers { count } else { 0 });
        let owed =
            |rank: usize| Seat { rank, ..seat }.tracks(if seat.rank < readers { count } else { 0 });
        let others = (0..seat.nodes).filter(|&rank| rank != seat.rank);

        if let Some((_, Some(collective))) = &mut self.agreed {
            let mut transfers = Vec::new();
            for rank in others {
                owed(rank).try_for_each(|part| device.zeros(rows, width, &mut parts[part]))?;
                transfers.extend(given(rank).map(|part| Transfer { part, rank, sends: true }));
                transfers.extend(owed(rank).map(|part| Transfer { part, rank, sends: false }));
            }
            device.finish()?;
            let _timer = self.waited.start_timer();
            return watched(session, |stop| device.transfer(collective, parts, &transfers, stop));
        }

        let mut sent = Vec::new();
        for part in &parts[others.map(given).find(|own| !own.is_empty()).unwrap_or_default()] {
            let bytes: Vec<u8> =
                device.download_rows(part)?.iter().flat_map(|v| v.to_le_bytes()).collect();
            sent.push(Message::State(bytes.into()));
        }
        let timer = self.waited.start_timer();
        let received = session
            .exchange(Some(SYNC_LIMIT), |rank| (&sent[..given(rank).len()], owed(rank).len()))?;
        timer.observe_duration();
        for (mate, messages) in session.mates.iter().zip(received) {
            for (part, message) in parts[owed(mate.rank)].iter_mut().zip(messages) {
                let Message::State(bytes) = message else { bail!("{} spoke out of turn", mate.id) };
                ensure!(
                    bytes.len() == rows * width * size_of::<f32>(),
                    "{} sent a state of another size",
                    mate.id
                );
                let values: Vec<f32> =
                    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                device.upload_rows(&values, width, part)?;
            }
        }
        Ok(())
    }
}

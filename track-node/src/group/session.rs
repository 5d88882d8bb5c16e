//! A complete group, as one member's engine uses it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use prometheus::Histogram;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use trackyard_kernels::Device;
use trackyard_wire::Channel;
use trackyard_wire::generation::Failure;
use trackyard_wire::group::{Message, Stretch};

use super::Seat;

/// A member whose engine is stuck still acknowledges packets. This outlasts its wait for experts.
const SYNC_LIMIT: Duration = Duration::from_secs(120);
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

pub(super) type Stream = Channel<Message, Message>;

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
    /// The fewest that any member has.
    pub kv_pages: usize,
    pub(super) seat: Seat,
    pub(super) mates: Vec<Mate>,
    pub(super) runtime: Option<Handle>,
    pub(super) over: CancellationToken,
}

fn lost(id: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Unavailable(format!("the track group lost {id}: {cause}"))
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
    pub fn alone(kv_pages: usize) -> Self {
        let (mates, runtime, over) = Default::default();
        Self { id: 0, kv_pages, seat: Seat::ALONE, mates, runtime, over }
    }

    pub fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    /// `plan(rank)` is what to send to that member, and how many messages it owes.
    fn exchange<'a>(
        &mut self,
        limit: Duration,
        plan: impl Fn(usize) -> (&'a [Message], usize),
    ) -> Result<Vec<Vec<Message>>> {
        let Some(runtime) = &self.runtime else { return Ok(Vec::new()) };
        let all = try_join_all(self.mates.iter_mut().map(async |mate| {
            let (sent, expected) = plan(mate.rank);
            let exchange = tokio::time::timeout(limit, mate.exchange(sent, expected)).await;
            exchange
                .unwrap_or_else(|_| Err(lost(&mate.id, format!("it sent nothing for {limit:?}"))))
        }));
        // A member that waits for a live one must still learn that another is gone.
        let ended = || Failure::Unavailable("the track group lost a member".into());
        Ok(runtime.block_on(self.over.run_until_cancelled(all)).ok_or_else(ended)??)
    }

    pub fn announce(&mut self, stretches: &[Stretch]) -> Result<()> {
        if !self.mates.is_empty() {
            let step = [Message::Step(stretches.to_vec())];
            self.exchange(SYNC_LIMIT, |_| (&step, 0))?;
        }
        Ok(())
    }

    pub fn next_step(&mut self) -> Result<Vec<Stretch>> {
        match self
            .exchange(Duration::MAX, |rank| (&[], usize::from(rank == 0)))?
            .into_iter()
            .flatten()
            .next()
        {
            Some(Message::Step(stretches)) => Ok(stretches),
            _ => bail!("the lead spoke out of turn"),
        }
    }

    /// Gives the members below rank `readers` all `parts`, which are dealt over the group.
    pub fn share<D: Device>(
        &mut self,
        device: &D,
        parts: &mut [D::Rows],
        (rows, width): (usize, usize),
        readers: usize,
        waited: &Histogram,
    ) -> Result<()> {
        let (seat, count) = (self.seat, parts.len());
        let reads = seat.rank < readers;
        let owed = |rank: usize| Seat { rank, ..seat }.tracks(if reads { count } else { 0 });
        let mut sent = Vec::new();
        if readers > usize::from(reads) {
            for part in &parts[seat.tracks(count)] {
                let bytes: Vec<u8> =
                    device.download_rows(part)?.iter().flat_map(|v| v.to_le_bytes()).collect();
                sent.push(Message::State(bytes.into()));
            }
        }
        device.finish()?;
        let timer = waited.start_timer();
        let received = self.exchange(SYNC_LIMIT, |rank| {
            (if rank < readers { &sent } else { &[] }, owed(rank).len())
        })?;
        timer.observe_duration();
        for (mate, messages) in self.mates.iter().zip(received) {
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

    /// Tells the others why, and ends the group. A node alone goes on.
    pub fn abort(&mut self, failure: &Failure) {
        let Some(runtime) = &self.runtime else { return };
        let last = Message::Failed(failure.clone());
        let farewells = join_all(self.mates.iter_mut().map(|mate| mate.stream.send(&last)));
        let _ = runtime.block_on(async { tokio::time::timeout(FAREWELL_LIMIT, farewells).await });
        self.over.cancel();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.over.cancel();
    }
}

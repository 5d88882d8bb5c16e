//! Keeps copies of a running sequence on the disk and on another track, and hands the sequence over
//! to that track in a drain.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Peer, State};
use trackyard_generation::PREFIX_BLOCK_TOKENS;
use trackyard_wire::pages::Message;

use super::context::Cursor;
use super::copy::Prefix;
use super::peer::PeerStream;
use super::places::{LEAST_PAGES, Places};
use super::replica::{Budget, Replica};
use super::serve::answer;

/// The disk gets a running sequence's pages once there are so many new ones. That spares it most
/// of the snapshots and windows that the sequence passes.
const DISK_STRIDE_PAGES: usize = 64;
/// Another track gets a recurrent model's pages this seldom, since each copy has a whole snapshot.
const SNAPSHOT_STRIDE_PAGES: usize = 8;
/// The pause after a copy has failed or been evicted. It doubles each time, up to the second.
const SETBACK_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
const CHOICE_PAUSE: Duration = Duration::from_secs(1);
/// A drain hands nothing over for this long, in which it learns whether all tracks are stopping.
const HAND_OVER_DELAY: Duration = Duration::from_millis(300);

pub(super) async fn to_disk(places: &Places, budget: Budget, mut cursor: Cursor) -> Result<()> {
    let (mut replica, mut stored_pages) = (Replica::new(budget), 0);
    while let Some(is_lasting) = cursor.advance(&places.memory()).await {
        let keys = cursor.keys();
        let is_due = is_lasting || keys.len() >= stored_pages + DISK_STRIDE_PAGES;
        if let Some(disk) = places.disk().filter(|_| is_due && keys.len() >= LEAST_PAGES) {
            let prefix = Prefix { demand: &places.cache.sizes.demand, keys };
            replica.update(prefix, is_lasting, &mut places.memory(), &disk).await?;
            stored_pages = keys.len();
        }
    }
    Ok(())
}

/// A sequence's copy on one other track.
struct Standby {
    lead: Arc<Peer>,
    stream: PeerStream,
    offered_pages: usize,
    /// The number of pages that the sequence could skip there.
    copied_pages: usize,
}

impl Standby {
    /// Returns whether the other track has lost some of the copy.
    async fn offer(
        &mut self,
        places: &Places,
        cursor: &Cursor,
        is_lasting: bool,
        is_leaving: bool,
    ) -> Result<bool> {
        let keys = cursor.keys()[self.offered_pages..].into();
        self.offered_pages = cursor.keys().len();
        self.stream.send(&Message::Offer { keys, is_lasting, is_leaving }).await?;
        loop {
            // The other track may wait for its engine for as long as its link lives.
            let message = self.stream.channel.expect().await?;
            match answer(places, &mut self.stream, message).await? {
                None => {}
                Some(Message::Copied { pages, has_lost_some }) => {
                    self.copied_pages = pages as usize;
                    return Ok(has_lost_some);
                }
                Some(_) => bail!("the peer spoke out of turn"),
            }
        }
    }
}

/// Copies one sequence to another track.
pub(super) struct Backup<'a> {
    pub places: &'a Places,
    pub adapter: Option<u32>,
    /// Whether to copy all the time, and not only in a drain.
    pub copies_ahead: bool,
    /// This is cancelled when the sequence should go on elsewhere. A scored prompt has none.
    pub hand_over: Option<CancellationToken>,
}

impl Backup<'_> {
    /// Picks the next lead in the order of ids, and one on another host if there is any. So each
    /// group holds about one other's copies, and a conversation's copy stays where it is.
    fn choose(&self, tokens: usize) -> Option<Arc<Peer>> {
        let (own, leads) = (self.places.node.member.borrow(), self.places.leads(true));
        let fit = leads.into_iter().filter(|lead| {
            let has_adapter = self.adapter.is_none_or(|id| lead.member.adapters.contains(&id));
            has_adapter && lead.member.context_tokens > tokens
        });
        fit.min_by_key(|lead| (lead.member.host == own.host, lead.member.id < own.id))
    }

    /// Returns whether this node or one of its followers drains.
    fn is_leaving(&self) -> bool {
        let Places { node, peers, .. } = self.places;
        let drains = |id: &String| {
            let table = peers.as_ref().map(|peers| peers.peek());
            table.is_some_and(|it| {
                it.live.get(id).is_some_and(|it| it.member.state == State::Draining)
            })
        };
        node.shutdown.is_cancelled() || node.member.borrow().group.iter().any(drains)
    }

    /// Brings the copy up to date if that is due, and returns whether it has had a setback.
    async fn update(
        &self,
        standby: &mut Option<Standby>,
        cursor: &Cursor,
        is_due: impl Fn(usize) -> bool,
        is_lasting: bool,
    ) -> Result<bool> {
        let tokens = (cursor.all_pages() + 1) * PREFIX_BLOCK_TOKENS;
        let chosen = self.choose(tokens);
        standby
            .take_if(|it| chosen.as_ref().is_none_or(|lead| lead.link.id() != it.lead.link.id()));
        let standby = match (standby, chosen) {
            (Some(standby), _) => standby,
            (none, Some(lead)) if is_due(0) => {
                let stream = self.places.open(&lead).await?;
                none.insert(Standby { lead, stream, offered_pages: 0, copied_pages: 0 })
            }
            _ => return Ok(false),
        };
        if !is_due(standby.offered_pages) {
            return Ok(false);
        }
        let link = standby.lead.link.id();
        // A track whose engine is stalled keeps its link, but is no longer chosen.
        let replaced = async {
            while self.choose(tokens).is_some_and(|lead| lead.link.id() == link) {
                sleep(CHOICE_PAUSE).await;
            }
        };
        tokio::select! {
            offered = standby.offer(self.places, cursor, is_lasting, self.is_leaving()) => offered,
            () = replaced => bail!("the copy belongs on another track"),
        }
    }

    pub async fn run(self, mut cursor: Cursor) {
        let has_snapshots = self.places.cache.sizes.state_bytes > 0;
        let stride = if has_snapshots { SNAPSHOT_STRIDE_PAGES } else { 1 };
        let (mut standby, mut leaving_since) = (None, None::<Instant>);
        let (mut pause, mut resume_at) = (SETBACK_PAUSES[0], Instant::now());
        while let Some(is_lasting) = cursor.advance(&self.places.memory()).await {
            let (pages, is_leaving) = (cursor.keys().len(), self.is_leaving());
            let is_worth_it = self.copies_ahead && pages >= LEAST_PAGES;
            let is_due =
                |offered| is_leaving || is_worth_it && (is_lasting || pages >= offered + stride);
            // A drain tries at once, and a copy that has done well for long starts afresh.
            let starts_leaving = is_leaving && leaving_since.is_none();
            if starts_leaving || resume_at.elapsed() > SETBACK_PAUSES[1] {
                (pause, resume_at) = (SETBACK_PAUSES[0], Instant::now());
            }
            leaving_since = is_leaving.then(|| leaving_since.unwrap_or_else(Instant::now));
            if Instant::now() < resume_at {
                continue;
            }
            let updated = self.update(&mut standby, &cursor, is_due, is_lasting).await;
            if !matches!(updated, Ok(false)) {
                standby.take_if(|_| updated.is_err());
                (resume_at, pause) = (Instant::now() + pause, (2 * pause).min(SETBACK_PAUSES[1]));
                continue;
            }
            let Some(hand_over) =
                self.hand_over.as_ref().filter(|_| is_leaving && !cursor.is_over())
            else {
                continue;
            };
            let has_waited = leaving_since.is_some_and(|it| it.elapsed() >= HAND_OVER_DELAY);
            let is_copied = standby.as_ref().is_some_and(|it| it.copied_pages + stride >= pages);
            if has_waited && is_copied && !hand_over.is_cancelled() {
                self.places.metrics.hand_overs.inc();
                hand_over.cancel();
            }
        }
    }
}

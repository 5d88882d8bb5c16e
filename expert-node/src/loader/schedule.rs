//! Which source fetches which shard next. This has no clock and does no I/O.
//!
//! Whenever a source is free it takes the most urgent shard that it has, so each does a share of
//! the work that matches its speed. A source stands back if another would fetch all waiting shards
//! in the time that it needs for one, and it takes over a shard that another is overdue with.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use trackyard_placement::ShardId;

/// How long peers work alone, so that a small move costs neither the hub nor the node's cores.
/// No fetch is overdue sooner than this either.
const HEAD_START: Duration = Duration::from_secs(2);
/// A node takes from one peer at a time, to spare the link that its tokens use. A transfer that
/// has lasted this long no longer keeps other peers waiting.
const PEER_TURN: Duration = Duration::from_secs(1);
/// A seed packs the next shards while it sends one, which keeps the link full.
const SEEDED_AT_ONCE: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Checkpoint,
    Peer(String),
    /// A node that sends from its own copy of the checkpoint.
    Seed(String),
}

/// Where a shard can be had besides the checkpoint.
#[derive(Clone, Default)]
pub(super) struct Offers {
    pub peers: Vec<Source>,
    pub seeds: Vec<Source>,
    /// The holders that the controller does not reach. They are most likely dead.
    pub doubtful_peers: Vec<Source>,
    /// The number of holders that are not leaving.
    pub lasting_copies: usize,
}

pub(super) enum Outcome {
    Fetched,
    Failed,
    /// Another source was faster.
    Overtaken,
}

struct Wanted {
    offers: Offers,
    failed: Vec<Source>,
}

struct Fetch {
    id: ShardId,
    source: Source,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Schedule {
    reads_at_once: usize,
    wanted: BTreeMap<ShardId, Wanted>,
    running: Vec<Fetch>,
    /// What one shard has lately taken from each source.
    times: HashMap<Source, Duration>,
    busy_since: Option<Instant>,
}

impl Wanted {
    /// Returns the sources to choose from now. None are left only when all have failed.
    fn sources(&self, peers_go_first: bool) -> Vec<&Source> {
        let is_left = |source: &&Source| !self.failed.contains(source);
        let mut sources: Vec<_> = self.offers.peers.iter().filter(is_left).collect();
        const CHECKPOINT: &[Source] = &[Source::Checkpoint];
        for next in [&self.offers.seeds[..], CHECKPOINT] {
            if sources.is_empty() || !peers_go_first {
                sources.extend(next.iter().filter(is_left));
            }
        }
        if sources.is_empty() {
            sources.extend(self.offers.doubtful_peers.iter().filter(is_left));
        }
        sources
    }
}

impl Schedule {
    /// Starts a schedule in which the checkpoint serves `reads_at_once` shards at a time, and each
    /// peer one.
    pub fn new(reads_at_once: usize) -> Self {
        Self { reads_at_once, ..Self::default() }
    }

    /// Asks for a shard, from any source but those of `refused`.
    pub fn want(&mut self, id: ShardId, offers: Offers, refused: Vec<Source>, now: Instant) {
        self.busy_since.get_or_insert(now);
        self.wanted.insert(id, Wanted { offers, failed: refused });
    }

    pub fn update(&mut self, id: ShardId, offers: Offers) {
        self.wanted.entry(id).and_modify(|wanted| wanted.offers = offers);
    }

    pub fn forget(&mut self, id: ShardId) {
        self.wanted.remove(&id);
    }

    /// Forgets the speeds, which may be quite different by the next move.
    pub fn reset(&mut self) {
        self.times.clear();
        self.busy_since = None;
    }

    /// Returns whether every source of a wanted shard has failed.
    pub fn is_hopeless(&self, id: ShardId) -> bool {
        let is_running = self.running.iter().any(|fetch| fetch.id == id);
        !is_running && self.wanted.get(&id).is_some_and(|it| it.sources(false).is_empty())
    }

    pub fn finish(&mut self, id: ShardId, source: &Source, outcome: Outcome, now: Instant) {
        let at = self.running.iter().position(|fetch| fetch.id == id && fetch.source == *source);
        let Some(took) = at.map(|at| now - self.running.swap_remove(at).since) else { return };
        let before = self.times.get(source).copied();
        let time = match outcome {
            Outcome::Fetched => {
                self.forget(id);
                before.map_or(took, |before| (before + took) / 2)
            }
            Outcome::Overtaken => took.max(before.unwrap_or_default()),
            Outcome::Failed => {
                self.wanted.entry(id).and_modify(|wanted| wanted.failed.push(source.clone()));
                return;
            }
        };
        self.times.insert(source.clone(), time);
    }

    /// Returns the time of one shard from a source. A fetch that is still running is a lower bound.
    fn time(&self, source: &Source, now: Instant) -> Option<Duration> {
        let running = self.running.iter().filter(|fetch| fetch.source == *source);
        running.map(|fetch| now - fetch.since).chain(self.times.get(source).copied()).max()
    }

    fn is_free(&self, source: &Source, now: Instant) -> bool {
        let own = self.running.iter().filter(|it| it.source == *source).count();
        let mut transfers = self.running.iter().filter(|it| matches!(it.source, Source::Peer(_)));
        match source {
            Source::Checkpoint => own < self.reads_at_once,
            Source::Seed(_) => own < SEEDED_AT_ONCE,
            Source::Peer(_) => own == 0 && transfers.all(|it| now - it.since >= PEER_TURN),
        }
    }

    /// Returns the fastest free source that would get the shard here sooner than the others will.
    fn choose(&self, id: ShardId, sources: &[&Source], now: Instant) -> Option<Source> {
        let backlog = self.wanted.len() as u32;
        let fetches = || self.running.iter().filter(|fetch| fetch.id == id);
        let free = sources
            .iter()
            .filter(|&&it| self.is_free(it, now) && fetches().all(|fetch| fetch.source != *it));
        let timed = free.map(|&source| (self.time(source, now).unwrap_or_default(), source));
        let (time, source) = timed.min_by_key(|(time, _)| *time)?;
        let helps = match fetches().map(|fetch| now - fetch.since).min() {
            Some(age) => age > HEAD_START.max(time * (backlog + 1)),
            None => {
                let measured = sources.iter().filter(|&&it| self.times.contains_key(it));
                measured.filter_map(|it| self.time(it, now)).all(|other| time <= other * backlog)
            }
        };
        helps.then(|| source.clone())
    }

    /// Returns a fetch to start now, if there is one. Each must be reported to
    /// [`Schedule::finish`].
    pub fn start(&mut self, now: Instant) -> Option<(ShardId, Source)> {
        let peers_go_first = self.busy_since.is_some_and(|since| now - since < HEAD_START);
        let mut wanted: Vec<_> = self.wanted.iter().collect();
        wanted.sort_by_key(|(_, it)| (!it.offers.peers.is_empty(), it.offers.lasting_copies));
        let (id, source) = wanted.into_iter().find_map(|(&id, wanted)| {
            Some((id, self.choose(id, &wanted.sources(peers_go_first), now)?))
        })?;
        self.running.push(Fetch { id, source: source.clone(), since: now });
        Some((id, source))
    }
}

#[cfg(test)]
mod tests;

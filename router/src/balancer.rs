//! Shares this router's generations among the track groups, by their load and their speed.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::watch;
use tokio::time::Instant;
use trackyard_cluster::Peer;
use trackyard_metrics::Metrics;

use crate::speeds::{Context, Ratings};

/// Held by each of this router's generations on a track, so that its count is the track's load.
pub(crate) type Ticket = Arc<()>;
type Tickets = HashMap<String, Ticket>;

pub(crate) struct Balancer {
    tickets: Mutex<Tickets>,
    pub ratings: watch::Sender<Ratings>,
    moves: IntCounter,
}

fn sequences(tickets: &Tickets, lead: &str) -> usize {
    tickets.get(lead).map_or(1, Arc::strong_count) - 1
}

impl Balancer {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let moves =
            metrics.counter("stream_moves_total", "Streams taken off a slow track group")?;
        Ok(Self { tickets: Mutex::default(), ratings: watch::Sender::default(), moves })
    }

    /// What the group's load would be with one more sequence. Those on a slow group count for more.
    pub fn load_with_another(&self, lead: &str) -> f64 {
        (sequences(&self.tickets.lock(), lead) + 1) as f64 * self.ratings.borrow().slowness(lead)
    }

    pub fn ticket(&self, lead: &str) -> Ticket {
        let mut tickets = self.tickets.lock();
        tickets.retain(|_, ticket| Arc::strong_count(ticket) > 1);
        tickets.entry(lead.into()).or_default().clone()
    }

    /// Takes out of `tracks` the one with the least load beyond its head start.
    pub fn choose(&self, tracks: &mut Vec<(Arc<Peer>, f64)>) -> Option<(Arc<Peer>, Ticket)> {
        let load = |(track, head_start): &(Arc<Peer>, f64)| {
            // A slow group has the prefix of every stream that leaves it, and must not get it back.
            let is_slow = self.ratings.borrow().slowness(&track.member.id) > 1.0;
            self.load_with_another(&track.member.id) - if is_slow { 0.0 } else { *head_start }
        };
        let loads = tracks.iter().map(load);
        let (best, _) = loads.enumerate().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let (track, _) = tracks.swap_remove(best);
        let ticket = self.ticket(&track.member.id);
        Some((track, ticket))
    }

    pub fn should_move(&self, lead: &str, context: &Context) -> bool {
        let tickets = self.tickets.lock();
        let own = |lead: &str| sequences(&tickets, lead);
        let should = self.ratings.borrow().should_leave(lead, context, own, Instant::now());
        self.moves.inc_by(should.into());
        should
    }
}

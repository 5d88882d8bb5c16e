//! Counts this router's generations on each track group, and keeps the groups' latest ratings.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::watch;
use tokio::time::Instant;

use trackyard_metrics::Metrics;

use crate::choice::GroupLoad;
use crate::speeds::{Ratings, StreamContext};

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

    pub fn load(&self, lead: &str) -> GroupLoad {
        let sequences = sequences(&self.tickets.lock(), lead);
        GroupLoad { sequences, slowness: self.ratings.borrow().slowness(lead) }
    }

    /// Counts one more generation on a group, until the ticket is dropped.
    pub fn ticket(&self, lead: &str) -> Ticket {
        let mut tickets = self.tickets.lock();
        tickets.retain(|_, ticket| Arc::strong_count(ticket) > 1);
        tickets.entry(lead.into()).or_default().clone()
    }

    /// Returns whether a stream should leave its group now, and counts the move if so.
    pub fn should_move(&self, lead: &str, context: &StreamContext) -> bool {
        let tickets = self.tickets.lock();
        let own = |lead: &str| sequences(&tickets, lead);
        let should = self.ratings.borrow().should_leave(lead, context, own, Instant::now());
        self.moves.inc_by(should.into());
        should
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_as_many_sequences_as_there_are_tickets_for_it() {
        let balancer = Balancer::new(&Metrics::new(&prometheus::Registry::new(), "r")).unwrap();
        let counts = || ["a", "b"].map(|lead| balancer.load(lead).sequences);
        assert_eq!(counts(), [0, 0]);
        let mut tickets = Vec::from(["a", "a", "b"].map(|lead| balancer.ticket(lead)));
        assert_eq!(counts(), [2, 1]);
        tickets.truncate(1);
        assert_eq!(counts(), [1, 0]);
    }
}

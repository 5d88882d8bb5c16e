//! A generation on a track, and the reasons for which the router takes it away.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::watch;
use tokio::time::Instant;
use trackyard_api::EventStream;
use trackyard_generation::{Event, Failure};
use trackyard_wire::Channel;
use trackyard_wire::generation::{Order, Report};

use crate::admission::Admission;
use crate::balancer::{Balancer, Ticket};
use crate::speeds::{Ratings, StreamContext};

pub(crate) const OUT_OF_TURN: &str = "it answered out of turn";

pub(crate) fn lost(track: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Interrupted(format!("lost {track}: {cause}"))
}

pub(crate) struct RunningGeneration {
    track: String,
    channel: Channel<Order, Report>,
    context: StreamContext,
    may_move: bool,
    cut_off: BoxFuture<'static, ()>,
    balancer: Arc<Balancer>,
    ratings: watch::Receiver<Ratings>,
    _ticket: Ticket,
}

/// A sealed order shows only its size. A token takes up to three bytes, and images take far more.
const SEALED_BYTES_PER_TOKEN: usize = 3;

impl RunningGeneration {
    pub fn new(
        track: String,
        channel: Channel<Order, Report>,
        order: &Order,
        ticket: Ticket,
        admission: Arc<Admission>,
        balancer: Arc<Balancer>,
    ) -> Self {
        let tokens = match order {
            Order::Generate(generation) | Order::GenerateFor(_, generation) => {
                generation.tokens_so_far()
            }
            Order::Sealed(envelope) => envelope.len() / SEALED_BYTES_PER_TOKEN,
            Order::Spell(_) => 0,
        };
        let lead = track.clone();
        Self {
            track,
            channel,
            context: StreamContext { started_at: Instant::now(), tokens, cached_tokens: 0 },
            may_move: true,
            cut_off: async move { admission.until_cut_off(&lead).await }.boxed(),
            ratings: balancer.ratings.subscribe(),
            balancer,
            _ticket: ticket,
        }
    }

    /// Keeps the generation on its track until its next token, or moves could use up its
    /// resumptions.
    pub fn settled(self) -> Self {
        Self { may_move: false, ..self }
    }

    pub async fn next(&mut self) -> Result<Report, Failure> {
        let Self { track, channel, context, may_move, cut_off, balancer, ratings, .. } = self;
        let track = &*track;
        let too_slow = async {
            while ratings.changed().await.is_ok() && !balancer.should_move(track, context) {}
        };
        let report = tokio::select! {
            biased;
            report = channel.expect() => report.map_err(|cause| lost(track, cause))?,
            () = cut_off => {
                return Err(lost(track, "it is stalled, or does not reach all shards"));
            }
            () = too_slow, if *may_move => return Err(lost(track, "it is too slow")),
        };
        match report {
            Report::Event(Event::Scheduled { cached_tokens }) => {
                self.context.cached_tokens = cached_tokens as usize;
            }
            Report::Event(Event::Token(_)) | Report::Sealed(_) => {
                (self.context.tokens, self.may_move) = (self.context.tokens + 1, true);
            }
            _ => {}
        }
        Ok(report)
    }

    pub fn events(self) -> EventStream {
        let next = |running: Option<Self>| async {
            let mut running = running?;
            let event = match running.next().await {
                Ok(Report::Event(event)) => event,
                Ok(_) => Event::Failed(lost(&running.track, OUT_OF_TURN)),
                Err(failure) => Event::Failed(failure),
            };
            let goes_on = !matches!(event, Event::Finished(_) | Event::Failed(_));
            Some((event, goes_on.then_some(running)))
        };
        stream::unfold(Some(self), next).boxed()
    }
}

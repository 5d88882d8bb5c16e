//! A track without a cluster or a network, for checks and measurements.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_generation::{Event, Generation, ScoredToken};
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_model::Model;

use crate::engine::Engine;
use crate::group::{Current, Seat, Session};
use crate::intake::Arrival;
use crate::request::{Limits, Request};
use crate::room::Room;
use crate::tiles::TileStore;
use crate::{ExpertsAt, Options, Shares};

pub struct Solo<D: Device> {
    engine: Engine<D>,
    arrivals: mpsc::UnboundedSender<Arrival>,
    limits: Limits,
}

impl<D: Device> Solo<D> {
    pub fn load(
        device: Arc<D>,
        model: Arc<Model>,
        experts: ExpertsAt,
        options: &Options,
    ) -> Result<Self> {
        // Nothing here takes an adapter or a grammar, so the cache gets their memory.
        let shares = Shares { adapter_bytes: Some(0), grammar_bytes: Some(0), ..options.shares };
        let options = &Options { shares, ..options.clone() };
        let room = Room::new(&*device, &model.spec, Seat::ALONE, &experts, options)?;
        let (forward, metrics) =
            room.load((device, model), (experts, None), &Metrics::new(&Default::default(), ""))?;
        let group = Arc::new(Current::with(Session::alone(room.capacity)));
        let (arrivals, receiver) = mpsc::unbounded_channel();
        Ok(Self {
            engine: Engine::new(receiver, group, forward, &room, options, metrics),
            arrivals,
            limits: room.limits,
        })
    }

    /// Runs them together, and returns what each has scored and generated.
    pub fn generate(&mut self, generations: &[Generation]) -> Result<Vec<Vec<ScoredToken>>> {
        let mut streams = Vec::new();
        for generation in generations {
            let (sender, events) = mpsc::unbounded_channel();
            self.limits.check(generation)?;
            let (scope, tiles) = (generation.cache_scope, generation.tiles.clone());
            let held = (None, None, TileStore::default().hold(scope, tiles, self.limits.tile)?);
            // The engine is ours, so its end of the channel is open.
            let _ = self.arrivals.send(Request::new(generation.clone(), held, sender));
            streams.push(events);
        }
        self.engine.run_until_idle()?;
        let tokens = |mut events: mpsc::UnboundedReceiver<Event>| {
            let events = std::iter::from_fn(|| events.try_recv().ok());
            let tokens = events.filter_map(|event| match event {
                Event::Prompt(token) | Event::Token(token) => Some(Ok(token)),
                Event::Scheduled { .. } | Event::Finished(_) => None,
                Event::Failed(failure) => Some(Err(failure.into())),
            });
            tokens.collect()
        };
        streams.into_iter().map(tokens).collect()
    }
}

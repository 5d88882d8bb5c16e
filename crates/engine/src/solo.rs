//! An engine without a cluster or a network, for checks and measurements.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use trackyard_generation::{Event, Generation, ScoredToken};
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_model::Model;

use crate::draft::NgramDrafter;
use crate::engine::Engine;
use crate::executor::ExpertsAt;
use crate::forward::Forward;
use crate::group::{Alone, GroupRank};
use crate::heartbeat::Heartbeat;
use crate::memory::{MemoryPlan, Shares};
use crate::metrics::EngineMetrics;
use crate::options::Options;
use crate::request::{Arrival, EventSink, Limits};
use crate::tiles::TileStore;

pub struct Solo<D: Device> {
    pub(crate) engine: Engine<D>,
    pub(crate) limits: Limits,
}

impl EventSink for mpsc::Sender<Event> {
    fn send(&self, event: Event) {
        // The receiver outlives the run.
        let _ = mpsc::Sender::send(self, event);
    }

    fn is_closed(&self) -> bool {
        false
    }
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
        let options = Options { shares, ..options.clone() };
        let plan = MemoryPlan::new(&*device, &model.spec, GroupRank::ALONE, &experts, options)?;
        let metrics = &Metrics::unregistered();
        let executors = experts.load(&device, &model, 0..model.spec.tracks(), metrics)?;
        let forward =
            Forward::load(device, model, &plan, executors, metrics, Heartbeat::default())?;
        let (limits, drafter) = (plan.limits, Box::new(NgramDrafter::default()));
        Ok(Self { engine: Engine::new(forward, plan, drafter, Box::new(())), limits })
    }

    pub fn metrics(&self) -> &EngineMetrics {
        &self.engine.forward.metrics
    }

    /// Runs the generations together, and returns the tokens that each has scored and generated.
    pub fn generate(&mut self, generations: &[Generation]) -> Result<Vec<Vec<ScoredToken>>> {
        let mut streams = Vec::new();
        for generation in generations {
            self.limits.check(generation)?;
            let (scope, tiles) = (generation.cache_scope, generation.tiles.clone());
            let tiles = TileStore::default().hold(scope, tiles, self.limits.tile)?;
            let (sink, events) = mpsc::channel();
            let arrival =
                Arrival::new(generation.clone(), tiles, None, Box::new(sink), Box::new(()));
            self.engine.add(arrival);
            streams.push(events);
        }
        let mut has_work = true;
        while has_work {
            has_work = self.engine.step(Ok(&mut Alone))?;
            self.engine.encode_images()?;
        }
        let tokens = |events: mpsc::Receiver<Event>| {
            let tokens = events.try_iter().filter_map(|event| match event {
                Event::Prompt(token) | Event::Token(token) => Some(Ok(token)),
                Event::Scheduled { .. } | Event::Finished(_) => None,
                Event::Failed(failure) => Some(Err(failure.into())),
            });
            tokens.collect()
        };
        streams.into_iter().map(tokens).collect()
    }
}

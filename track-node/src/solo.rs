//! A track without a cluster or a network, for checks and measurements.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_kernels::Device;
use trackyard_model::Model;
use trackyard_service::Metrics;
use trackyard_wire::generation::{Event, Generation, ScoredToken};

use crate::engine::Engine;
use crate::experts::Experts;
use crate::forward::Forward;
use crate::intake::Arrival;
use crate::metrics::TrackMetrics;
use crate::request::{Limits, Request};
use crate::scheduler::Scheduler;
use crate::startup::kv_pages;
use crate::{ExpertsAt, Options};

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
        options.check()?;
        let pages = kv_pages(&*device, &model.spec, &experts, options)?;
        let (limits, metrics) =
            (Limits::new(&model.spec, pages), Metrics::new(&Default::default(), ""));
        let experts = Experts::load(experts, None, &device, &model, &metrics)?;
        let forward = Forward::load(device, model, experts, pages)?;
        let scheduler = Scheduler::new(pages, options.chunk_tokens, options.max_running);
        let (arrivals, receiver) = mpsc::unbounded_channel();
        let engine = Engine::new(receiver, scheduler, forward, TrackMetrics::new(&metrics)?);
        Ok(Self { engine, arrivals, limits })
    }

    /// Runs them together, and returns what each has scored and generated.
    pub fn generate(&mut self, generations: &[Generation]) -> Result<Vec<Vec<ScoredToken>>> {
        let mut streams = Vec::new();
        for generation in generations {
            let (sender, events) = mpsc::unbounded_channel();
            // The engine is ours, so its end of the channel is open.
            let _ = self.arrivals.send(Request::new(generation.clone(), self.limits, sender)?);
            streams.push(events);
        }
        self.engine.run_until_idle()?;
        let tokens = |mut events: mpsc::UnboundedReceiver<Event>| {
            let events = std::iter::from_fn(|| events.try_recv().ok());
            let tokens = events.filter_map(|event| match event {
                Event::Prompt(token) | Event::Token(token) => Some(Ok(token)),
                Event::Finished(_) => None,
                Event::Failed(failure) => Some(Err(failure.into())),
            });
            tokens.collect()
        };
        streams.into_iter().map(tokens).collect()
    }
}

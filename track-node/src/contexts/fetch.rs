//! Brings in what other places have of a sequence that is about to run.

use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;
use trackyard_generation::{PREFIX_BLOCK_TOKENS, PageName};

use super::context::Context;
use super::copy::{Plan, Prefix, copy};
use super::places::{LEAST_PAGES, Places};
use super::store::{Place, Source, Target};

type Sources = Vec<Box<dyn Source>>;

/// The speed that is assumed until a fetch has been timed: most of a link of 1 Gbit/s.
const ASSUMED_BYTES_PER_SECOND: f64 = 1e8;
/// A smaller fetch says more about delays than about speed.
const LEAST_TIMED_BYTES: f64 = 8e6;
/// The weight of the latest timing. An estimate that forbids a fetch moves as far back to the
/// assumed speed, so that one slow fetch does not end all fetching.
const LEARNING_RATE: f64 = 0.25;

/// A fetch may take as long as computing would have, within these bounds.
const LIMIT_SECONDS: [f64; 2] = [1.0, 3600.0];
/// This is taken for a track that has not been timed yet. It is slow, so that such a track fetches.
const ASSUMED_TOKEN_SECONDS: f64 = 0.05;

/// Fetches for one sequence at a time, so that the choices of a request fetch their prompt once.
pub(super) struct Fetcher {
    turn: tokio::sync::Mutex<()>,
    /// The seconds that a byte takes from the disk, and from a peer.
    byte_seconds: Mutex<[f64; 2]>,
}

impl Default for Fetcher {
    fn default() -> Self {
        Self {
            turn: Default::default(),
            byte_seconds: Mutex::new([1.0 / ASSUMED_BYTES_PER_SECOND; 2]),
        }
    }
}

impl Fetcher {
    fn seconds(&self, place: Place, bytes: f64) -> f64 {
        bytes * self.byte_seconds.lock()[usize::from(place == Place::Peer)]
    }

    fn learn(&self, place: Place, byte_seconds: f64) {
        let estimate = &mut self.byte_seconds.lock()[usize::from(place == Place::Peer)];
        *estimate += LEARNING_RATE * (byte_seconds - *estimate);
    }

    /// Returns the plan, unless computing its tokens is likely to take less time.
    async fn plan(
        &self,
        places: &Places,
        prefix: Prefix<'_>,
        sources: &mut [Box<dyn Source>],
    ) -> Option<Plan> {
        let mut borrowed: Vec<_> =
            sources.iter_mut().map(|it| &mut **it as &mut dyn Source).collect();
        let plan = prefix.plan(&places.memory(), &mut borrowed, true).await;
        let parts = sources.iter().zip(&plan.wanted).filter(|(_, names)| !names.is_empty());
        let seconds =
            parts.clone().map(|(it, names)| self.seconds(it.place(), bytes(places, names)));
        if seconds.sum::<f64>() < computing_seconds(places, &plan) {
            return Some(plan);
        }
        parts.for_each(|(source, _)| self.learn(source.place(), 1.0 / ASSUMED_BYTES_PER_SECOND));
        None
    }

    /// Carries out a plan, and returns the sources that have not failed.
    async fn run(
        &self,
        places: &Places,
        prefix: Prefix<'_>,
        plan: Plan,
        sources: Sources,
    ) -> Sources {
        let memory = &places.memory();
        memory.keep(prefix.names(plan.own), Vec::new()).await;
        let copies = sources.into_iter().zip(plan.wanted).map(|(mut source, names)| async move {
            let (start, bytes) = (Instant::now(), bytes(places, &names));
            let copied = copy(&mut *source, names, memory).await;
            copied
                .inspect_err(|cause| tracing::info!("a source of a prefix has failed: {cause}"))
                .ok()?;
            if bytes >= LEAST_TIMED_BYTES {
                self.learn(source.place(), start.elapsed().as_secs_f64() / bytes);
            }
            Some(source)
        });
        join_all(copies).await.into_iter().flatten().collect()
    }

    /// Whatever no source delivers in time is computed instead.
    pub async fn fetch(&self, places: &Places, context: &Context) {
        let (mut keys, memory) = (context.skippable_keys(), places.memory());
        keys.truncate(places.kept_pages);
        let prefix = Prefix { demand: &memory.cache.sizes.demand, keys: &keys };
        // A stream that stands still is worth a question even for one page.
        let least = if context.is_resumed { 1 } else { LEAST_PAGES };
        if context.is_scored || prefix.found_in(&memory, 0).pages + least > keys.len() {
            return;
        }
        // A sequence that nobody has a prefix for must not wait for its turn.
        let mut sources = places.sources().await;
        let Some(first) = self.plan(places, prefix, &mut sources).await else { return };
        let limit = computing_seconds(places, &first).clamp(LIMIT_SECONDS[0], LIMIT_SECONDS[1]);
        let mut own_pages = None;
        let fetching = async {
            let (_turn, mut plan) = match self.turn.try_lock() {
                Ok(turn) => (turn, Some(first)),
                Err(_) => {
                    let turn = self.turn.lock().await;
                    sources = places.sources().await;
                    (turn, self.plan(places, prefix, &mut sources).await)
                }
            };
            while let Some(current) = plan.take() {
                let count = sources.len();
                own_pages.get_or_insert(current.own.pages);
                sources = self.run(places, prefix, current, sources).await;
                if sources.len() < count {
                    plan = self.plan(places, prefix, &mut sources).await;
                }
            }
        };
        let _ = timeout(Duration::from_secs_f64(limit), fetching).await;
        let gained =
            own_pages.map_or(0, |own| prefix.found_in(&memory, 0).pages.saturating_sub(own));
        places.metrics.fetched_tokens.inc_by((gained * PREFIX_BLOCK_TOKENS) as u64);
    }
}

/// Predicts how long the tokens that a plan would fetch take to compute.
fn computing_seconds(places: &Places, Plan { own, best, .. }: &Plan) -> f64 {
    let speed = places.speedometer.read();
    let up_to = |tokens| {
        speed
            .as_ref()
            .map_or(tokens as f64 * ASSUMED_TOKEN_SECONDS, |it| it.predict_prefill(tokens))
    };
    up_to(best.tokens()) - up_to(own.tokens())
}

fn bytes(places: &Places, names: &[PageName]) -> f64 {
    names.iter().map(|name| places.cache.sizes.group_page_bytes(name.0) as f64).sum()
}

//! The network's side of a track: admits generations and relays their events.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use trackyard_generation::{Event, Failure, Generation, PrefixKey};
use trackyard_seal::{AnswerWriter, Mailbox};
use trackyard_service::REQUEST_LOG;
use trackyard_wire::generation::{MAX_ASKED_KEYS, Order, Report};
use trackyard_wire::{Channel, Error};

use crate::adapters::Hold;
use crate::grammars::Grammars;
use crate::request::{Limits, Request};
use crate::scheduler::{Index, Prompt};
use crate::tiles::TileStore;

/// A router that neither sends nor reads for this long loses its place.
const PEER_LIMIT: Duration = Duration::from_secs(60);

/// A request's further choices leave this part of the places free, so that a few requests with a
/// large `n` cannot turn all others away.
const KEPT_PLACES_PART: usize = 16;

/// A request, with its tokens so far.
pub(crate) type Arrival = (Prompt, Request);

/// A generation, and what seals its reports if it came sealed.
type Opened = (Generation, Option<AnswerWriter>);

/// Writes a sequence's line of the log, however it ends.
struct Entry {
    request_id: String,
    start: Instant,
    given_tokens: usize,
    generated_tokens: usize,
    outcome: &'static str,
}

impl Entry {
    fn new(generation: &Generation) -> Self {
        Self {
            request_id: generation.request_id.clone(),
            start: Instant::now(),
            given_tokens: generation.prompt.len() + generation.generated.len(),
            generated_tokens: 0,
            outcome: "cancelled",
        }
    }

    fn note(&mut self, event: &Event) {
        match event {
            Event::Token(_) => self.generated_tokens += 1,
            Event::Finished(_) => self.outcome = "finished",
            Event::Failed(_) => self.outcome = "failed",
            Event::Scheduled { .. } | Event::Prompt(_) => {}
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Self { request_id, given_tokens, generated_tokens, outcome, start } = &*self;
        let milliseconds = start.elapsed().as_millis() as u64;
        tracing::info!(
            target: REQUEST_LOG,
            request_id, outcome, given_tokens, generated_tokens, milliseconds,
            "a sequence left the track"
        );
    }
}

pub(crate) type HoldAdapter = Arc<dyn Fn(u32) -> Result<Hold, Failure> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Intake {
    limits: Limits,
    adapters: HoldAdapter,
    grammars: Arc<Grammars>,
    tiles: Arc<TileStore>,
    capacity: usize,
    places: Arc<Semaphore>,
    /// As many again for streams that come from a lost track, so that a full queue fails none.
    spare_places: Arc<Semaphore>,
    draining: CancellationToken,
    /// A private track's.
    mailbox: Option<Arc<Mailbox>>,
    /// Bounded by the places.
    engine: mpsc::UnboundedSender<Arrival>,
    in_engine: Arc<InEngine>,
}

/// Each request has a clone of this until the engine drops it. Clones of the intake do not count.
#[derive(Default)]
struct InEngine(Arc<()>);

impl Intake {
    pub fn new(
        limits: Limits,
        capacity: usize,
        adapters: HoldAdapter,
        grammars: Grammars,
        mailbox: Option<Arc<Mailbox>>,
    ) -> (Self, mpsc::UnboundedReceiver<Arrival>) {
        let (engine, arrivals) = mpsc::unbounded_channel();
        let [places, spare_places] = [(); 2].map(|()| Arc::new(Semaphore::new(capacity)));
        let (grammars, (tiles, draining)) = (Arc::new(grammars), Default::default());
        (
            Self {
                limits,
                adapters,
                grammars,
                tiles,
                capacity,
                places,
                spare_places,
                draining,
                mailbox,
                engine,
                in_engine: Arc::default(),
            },
            arrivals,
        )
    }

    /// Completes when every generation has been delivered. None is admitted from now on.
    pub async fn drain(&self) {
        self.draining.cancel();
        for places in [&self.places, &self.spare_places] {
            let _ = places.acquire_many(self.capacity as u32).await;
        }
    }

    pub fn engine_has_work(&self) -> bool {
        Arc::strong_count(&self.in_engine.0) > 1
    }

    async fn open(&self, order: Order) -> Result<Opened, Failure> {
        let refusal = match (order, self.mailbox.clone()) {
            (Order::Generate(generation), None) => return Ok((*generation, None)),
            (Order::Sealed(envelope), Some(mailbox)) => {
                // One with images would hold up the packets.
                match spawn_blocking(move || mailbox.open(&envelope)).await {
                    Ok(Ok((generation, writer))) => {
                        // So it shares no tile with another, whatever its sender has asked for.
                        let cache_scope = PrefixKey::scope(&[&rand::random::<[u8; 32]>()]);
                        return Ok((Generation { cache_scope, ..generation }, Some(writer)));
                    }
                    Ok(Err(cause)) => cause.to_string(),
                    Err(cause) => cause.to_string(),
                }
            }
            (_, Some(_)) => "the track is private, and takes only sealed requests".into(),
            (_, None) => "the track takes only plain requests".into(),
        };
        Err(Failure::Invalid(refusal))
    }

    /// With the spellings that its grammar needs. `None` if it has been refused.
    async fn receive(
        &self,
        channel: &mut Channel<Report, Order>,
    ) -> trackyard_wire::Result<Option<Opened>> {
        let (generation, writer) = match self.open(channel.expect().await?).await {
            Ok(opened) => opened,
            Err(failure) => {
                return channel.send(&Report::Event(Event::Failed(failure))).await.map(|_| None);
            }
        };
        let needs_spellings = match writer {
            // The router sees the question, which so must not depend on the request.
            Some(_) => !self.grammars.has_spellings(),
            None => generation.grammar.as_ref().is_some_and(|it| !self.grammars.can_read(it)),
        };
        if needs_spellings {
            channel.send(&Report::NeedsSpellings).await?;
            let Order::Spell(spellings) = channel.expect().await? else {
                return Err(Error::Malformed("an order out of turn".into()));
            };
            self.grammars.learn(spellings);
        }
        Ok(Some((generation, writer)))
    }

    fn take_place(&self, generation: &Generation) -> Option<SemaphorePermit<'_>> {
        let is_further_choice = generation.sampling.choice > 0;
        let kept = if is_further_choice { self.capacity / KEPT_PLACES_PART } else { 0 };
        let has_place = self.places.available_permits() > kept;
        let is_started = !generation.generated.is_empty();
        let place = has_place.then(|| self.places.try_acquire().ok()).flatten();
        place.or_else(|| is_started.then(|| self.spare_places.try_acquire().ok()).flatten())
    }

    async fn admit(
        &self,
        mut generation: Generation,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<(Arrival, SemaphorePermit<'_>), Failure> {
        self.limits.check(&generation)?;
        if self.draining.is_cancelled() {
            return Err(Failure::Interrupted("the track is stopping".into()));
        }
        let full = format!("the queue is full: the track has {} sequences", self.capacity);
        let place = self.take_place(&generation).ok_or(Failure::Overloaded(full))?;
        let hold = generation.adapter.map(&*self.adapters).transpose()?;
        let tiles = std::mem::take(&mut generation.tiles);
        let tiles = self.tiles.hold(generation.cache_scope, tiles, self.limits.tile)?;
        let masks = match generation.grammar.take() {
            Some(grammar) => Some(self.grammars.masks(grammar, &generation).await?),
            None => None,
        };
        Ok((Request::new(generation, (masks, hold, tiles), events), place))
    }

    /// Returning drops the request's receiver, which is how the engine learns to cancel it.
    pub async fn serve(&self, mut channel: Channel<Report, Order>) -> trackyard_wire::Result<()> {
        let Ok(received) = timeout(PEER_LIMIT, self.receive(&mut channel)).await else {
            return Ok(());
        };
        let Some((generation, mut writer)) = received? else { return Ok(()) };
        let mut entry = writer.is_none().then(|| Entry::new(&generation));
        let mut prepare = |report: Report| {
            if let (Some(entry), Report::Event(event)) = (&mut entry, &report) {
                entry.note(event);
            }
            let Some(writer) = &mut writer else { return Ok(report) };
            let chunk = writer.seal(report).map_err(|cause| Error::Malformed(cause.to_string()));
            chunk.map(|chunk| Report::Sealed(chunk.into()))
        };
        let (sender, mut events) = mpsc::unbounded_channel();
        // Compiling a grammar takes a while, and ends here if its client leaves.
        let admitted = tokio::select! {
            biased;
            admitted = self.admit(generation, sender) => admitted,
            () = channel.abandoned() => return Ok(()),
        };
        let _place = match admitted {
            Ok(((prompt, mut request), place)) => {
                request.in_engine = Some(self.in_engine.0.clone());
                self.engine.send((prompt, request)).ok().map(|()| place)
            }
            Err(failure) => {
                let refusal = prepare(Report::Event(Event::Failed(failure)))?;
                return channel.send(&refusal).await.map(drop);
            }
        };
        let mut report = prepare(Report::Admitted)?;
        while let Ok(sent) = timeout(PEER_LIMIT, channel.send(&report)).await {
            sent?;
            let event = tokio::select! {
                event = events.recv() => event,
                () = channel.abandoned() => None,
            };
            let Some(event) = event else { break };
            report = prepare(Report::Event(event))?;
        }
        Ok(())
    }
}

/// Tells a router which steps of a prompt are cached here.
pub(crate) async fn look_up(
    index: Index,
    mut channel: Channel<Vec<bool>, Vec<PrefixKey>>,
) -> trackyard_wire::Result<()> {
    let Ok(keys) = timeout(PEER_LIMIT, channel.expect()).await else { return Ok(()) };
    let held = keys?.into_iter().take(MAX_ASKED_KEYS).map(|key| index.holds(key)).collect();
    channel.send(&held).await.map(drop)
}

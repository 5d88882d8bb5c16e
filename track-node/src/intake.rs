//! The network's side of a track: admits generations and relays their events.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use trackyard_engine::{Arrival, EventSink, Limits, PrefixIndex, TileStore};
use trackyard_generation::{Event, Failure, Generation, PrefixKey};
use trackyard_privacy::Privacy;
use trackyard_seal::{AnswerWriter, Mailbox};
use trackyard_service::REQUEST_LOG;
use trackyard_wire::generation::{MAX_ASKED_KEYS, Order, Report};
use trackyard_wire::{Channel, Error};

use crate::grammars::Grammars;

/// A router that neither sends nor reads for this long loses its place.
const PEER_LIMIT: Duration = Duration::from_secs(60);

/// A request's further choices leave this part of the places free, so that a few requests with a
/// large `n` cannot turn all others away.
const KEPT_PLACES_PART: usize = 16;

/// The engine's end of a request's events. What the channel can hold is bounded by the KV cache.
struct Events(mpsc::UnboundedSender<Event>);

impl EventSink for Events {
    fn send(&self, event: Event) {
        // A client that has left shows in `is_closed`.
        let _ = self.0.send(event);
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

struct Opened {
    generation: Generation,
    /// Seals the reports, if the generation came sealed.
    writer: Option<AnswerWriter>,
}

/// Writes a sequence's line of the log, however it ends.
struct LogEntry {
    request_id: String,
    start: Instant,
    given_tokens: usize,
    generated_tokens: usize,
    outcome: &'static str,
}

impl LogEntry {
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

impl Drop for LogEntry {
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

/// Returns a guard that keeps an adapter loaded.
pub(crate) type HoldAdapter = Arc<dyn Fn(u32) -> Result<Box<dyn Send>, Failure> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Intake {
    limits: Limits,
    hold_adapter: HoldAdapter,
    grammars: Arc<Grammars>,
    tiles: Arc<TileStore>,
    capacity: usize,
    places: Arc<Semaphore>,
    /// There are as many places again for streams that come from a lost track, so that a full
    /// queue fails none of them.
    spare_places: Arc<Semaphore>,
    draining: CancellationToken,
    /// Counts the streams that have ended, but whose last reports may not have arrived yet.
    deliveries: TaskTracker,
    privacy: Privacy,
    /// Only a private track has a mailbox.
    mailbox: Option<Arc<Mailbox>>,
    /// The places bound this channel.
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
        hold_adapter: HoldAdapter,
        grammars: Grammars,
        privacy: Privacy,
        mailbox: Option<Arc<Mailbox>>,
    ) -> (Self, mpsc::UnboundedReceiver<Arrival>) {
        let (engine, arrivals) = mpsc::unbounded_channel();
        let intake = Self {
            limits,
            hold_adapter,
            grammars: Arc::new(grammars),
            tiles: Arc::default(),
            capacity,
            places: Semaphore::new(capacity).into(),
            spare_places: Semaphore::new(capacity).into(),
            draining: CancellationToken::new(),
            deliveries: TaskTracker::new(),
            privacy,
            mailbox,
            engine,
            in_engine: Arc::default(),
        };
        (intake, arrivals)
    }

    /// Completes when every generation has been delivered. None is admitted from now on.
    pub async fn drain(&self) {
        self.draining.cancel();
        for places in [&self.places, &self.spare_places] {
            let _ = places.acquire_many(self.capacity as u32).await;
        }
        // The node closes its links next, which discards what they have not delivered.
        self.deliveries.close();
        self.deliveries.wait().await;
    }

    pub fn engine_has_work(&self) -> bool {
        Arc::strong_count(&self.in_engine.0) > 1
    }

    async fn open(&self, order: Order) -> Result<Opened, Failure> {
        let refusal = match (order, self.mailbox.clone()) {
            (Order::Generate(generation), _) if !self.privacy.seals_requests() => {
                return Ok(Opened { generation: *generation, writer: None });
            }
            (Order::Sealed(envelope), Some(mailbox)) => {
                // Opening a request with images would hold up the packets.
                match spawn_blocking(move || mailbox.open(&envelope)).await {
                    Ok(Ok((generation, writer))) => {
                        // With a scope of its own it shares no tile, whatever its sender has asked.
                        let cache_scope = PrefixKey::scope(&[&rand::random::<[u8; 32]>()]);
                        let generation = Generation { cache_scope, ..generation };
                        return Ok(Opened { generation, writer: Some(writer) });
                    }
                    Ok(Err(cause)) => cause.to_string(),
                    Err(cause) => cause.to_string(),
                }
            }
            _ if self.privacy.seals_requests() => {
                "the track is private, and takes only sealed requests".into()
            }
            _ => "the track takes only plain requests".into(),
        };
        Err(Failure::Invalid(refusal))
    }

    /// Receives a generation, and the spellings that its grammar needs. Returns `None` if it has
    /// been refused.
    async fn receive(
        &self,
        channel: &mut Channel<Report, Order>,
    ) -> trackyard_wire::Result<Option<Opened>> {
        let Opened { generation, writer } = match self.open(channel.expect().await?).await {
            Ok(opened) => opened,
            Err(failure) => {
                return channel.send(&Report::Event(Event::Failed(failure))).await.map(|_| None);
            }
        };
        let needs_spellings = match writer {
            // The router sees the question, so it must not depend on the request.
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
        Ok(Some(Opened { generation, writer }))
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
        let hold = generation.adapter.map(&*self.hold_adapter).transpose()?;
        let tiles = std::mem::take(&mut generation.tiles);
        let tiles = self.tiles.hold(generation.cache_scope, tiles, self.limits.tile)?;
        let constraint = match generation.grammar.take() {
            Some(grammar) => Some(Box::new(self.grammars.masks(grammar, &generation).await?) as _),
            None => None,
        };
        let guard = Box::new((hold, self.in_engine.0.clone()));
        Ok((Arrival::new(generation, tiles, constraint, Box::new(Events(events)), guard), place))
    }

    /// Serves one generation. Returning drops its receiver, upon which the engine cancels it.
    pub async fn serve(&self, mut channel: Channel<Report, Order>) -> trackyard_wire::Result<()> {
        let Ok(received) = timeout(PEER_LIMIT, self.receive(&mut channel)).await else {
            return Ok(());
        };
        let Some(Opened { generation, mut writer }) = received? else { return Ok(()) };
        let mut entry = writer.is_none().then(|| LogEntry::new(&generation));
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
        let place = match admitted {
            Ok((arrival, place)) => self.engine.send(arrival).ok().map(|()| place),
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
        // The place and the request go first, so that a slow acknowledgement turns nobody away.
        let _delivery = self.deliveries.token();
        drop((place, events, entry, writer));
        let _ = timeout(PEER_LIMIT, channel.finish()).await;
        Ok(())
    }
}

/// Tells a router which blocks of a prompt are cached here.
pub(crate) async fn look_up(
    index: PrefixIndex,
    mut channel: Channel<Vec<bool>, Vec<PrefixKey>>,
) -> trackyard_wire::Result<()> {
    let Ok(keys) = timeout(PEER_LIMIT, channel.expect()).await else { return Ok(()) };
    let held = keys?.into_iter().take(MAX_ASKED_KEYS).map(|key| index.holds(key)).collect();
    channel.send(&held).await.map(drop)
}

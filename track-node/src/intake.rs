//! The network's side of a track: admits generations and relays their events.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use trackyard_engine::{Arrival, EventSink, Limits, TileStore};
use trackyard_generation::{Event, Failure, Generation, PrefixKey};
use trackyard_privacy::Privacy;
use trackyard_seal::{AnswerWriter, Mailbox};
use trackyard_service::REQUEST_LOG;
use trackyard_wire::generation::{MAX_ASKED_KEYS, Order, Report};
use trackyard_wire::{Channel, Error};

use crate::compute::Work;
use crate::contexts::{Context, Contexts};
use crate::grammars::Grammars;
use crate::queue::{Place, Queue};

/// A router that neither sends nor reads for this long loses its place.
const PEER_LIMIT: Duration = Duration::from_secs(60);

const STOPPING: &str = "the track is stopping";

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

/// Whether requests come sealed, and what opens them.
#[derive(Clone)]
pub(crate) struct Sealing {
    pub privacy: Privacy,
    /// Only a private track has a mailbox.
    pub mailbox: Option<Arc<Mailbox>>,
}

#[derive(Clone)]
pub(crate) struct Intake {
    limits: Limits,
    hold_adapter: HoldAdapter,
    grammars: Arc<Grammars>,
    tiles: Arc<TileStore>,
    queue: Arc<Queue>,
    draining: CancellationToken,
    /// Counts the streams that have ended, but whose last reports or pages may not have arrived.
    deliveries: TaskTracker,
    sealing: Sealing,
    contexts: Arc<Contexts>,
    /// The places bound the requests in this channel.
    engine: mpsc::UnboundedSender<Work>,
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
        sealing: Sealing,
        contexts: Arc<Contexts>,
        engine: mpsc::UnboundedSender<Work>,
    ) -> Self {
        Self {
            limits,
            hold_adapter,
            grammars: Arc::new(grammars),
            tiles: Arc::default(),
            queue: Queue::new(capacity).into(),
            draining: CancellationToken::new(),
            deliveries: TaskTracker::new(),
            sealing,
            contexts,
            engine,
            in_engine: Arc::default(),
        }
    }

    /// Completes when every generation has been delivered. None is admitted from now on.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.queue.until_empty().await;
        // The node closes its links next, which discards what they have not delivered.
        self.deliveries.close();
        self.deliveries.wait().await;
    }

    pub fn engine_has_work(&self) -> bool {
        Arc::strong_count(&self.in_engine.0) > 1
    }

    async fn open(&self, order: Order) -> Result<Opened, Failure> {
        let refusal = match (order, self.sealing.mailbox.clone()) {
            (Order::Generate(generation), _) if !self.sealing.privacy.seals_requests() => {
                return Ok(Opened { generation: *generation, writer: None });
            }
            (Order::GenerateFor(tenant, generation), _)
                if !self.sealing.privacy.seals_requests() =>
            {
                return Ok(Opened {
                    generation: Generation { tenant, ..*generation },
                    writer: None,
                });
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
            _ if self.sealing.privacy.seals_requests() => {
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

    async fn admit(
        &self,
        mut generation: Generation,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<(impl FnOnce() -> Arrival, Place<'_>), Failure> {
        self.limits.check(&generation)?;
        if self.draining.is_cancelled() {
            return Err(Failure::Interrupted(STOPPING.into()));
        }
        let full = format!("the queue is full: the track has {} sequences", self.queue.capacity);
        let place = self.queue.take(&generation).ok_or(Failure::Overloaded(full))?;
        let hold = generation.adapter.map(&*self.hold_adapter).transpose()?;
        let tiles = std::mem::take(&mut generation.tiles);
        let tiles = self.tiles.hold(generation.cache_scope, tiles, self.limits.tile)?;
        let constraint = match generation.grammar.take() {
            Some(grammar) => Some(Box::new(self.grammars.masks(grammar, &generation).await?) as _),
            None => None,
        };
        // The watchdog must not blame the engine for the time that a fetch takes.
        let arrive = move || {
            let guard = Box::new((hold, self.in_engine.0.clone()));
            Arrival::new(generation, tiles, constraint, Box::new(Events(events)), guard)
        };
        Ok((arrive, place))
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
        let mut context = self.contexts.is_on().then(|| Context::of(&generation));
        let (sender, mut events) = mpsc::unbounded_channel();
        // Compiling a grammar takes a while, and ends here if its client leaves.
        let admitted = tokio::select! {
            biased;
            admitted = self.admit(generation, sender) => admitted,
            () = channel.abandoned() => return Ok(()),
        };
        let (arrive, place) = match admitted {
            Ok(admitted) => admitted,
            Err(failure) => {
                let refusal = prepare(Report::Event(Event::Failed(failure)))?;
                return channel.send(&refusal).await.map(drop);
            }
        };
        let Ok(sent) = timeout(PEER_LIMIT, channel.send(&prepare(Report::Admitted)?)).await else {
            return Ok(());
        };
        sent?;
        let hand_over = CancellationToken::new();
        if let Some(context) = &context {
            tokio::select! {
                () = self.contexts.fetch(context) => {}
                () = channel.abandoned() => return Ok(()),
            }
            self.deliveries.spawn(self.contexts.clone().back_up(context, hand_over.clone()));
        }
        // Without an engine, the events end at once.
        let _ = self.engine.send(Work::Run(arrive().into()));
        let mut is_handed_over = false;
        while !is_handed_over {
            let event = tokio::select! {
                biased;
                event = events.recv() => event,
                () = channel.abandoned() => None,
                () = hand_over.cancelled() => {
                    is_handed_over = true;
                    Some(Event::Failed(Failure::Interrupted(STOPPING.into())))
                }
            };
            let Some(event) = event else { break };
            if let (Some(context), Event::Token(token)) = (&mut context, &event) {
                context.push(token.id);
            }
            let report = prepare(Report::Event(event))?;
            let Ok(sent) = timeout(PEER_LIMIT, channel.send(&report)).await else { break };
            sent?;
        }
        // The place and the request go first, so that a slow acknowledgement turns nobody away.
        let _delivery = self.deliveries.token();
        drop((place, events, entry, writer, context));
        let _ = timeout(PEER_LIMIT, channel.finish()).await;
        Ok(())
    }

    /// Tells a router which blocks of a prompt are cached here.
    pub async fn look_up(
        &self,
        mut channel: Channel<Vec<bool>, Vec<PrefixKey>>,
    ) -> trackyard_wire::Result<()> {
        let Ok(keys) = timeout(PEER_LIMIT, channel.expect()).await else { return Ok(()) };
        channel.send(&self.contexts.held(keys?.into_iter().take(MAX_ASKED_KEYS))).await.map(drop)
    }
}

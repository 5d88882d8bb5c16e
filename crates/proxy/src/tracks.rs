//! Chooses a track, verifies it, and seals a generation to it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use trackyard_api::{AdapterName, Backend, EventStream};
use trackyard_generation::{Event, Failure, Generation};
use trackyard_seal::relay::Track;
use trackyard_seal::{Policy, Recipient};
use trackyard_wire::generation::Report;

use crate::Router;
use crate::answer::{Answer, out_of_turn};
use crate::router::LONG_LIMIT;

/// The age at which a track has to give a new quote. A TPM makes only a few in a second.
const QUOTE_LIFETIME: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A track's verified key, or the reason why it was refused. Each sequence on the track holds a
/// clone, so the reference count gives the track's load.
type Known = Arc<tokio::sync::Mutex<Option<Result<Recipient, Failure>>>>;

/// A [`Backend`] that sends each generation, sealed, to a track whose attestation it has verified.
pub struct SealedTracks {
    router: Router,
    policy: Policy,
    adapters: Vec<AdapterName>,
    context_tokens: AtomicUsize,
    /// How long a generation waits for a lost track or router to be replaced.
    wait: Duration,
    known: Mutex<HashMap<String, Known>>,
}

impl SealedTracks {
    pub fn new(
        router: Router,
        policy: Policy,
        adapters: Vec<AdapterName>,
        context_tokens: usize,
        wait: Duration,
    ) -> Self {
        let (context_tokens, known) = (context_tokens.into(), Mutex::default());
        Self { router, policy, adapters, context_tokens, wait, known }
    }

    async fn list(&self, is_new: bool) -> Result<Vec<Track>, Failure> {
        let tracks = self.router.tracks(is_new).await?;
        self.known.lock().retain(|id, _| tracks.iter().any(|track| track.id == *id));
        if let Some(largest) = tracks.iter().map(|track| track.context_tokens).max() {
            self.context_tokens.store(largest.min(u32::MAX as usize), Ordering::Relaxed);
        }
        Ok(tracks)
    }

    async fn verify(&self, id: &str, known: &Known) -> Result<Recipient, Failure> {
        let mut known = known.lock().await;
        if let Some(Ok(recipient)) = &*known
            && recipient.age() < QUOTE_LIFETIME
        {
            return Ok(recipient.clone());
        }
        let nonce = rand::random();
        let claims = self.policy.verify(&self.router.evidence(id, nonce).await?, nonce);
        let refusal = |cause| Failure::Unavailable(format!("{id} is refused: {cause}"));
        let verdict = claims.map(Recipient::of).map_err(refusal);
        if let (Err(refusal), None | Some(Ok(_))) = (&verdict, &*known) {
            tracing::warn!("{refusal}");
        }
        known.insert(verdict).clone()
    }

    /// Verifies each track that the router lists, so that no request has to wait for a verdict.
    pub async fn verify_all(&self) -> Result<Vec<Result<String, Failure>>, Failure> {
        let verify = async |Track { id, .. }| {
            let known = self.known.lock().entry(id.clone()).or_default().clone();
            self.verify(&id, &known).await.map(|_| id.clone())
        };
        Ok(join_all(self.list(false).await?.into_iter().map(verify)).await)
    }

    /// Removes and returns a random one of the tracks with the fewest sequences.
    fn choose(&self, tracks: &mut Vec<Track>) -> Option<(String, Known)> {
        tracks.shuffle(&mut rand::rng());
        let mut known = self.known.lock();
        // The router has not counted the sequences that this proxy is starting.
        let own = |track: &Track| known.get(&track.id).map_or(1, Arc::strong_count) - 1;
        let best =
            (0..tracks.len()).min_by_key(|&it| own(&tracks[it]).max(tracks[it].sequences))?;
        let id = tracks.swap_remove(best).id;
        Some((id.clone(), known.entry(id).or_default().clone()))
    }

    async fn offer(
        &self,
        id: &str,
        known: Known,
        generation: &Generation,
    ) -> Result<EventStream, Failure> {
        let recipient = self.verify(id, &known).await?;
        // A client chooses its id, and may choose a telling one.
        let generation = Generation { request_id: String::new(), ..generation.clone() };
        let sealed = spawn_blocking(move || recipient.seal(&generation)).await;
        let sealed = sealed.map_err(|cause| Failure::Internal(cause.to_string()))?;
        let (envelope, reader) = sealed.map_err(|cause| Failure::Invalid(cause.to_string()))?;
        let response = match self.router.generate(id, envelope.into()).await {
            Ok(response) => response,
            Err(failure) => {
                // If this machine has slept, the track's clock is not where it was thought to be.
                let was_unread = matches!(failure, Failure::Unavailable(_));
                known.lock().await.take_if(|_| was_unread);
                return Err(failure);
            }
        };
        let mut answer = Answer::new(response, reader, known);
        match answer.next().await? {
            Report::Admitted => Ok(answer.events()),
            Report::Event(Event::Failed(failure)) => Err(failure),
            _ => Err(out_of_turn()),
        }
    }

    /// Tries each track, until one admits the generation.
    async fn place(
        &self,
        generation: &Generation,
        tracks: Vec<Track>,
    ) -> Result<EventStream, Failure> {
        let tokens = generation.tokens_so_far();
        let mut failure = Failure::Interrupted(match tracks.is_empty() {
            true => "no track takes requests".into(),
            false => format!("no track group holds {tokens} tokens"),
        });
        for mut tracks in generation.fitting(tracks, |track| track.context_tokens) {
            while let Some((id, known)) = self.choose(&mut tracks) {
                failure = match timeout(LONG_LIMIT, self.offer(&id, known, generation)).await {
                    Ok(Ok(events)) => return Ok(events),
                    Ok(Err(failure)) => failure,
                    Err(_) => Failure::Interrupted(format!("{id} has not answered")),
                };
            }
        }
        Err(failure)
    }
}

#[async_trait::async_trait]
impl Backend for SealedTracks {
    fn context_tokens(&self) -> usize {
        self.context_tokens.load(Ordering::Relaxed)
    }

    fn adapters(&self) -> Vec<AdapterName> {
        self.adapters.clone()
    }

    async fn generate(&self, generations: Vec<Generation>) -> Result<Vec<EventStream>, Failure> {
        let deadline = Instant::now() + self.wait;
        loop {
            let start = async {
                let tracks = self.list(true).await?;
                try_join_all(generations.iter().map(|it| self.place(it, tracks.clone()))).await
            };
            match start.await {
                Err(Failure::Interrupted(_)) if Instant::now() < deadline => {
                    sleep(RETRY_PAUSE).await
                }
                started => return started,
            }
        }
    }

    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure> {
        let mut deadline = Instant::now() + self.wait;
        loop {
            let start = async {
                let mut tracks = self.list(false).await?;
                if tracks.is_empty() {
                    // The router holds this call for as long as a repair advances.
                    tracks = self.list(true).await?;
                    if !tracks.is_empty() {
                        deadline = Instant::now() + self.wait;
                    }
                } else if tracks.iter().any(|track| track.others_are_loading) {
                    deadline = Instant::now() + self.wait;
                }
                self.place(&generation, tracks).await
            };
            match start.await {
                // A full track is working through its queue.
                Err(Failure::Overloaded(_)) => {
                    deadline = Instant::now() + self.wait;
                    sleep(RETRY_PAUSE).await;
                }
                Err(failure) if Instant::now() >= deadline => {
                    let wait = self.wait;
                    return Err(Failure::Unavailable(format!(
                        "the answer was cut off, and no track took over in {wait:?}: {failure}"
                    )));
                }
                Err(_) => sleep(RETRY_PAUSE).await,
                started => return started,
            }
        }
    }
}

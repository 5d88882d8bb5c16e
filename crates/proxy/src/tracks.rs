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
use crate::takeover::{RETRY_PAUSE, wait_for_takeover};

/// The age at which a track has to give a new quote. A TPM makes only a few in a second.
const QUOTE_LIFETIME: Duration = Duration::from_secs(300);

/// A track's verified key, or the reason why it was refused. Each sequence on the track holds a
/// clone, so the reference count gives the track's load.
type Attestation = Arc<tokio::sync::Mutex<Option<Result<Recipient, Failure>>>>;

/// A [`Backend`] that sends each generation, sealed, to a track whose attestation it has verified.
pub struct SealedTracks {
    router: Router,
    policy: Policy,
    adapters: Vec<AdapterName>,
    context_tokens: AtomicUsize,
    /// How long a generation waits for a lost track or router to be replaced.
    wait: Duration,
    attestations: Mutex<HashMap<String, Attestation>>,
}

impl SealedTracks {
    pub fn new(
        router: Router,
        policy: Policy,
        adapters: Vec<AdapterName>,
        context_tokens: usize,
        wait: Duration,
    ) -> Self {
        let context_tokens = context_tokens.into();
        Self { router, policy, adapters, context_tokens, wait, attestations: Mutex::default() }
    }

    async fn list(&self, is_new: bool) -> Result<Vec<Track>, Failure> {
        let tracks = self.router.tracks(is_new).await?;
        self.attestations.lock().retain(|id, _| tracks.iter().any(|track| track.id == *id));
        if let Some(largest) = tracks.iter().map(|track| track.context_tokens).max() {
            self.context_tokens.store(largest.min(u32::MAX as usize), Ordering::Relaxed);
        }
        Ok(tracks)
    }

    async fn verify(&self, id: &str, attestation: &Attestation) -> Result<Recipient, Failure> {
        let mut attestation = attestation.lock().await;
        if let Some(Ok(recipient)) = &*attestation
            && recipient.age() < QUOTE_LIFETIME
        {
            return Ok(recipient.clone());
        }
        let nonce = rand::random();
        let claims = self.policy.verify(&self.router.evidence(id, nonce).await?, nonce);
        let refusal = |cause| Failure::Unavailable(format!("{id} is refused: {cause}"));
        let verdict = claims.map(Recipient::of).map_err(refusal);
        if let (Err(refusal), None | Some(Ok(_))) = (&verdict, &*attestation) {
            tracing::warn!("{refusal}");
        }
        attestation.insert(verdict).clone()
    }

    /// Verifies each track that the router lists, so that no request has to wait for a verdict.
    pub async fn verify_all(&self) -> Result<Vec<Result<String, Failure>>, Failure> {
        let verify = async |Track { id, .. }| {
            let attestation = self.attestations.lock().entry(id.clone()).or_default().clone();
            self.verify(&id, &attestation).await.map(|_| id.clone())
        };
        Ok(join_all(self.list(false).await?.into_iter().map(verify)).await)
    }

    /// Removes and returns a random one of the tracks with the fewest sequences.
    fn choose(&self, tracks: &mut Vec<Track>) -> Option<(String, Attestation)> {
        tracks.shuffle(&mut rand::rng());
        let mut attestations = self.attestations.lock();
        // The router has not counted the sequences that this proxy is starting.
        let own = |track: &Track| attestations.get(&track.id).map_or(1, Arc::strong_count) - 1;
        let best =
            (0..tracks.len()).min_by_key(|&it| own(&tracks[it]).max(tracks[it].sequences))?;
        let id = tracks.swap_remove(best).id;
        Some((id.clone(), attestations.entry(id).or_default().clone()))
    }

    async fn offer(
        &self,
        id: &str,
        attestation: Attestation,
        generation: &Generation,
    ) -> Result<EventStream, Failure> {
        let recipient = self.verify(id, &attestation).await?;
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
                attestation.lock().await.take_if(|_| was_unread);
                return Err(failure);
            }
        };
        let mut answer = Answer::new(response, reader, attestation);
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
        for mut tracks in generation.tracks_that_fit(tracks, |track| track.context_tokens) {
            while let Some((id, attestation)) = self.choose(&mut tracks) {
                failure = match timeout(LONG_LIMIT, self.offer(&id, attestation, generation)).await
                {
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
        let list = |is_new| self.list(is_new);
        wait_for_takeover(self.wait, list, |tracks| self.place(&generation, tracks)).await
    }
}

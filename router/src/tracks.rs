//! The API's backend: starts each generation on a track group, and relays sealed ones.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use trackyard_api::{AdapterName, Backend, EventStream};
use trackyard_cluster::{Member, Peer, Role};
use trackyard_generation::{Event, Failure, Generation, Spellings};
use trackyard_seal::relay::{FILLER, FILLER_AFTER, Track};
use trackyard_wire::SECOND_VERSION;
use trackyard_wire::generation::{Order, Report};

use crate::Served;
use crate::adapters::{AdapterCatalog, LOADING_SUFFIX, group_holds};
use crate::admission::Admission;
use crate::affinity::head_starts;
use crate::balancer::{Balancer, Ticket};
use crate::choice::{Candidate, TrackChoice};
use crate::running::{OUT_OF_TURN, RunningGeneration, lost};

/// The time limit on a track's first answer. It admits on its network thread, so this is generous.
const ADMISSION_LIMIT: Duration = Duration::from_secs(10);
/// The pause between tries, since nothing announces that a track's queue has a place again.
const RESUME_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Tracks {
    catalog: Arc<AdapterCatalog>,
    /// The [`Order::Spell`] for tracks that need the vocabulary's spellings.
    spell: Order,
    pub admission: Arc<Admission>,
    pub balancer: Arc<Balancer>,
    /// A token that is cancelled at the router's drain limit.
    pub stop: CancellationToken,
    context_tokens: usize,
}

impl Tracks {
    pub fn new(
        catalog: Arc<AdapterCatalog>,
        served: &Served,
        spellings: Spellings,
        admission: Arc<Admission>,
        balancer: Balancer,
    ) -> Self {
        Self {
            catalog,
            spell: Order::Spell(spellings),
            admission,
            balancer: Arc::new(balancer),
            stop: CancellationToken::new(),
            context_tokens: served.context_tokens,
        }
    }

    /// Keeps in `tracks` the groups that can run an adapter. Fails if the adapter is not ready.
    fn keep_holders(&self, id: u32, tracks: &mut Vec<Arc<Peer>>) -> Result<(), Failure> {
        let (adapters, peers) = (self.catalog.current(), self.catalog.peers.peek());
        let found = adapters.by_name.iter().find(|(_, record)| record.id() == id);
        // An adapter that was removed under a request has expert parts if any node says so.
        let is_spread = || peers.with_role(Role::Expert).any(|it| it.member.adapters.contains(&id));
        let has_experts = found.map_or_else(is_spread, |(_, record)| record.has_experts);
        if let Some(missing) = self.catalog.waiting_for(id, has_experts) {
            return Err(Failure::Interrupted(match found {
                Some((name, _)) => format!("the adapter {name} is not ready: {missing}"),
                None => "the adapter has been removed".into(),
            }));
        }
        tracks.retain(|track| group_holds(&track.member, &peers, id));
        Ok(())
    }

    /// Returns the leads of the groups that take requests and reach all shards.
    pub fn serving(&self) -> Vec<Arc<Peer>> {
        let (peers, cut_off) = (self.catalog.peers.peek(), self.admission.cut_off.borrow());
        peers.leads().filter(|lead| !cut_off.contains(&lead.member.id)).cloned().collect()
    }

    /// Starts the choices of one prompt.
    async fn start(&self, choices: &[Generation]) -> Result<Vec<RunningGeneration>, Failure> {
        let mut tracks = self.serving();
        choices[0].adapter.map_or(Ok(()), |id| self.keep_holders(id, &mut tracks))?;
        let head_starts = head_starts(&tracks, &choices[0]).await;
        let candidate = |(index, head_start): (usize, f64)| Candidate {
            index,
            context_tokens: tracks[index].member.context_tokens,
            head_start,
        };
        let candidates: Vec<_> = head_starts.into_iter().enumerate().map(candidate).collect();
        try_join_all(choices.iter().map(|choice| self.place(choice, &tracks, candidates.clone())))
            .await
    }

    /// Offers a generation to one track after another, until one admits it.
    async fn place(
        &self,
        generation: &Generation,
        tracks: &[Arc<Peer>],
        candidates: Vec<Candidate>,
    ) -> Result<RunningGeneration, Failure> {
        let mut choice = TrackChoice::new(generation, candidates);
        while let Some(index) =
            choice.take_best(|index| self.balancer.load(&tracks[index].member.id))
        {
            let ticket = self.balancer.ticket(&tracks[index].member.id);
            match self.admit(&tracks[index], generation.clone(), ticket).await {
                Ok(running) => return Ok(running),
                Err(failure) => choice.refused(failure),
            }
        }
        Err(choice.into_failure())
    }

    /// Runs a generation on this track and on no other.
    pub async fn run_on(
        &self,
        track: &Peer,
        generation: Generation,
    ) -> Result<RunningGeneration, Failure> {
        let running = self.admit(track, generation, self.balancer.ticket(&track.member.id)).await;
        running.map(RunningGeneration::settled)
    }

    async fn admit(
        &self,
        track: &Peer,
        generation: Generation,
        ticket: Ticket,
    ) -> Result<RunningGeneration, Failure> {
        let order = match track.link.version() >= Some(SECOND_VERSION) {
            true => Order::GenerateFor(generation.tenant, generation.into()),
            false => Order::Generate(generation.into()),
        };
        match self.offer(track, order, ticket).await? {
            (running, Report::Admitted) => Ok(running),
            _ => Err(lost(&track.member.id, OUT_OF_TURN)),
        }
    }

    /// Returns the track's first report, unless that is a refusal.
    async fn offer(
        &self,
        track: &Peer,
        order: Order,
        ticket: Ticket,
    ) -> Result<(RunningGeneration, Report), Failure> {
        let offer = async {
            let mut channel = track.link.generation().await?;
            channel.send(&order).await?;
            let mut answer = channel.expect().await?;
            if matches!(answer, Report::NeedsSpellings) {
                channel.send(&self.spell).await?;
                answer = channel.expect().await?;
            }
            trackyard_wire::Result::Ok((channel, answer))
        };
        let id = &track.member.id;
        let offered = tokio::time::timeout(ADMISSION_LIMIT, offer).await;
        match offered.map_err(|cause| lost(id, cause))?.map_err(|cause| lost(id, cause))? {
            (_, Report::Event(Event::Failed(failure))) => Err(failure),
            (channel, first) => {
                let (admission, balancer) = (self.admission.clone(), self.balancer.clone());
                Ok((
                    RunningGeneration::new(
                        id.clone(),
                        channel,
                        &order,
                        ticket,
                        admission,
                        balancer,
                    ),
                    first,
                ))
            }
        }
    }

    /// Lists the groups for a proxy, which has to choose before it seals.
    pub fn list(&self) -> Vec<Track> {
        let describe = |Member { id, context_tokens, .. }: &Member| Track {
            id: id.clone(),
            context_tokens: self.context_tokens.min(*context_tokens),
            sequences: self.balancer.load(id).with_another() as usize - 1,
            others_are_loading: self.admission.is_loading(),
        };
        self.serving().iter().map(|track| describe(&track.member)).collect()
    }

    fn named(&self, id: &str) -> Result<Arc<Peer>, Failure> {
        let found = self.serving().into_iter().find(|track| track.member.id == id);
        found.ok_or_else(|| Failure::Interrupted("that track takes no requests".into()))
    }

    pub async fn evidence(&self, id: &str, nonce: [u8; 32]) -> Result<Bytes, Failure> {
        let evidence =
            tokio::time::timeout(ADMISSION_LIMIT, self.named(id)?.link.evidence(nonce)).await;
        evidence.map_err(|cause| lost(id, cause))?.map_err(|cause| lost(id, cause))
    }

    /// Passes a sealed request to a track, and returns the answer's chunks. They just stop if the
    /// track is lost, which only the proxy can tell from their end.
    pub async fn relay(
        &self,
        id: &str,
        envelope: Bytes,
    ) -> Result<impl Stream<Item = Bytes> + use<>, Failure> {
        let (track, ticket) = (self.named(id)?, self.balancer.ticket(id));
        let (running, Report::Sealed(first)) =
            self.offer(&track, Order::Sealed(envelope), ticket).await?
        else {
            return Err(lost(id, OUT_OF_TURN));
        };
        let rest = stream::unfold(running, |mut running| async {
            match tokio::time::timeout(FILLER_AFTER, running.next()).await {
                Ok(Ok(Report::Sealed(chunk))) => Some((chunk, running)),
                Ok(_) => None,
                Err(_) => Some((Bytes::from_static(&FILLER), running)),
            }
        });
        Ok(stream::iter([first]).chain(rest))
    }
}

#[async_trait::async_trait]
impl Backend for Tracks {
    fn context_tokens(&self) -> usize {
        let largest = self.serving().iter().map(|track| track.member.context_tokens).max();
        largest.unwrap_or(usize::MAX).min(self.context_tokens)
    }

    fn adapters(&self) -> Vec<AdapterName> {
        let adapters = self.catalog.current();
        let all = adapters.by_name.iter().filter(|(name, _)| !name.ends_with(LOADING_SUFFIX));
        all.map(|(name, it)| AdapterName { name: name.clone(), id: it.id(), pin: it.pin.clone() })
            .collect()
    }

    async fn generate(&self, generations: Vec<Generation>) -> Result<Vec<EventStream>, Failure> {
        let start = Instant::now();
        loop {
            self.admission.enter().await?;
            let prompts = generations.chunk_by(|a, b| a.prompt == b.prompt);
            match try_join_all(prompts.map(|choices| self.start(choices))).await {
                // A track was lost before the router knew, or an adapter is still loading.
                Err(Failure::Interrupted(_)) if !self.admission.has_stalled(start) => {
                    sleep(RESUME_PAUSE).await
                }
                started => {
                    return Ok(started?
                        .into_iter()
                        .flatten()
                        .map(RunningGeneration::events)
                        .collect());
                }
            }
        }
    }

    async fn stopped(&self) -> Failure {
        self.stop.cancelled().await;
        Failure::Unavailable("the router is stopping, and has reached its drain limit".into())
    }

    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure> {
        let mut start = Instant::now();
        loop {
            match self.start(std::slice::from_ref(&generation)).await {
                Ok(mut started) => return Ok(started.remove(0).settled().events()),
                // A full track is working through its queue.
                Err(Failure::Overloaded(_)) => start = Instant::now(),
                Err(failure) if self.admission.has_stalled(start) => {
                    let wait = self.admission.wait;
                    let cause = format!("lost a track, and none took over in {wait:?}: {failure}");
                    return Err(Failure::Unavailable(cause));
                }
                Err(_) => {}
            }
            sleep(RESUME_PAUSE).await;
        }
    }
}

//! The choice of a track group for each generation.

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
use trackyard_wire::generation::{Order, Report};

use crate::Served;
use crate::adapters::{Catalog, STAGED, group_holds};
use crate::admission::Admission;
use crate::affinity::head_starts;
use crate::balancer::{Balancer, Ticket};
use crate::running::{OUT_OF_TURN, Running, lost};

/// A track admits on its network thread, so this is generous.
const ADMISSION_LIMIT: Duration = Duration::from_secs(10);
/// Nothing announces that a track's queue has a place again.
const RESUME_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Tracks {
    catalog: Arc<Catalog>,
    /// An [`Order::Spell`].
    spell: Order,
    pub admission: Arc<Admission>,
    pub balancer: Arc<Balancer>,
    /// Cancelled at the router's drain limit.
    pub stop: CancellationToken,
    context_tokens: usize,
}

impl Tracks {
    pub fn new(
        catalog: Arc<Catalog>,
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

    /// Leaves the groups that can run it.
    fn keep_holders(&self, id: u32, tracks: &mut Vec<Arc<Peer>>) -> Result<(), Failure> {
        let (adapters, peers) = (self.catalog.current(), self.catalog.peers.peek());
        let found = adapters.by_name.iter().find(|(_, record)| record.id() == id);
        // One that was removed under a request has expert parts if any node says so.
        let is_spread = || peers.with_role(Role::Expert).any(|it| it.member.adapters.contains(&id));
        let has_experts = found.map_or_else(is_spread, |(_, record)| record.has_experts);
        if let Some(lack) = self.catalog.lack(id, has_experts) {
            return Err(Failure::Interrupted(match found {
                Some((name, _)) => format!("the adapter {name} is not ready: {lack}"),
                None => "the adapter has been removed".into(),
            }));
        }
        tracks.retain(|track| group_holds(&track.member, &peers, id));
        Ok(())
    }

    pub fn serving(&self) -> Vec<Arc<Peer>> {
        let (peers, cut_off) = (self.catalog.peers.peek(), self.admission.cut_off.borrow());
        peers.leads().filter(|lead| !cut_off.contains(&lead.member.id)).cloned().collect()
    }

    /// Starts the choices of one prompt.
    async fn start(&self, choices: &[Generation]) -> Result<Vec<Running>, Failure> {
        let mut tracks = self.serving();
        choices[0].adapter.map_or(Ok(()), |id| self.keep_holders(id, &mut tracks))?;
        let head_starts = head_starts(&tracks, &choices[0]).await;
        let tracks: Vec<_> = tracks.into_iter().zip(head_starts).collect();
        try_join_all(choices.iter().map(|choice| self.place(choice, tracks.clone()))).await
    }

    /// Tries each track that is large enough, until one admits the generation.
    async fn place(
        &self,
        generation: &Generation,
        tracks: Vec<(Arc<Peer>, f64)>,
    ) -> Result<Running, Failure> {
        let tokens = generation.tokens_so_far();
        let mut failure = Failure::Interrupted(format!("no track group holds {tokens} tokens"));
        for mut tracks in generation.fitting(tracks, |(track, _)| track.member.context_tokens) {
            while let Some((track, ticket)) = self.balancer.choose(&mut tracks) {
                failure = match self.admit(&track, generation.clone(), ticket).await {
                    Ok(running) => return Ok(running),
                    // That one track is full outweighs that another is lost: a place will come.
                    Err(Failure::Interrupted(_)) if matches!(failure, Failure::Overloaded(_)) => {
                        failure
                    }
                    Err(failure) => failure,
                };
            }
        }
        Err(failure)
    }

    /// Runs a generation on this track and on no other.
    pub async fn run_on(&self, track: &Peer, generation: Generation) -> Result<Running, Failure> {
        let running = self.admit(track, generation, self.balancer.ticket(&track.member.id)).await;
        running.map(Running::settled)
    }

    async fn admit(
        &self,
        track: &Peer,
        generation: Generation,
        ticket: Ticket,
    ) -> Result<Running, Failure> {
        match self.offer(track, Order::Generate(generation.into()), ticket).await? {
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
    ) -> Result<(Running, Report), Failure> {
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
                Ok((Running::new(id.clone(), channel, &order, ticket, admission, balancer), first))
            }
        }
    }

    /// For a proxy, which has to choose before it seals.
    pub fn list(&self) -> Vec<Track> {
        let describe = |Member { id, context_tokens, .. }: &Member| Track {
            id: id.clone(),
            context_tokens: self.context_tokens.min(*context_tokens),
            sequences: self.balancer.load_with_another(id) as usize - 1,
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

    /// The chunks just stop if the track is lost. Only the proxy can tell that from their end.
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
        let all = adapters.by_name.iter().filter(|(name, _)| !name.ends_with(STAGED));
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
                    return Ok(started?.into_iter().flatten().map(Running::events).collect());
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

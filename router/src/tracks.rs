//! The choice of a track group for each generation.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use trackyard_api::{AdapterName, Backend, EventStream};
use trackyard_cluster::{Member, Peer, Role};
use trackyard_seal::relay::{FILLER, FILLER_AFTER, Track};
use trackyard_wire::Channel;
use trackyard_wire::generation::{Event, Failure, Generation, Order, Report, Spellings};

use crate::Served;
use crate::adapters::{Catalog, STAGED, group_holds};
use crate::admission::Admission;
use crate::affinity::head_starts;

/// A track admits on its network thread, so this is generous.
const ADMISSION_LIMIT: Duration = Duration::from_secs(10);
/// Nothing announces that a track's queue has a place again.
const RESUME_PAUSE: Duration = Duration::from_millis(100);
const OUT_OF_TURN: &str = "it answered out of turn";

/// Held by each of this router's generations on a track, so that its count is the track's load.
type Ticket = Arc<()>;

pub(crate) struct Tracks {
    catalog: Arc<Catalog>,
    /// An [`Order::Spell`].
    spell: Order,
    pub admission: Arc<Admission>,
    context_tokens: usize,
    tickets: Mutex<HashMap<String, Ticket>>,
}

fn lost(track: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Interrupted(format!("lost {track}: {cause}"))
}

fn final_length(generation: &Generation) -> usize {
    generation.prompt.len() + generation.max_tokens as usize
}

impl Tracks {
    pub fn new(
        catalog: Arc<Catalog>,
        served: &Served,
        spellings: Spellings,
        admission: Arc<Admission>,
    ) -> Self {
        let spell = Order::Spell(spellings);
        let (context_tokens, tickets) = (served.context_tokens, Mutex::default());
        Self { catalog, spell, admission, context_tokens, tickets }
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

    fn serving(&self) -> Vec<Arc<Peer>> {
        let (peers, cut_off) = (self.catalog.peers.peek(), self.admission.cut_off.borrow());
        peers.leads().filter(|lead| !cut_off.contains(&lead.member.id)).cloned().collect()
    }

    /// Takes out of `tracks` the one with the fewest sequences beyond its head start.
    fn choose(&self, tracks: &mut Vec<(Arc<Peer>, f64)>) -> Option<(Arc<Peer>, Ticket)> {
        let mut tickets = self.tickets.lock();
        tickets.retain(|_, ticket| Arc::strong_count(ticket) > 1);
        let load = |index: &usize| {
            let (track, head_start) = &tracks[*index];
            tickets.get(&track.member.id).map_or(1, Arc::strong_count) as f64 - head_start
        };
        let best = (0..tracks.len()).min_by(|a, b| load(a).total_cmp(&load(b)))?;
        let (track, _) = tracks.swap_remove(best);
        let ticket = tickets.entry(track.member.id.clone()).or_default().clone();
        Some((track, ticket))
    }

    /// Starts the choices of one prompt, on tracks that are large enough.
    async fn start(&self, choices: &[Generation]) -> Result<Vec<EventStream>, Failure> {
        let mut tracks = self.serving();
        tracks.retain(|track| final_length(&choices[0]) <= track.member.context_tokens);
        choices[0].adapter.map_or(Ok(()), |id| self.keep_holders(id, &mut tracks))?;
        let head_starts = head_starts(&tracks, &choices[0]).await;
        let tracks: Vec<_> = tracks.into_iter().zip(head_starts).collect();
        try_join_all(choices.iter().map(|choice| self.place(choice, tracks.clone()))).await
    }

    /// Tries each track, until one admits the generation.
    async fn place(
        &self,
        generation: &Generation,
        mut tracks: Vec<(Arc<Peer>, f64)>,
    ) -> Result<EventStream, Failure> {
        let tokens = final_length(generation);
        let mut failure = Failure::Unavailable(format!("no track group holds {tokens} tokens"));
        while let Some((track, ticket)) = self.choose(&mut tracks) {
            let order = Order::Generate(generation.clone().into());
            failure = match self.offer(&track, order, ticket).await {
                Ok((running, Report::Admitted)) => return Ok(running.events()),
                Ok(_) => lost(&track.member.id, OUT_OF_TURN),
                Err(failure) => failure,
            };
        }
        Err(failure)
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
                let (admission, lead) = (self.admission.clone(), id.clone());
                let cut_off = async move { admission.until_cut_off(&lead).await }.boxed();
                Ok((Running { track: id.clone(), channel, cut_off, _ticket: ticket }, first))
            }
        }
    }

    /// For a proxy, which has to choose before it seals.
    pub fn list(&self) -> Vec<Track> {
        let (tracks, tickets) = (self.serving(), self.tickets.lock());
        let describe = |Member { id, context_tokens, .. }: &Member| Track {
            id: id.clone(),
            context_tokens: self.context_tokens.min(*context_tokens),
            sequences: tickets.get(id).map_or(1, Arc::strong_count) - 1,
        };
        tracks.iter().map(|track| describe(&track.member)).collect()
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
        let chosen = self.choose(&mut vec![(self.named(id)?, 0.0)]);
        let (track, ticket) = chosen.ok_or_else(|| lost(id, "it is gone"))?;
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

/// A generation on a track.
struct Running {
    track: String,
    channel: Channel<Order, Report>,
    cut_off: BoxFuture<'static, ()>,
    _ticket: Ticket,
}

impl Running {
    async fn next(&mut self) -> Result<Report, Failure> {
        tokio::select! {
            biased;
            report = self.channel.expect() => report.map_err(|cause| lost(&self.track, cause)),
            () = &mut self.cut_off => Err(lost(&self.track, "it does not reach all shards")),
        }
    }

    fn events(self) -> EventStream {
        let next = |running: Option<Self>| async {
            let mut running = running?;
            let event = match running.next().await {
                Ok(Report::Event(event)) => event,
                Ok(_) => Event::Failed(lost(&running.track, OUT_OF_TURN)),
                Err(failure) => Event::Failed(failure),
            };
            let goes_on = !matches!(event, Event::Finished(_) | Event::Failed(_));
            Some((event, goes_on.then_some(running)))
        };
        stream::unfold(Some(self), next).boxed()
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
        let deadline = Instant::now() + self.admission.wait;
        loop {
            self.admission.enter().await?;
            let prompts = generations.chunk_by(|a, b| a.prompt == b.prompt);
            match try_join_all(prompts.map(|choices| self.start(choices))).await {
                // The last track was lost before the router knew, or an adapter is still loading.
                Err(Failure::Interrupted(_)) if Instant::now() < deadline => {
                    sleep(RESUME_PAUSE).await
                }
                started => return Ok(started?.into_iter().flatten().collect()),
            }
        }
    }

    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure> {
        let deadline = Instant::now() + self.admission.wait;
        loop {
            match self.start(std::slice::from_ref(&generation)).await {
                Err(failure) if Instant::now() >= deadline => {
                    let cause = format!(
                        "lost a track, and none took over in {:?}: {failure}",
                        self.admission.wait
                    );
                    return Err(Failure::Unavailable(cause));
                }
                Err(_) => sleep(RESUME_PAUSE).await,
                Ok(mut events) => return Ok(events.remove(0)),
            }
        }
    }
}

//! The choice of a track group for each generation.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use trackyard_api::{AdapterName, Backend, EventStream};
use trackyard_cluster::{Peer, Role};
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

/// Held by each of this router's generations on a track, so that its count is the track's load.
type Ticket = Arc<()>;

pub(crate) struct Tracks {
    catalog: Arc<Catalog>,
    /// An [`Order::Spell`].
    spell: Order,
    admission: Arc<Admission>,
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
            let id = &track.member.id;
            let offer = offer(&track, generation, &self.spell);
            failure = match tokio::time::timeout(ADMISSION_LIMIT, offer).await {
                Ok(Ok((channel, Report::Admitted))) => {
                    let (admission, lead) = (self.admission.clone(), id.clone());
                    let cut_off = async move { admission.until_cut_off(&lead).await }.boxed();
                    return Ok(
                        Running { track: id.clone(), channel, cut_off, _ticket: ticket }.events()
                    );
                }
                Ok(Ok((_, Report::Event(Event::Failed(failure))))) => failure,
                Ok(Ok(_)) => lost(id, "it answered out of turn"),
                Ok(Err(cause)) => lost(id, cause),
                Err(cause) => lost(id, cause),
            };
        }
        Err(failure)
    }
}

async fn offer(
    track: &Peer,
    generation: &Generation,
    spell: &Order,
) -> trackyard_wire::Result<(Channel<Order, Report>, Report)> {
    let mut channel = track.link.generation().await?;
    channel.send(&Order::Generate(generation.clone().into())).await?;
    let mut answer = channel.expect().await?;
    if matches!(answer, Report::NeedsSpellings) {
        channel.send(spell).await?;
        answer = channel.expect().await?;
    }
    Ok((channel, answer))
}

/// A generation on a track.
struct Running {
    track: String,
    channel: Channel<Order, Report>,
    cut_off: BoxFuture<'static, ()>,
    _ticket: Ticket,
}

impl Running {
    async fn next(&mut self) -> Event {
        let cause = tokio::select! {
            biased;
            report = self.channel.expect() => match report {
                Ok(Report::Event(event)) => return event,
                Ok(_) => "it answered out of turn".into(),
                Err(cause) => cause.to_string(),
            },
            () = &mut self.cut_off => "it does not reach all shards".into(),
        };
        Event::Failed(lost(&self.track, cause))
    }

    fn events(self) -> EventStream {
        let next = |running: Option<Self>| async {
            let mut running = running?;
            let event = running.next().await;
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

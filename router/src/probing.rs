//! Asks the track groups for their speeds, and has an idle one measure its own.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use trackyard_cluster::Peer;
use trackyard_generation::{Generation, PrefixKey};
use trackyard_privacy::Privacy;
use trackyard_wire::control::within;

use crate::speeds::{Ratings, SPEED_LIFETIME};
use crate::tracks::Tracks;

const LOOK_PAUSE: Duration = Duration::from_secs(1);
/// The time limit on a lead's answer. A throttled lead answers late, and its answer is the one that
/// matters.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// Idle groups are probed only once others have had sequences for so many looks in a row.
const BUSY_LOOKS: u32 = 2;
/// The number of tokens in a probe's prompt, and in its answer.
const PROBE_TOKENS: u32 = 24;

async fn probe(tracks: Arc<Tracks>, lead: Arc<Peer>) {
    let generation = Generation {
        request_id: "speed-probe".into(),
        prompt: (0..PROBE_TOKENS).collect(),
        max_tokens: PROBE_TOKENS,
        cache_scope: PrefixKey::scope(&[&rand::random::<[u8; 32]>()]),
        ..Generation::default()
    };
    if let Ok(running) = tracks.run_on(&lead, generation).await {
        let _ = timeout(SPEED_LIFETIME, running.events().count()).await;
    }
}

fn log_changes(before: &Ratings, after: &Ratings) {
    for (id, rating) in &after.0 {
        if let Some((factor, _)) = rating.slow.filter(|_| before.slowness(id) == 1.0) {
            tracing::warn!("{id} is {factor:.0} times slower than another track group");
        }
    }
}

pub(crate) async fn keep_rating(tracks: Arc<Tracks>, privacy: Privacy) -> Infallible {
    // A probe is a plain generation, which private tracks refuse.
    let may_probe = !privacy.seals_requests();
    let (mut probes, mut busy_looks) = (HashMap::<String, (Instant, _)>::new(), 0_u32);
    loop {
        sleep(LOOK_PAUSE).await;
        let mut leads = tracks.serving();
        // While shards are missing, any group with work seems slow beside an idle one.
        if leads.len() < 2 || !tracks.admission.is_open() {
            leads.clear();
        }
        let loads = join_all(leads.iter().map(async |lead| {
            let load = lead.control.load(within(ANSWER_LIMIT)).await.ok()?;
            Some((lead.member.id.clone(), lead.member.context_tokens, load))
        }));
        let loads = loads.await.into_iter().flatten().collect();
        let before = tracks.balancer.ratings.borrow().clone();
        let ratings = before.next(loads, Instant::now());
        log_changes(&before, &ratings);

        let is_busy = ratings.0.values().any(|rating| rating.sequences > 0);
        busy_looks = if is_busy { busy_looks.saturating_add(1) } else { 0 };
        probes.retain(|_, (start, _)| start.elapsed() < SPEED_LIFETIME);
        for lead in leads.into_iter().filter(|_| may_probe && busy_looks >= BUSY_LOOKS) {
            let rating = ratings.0.get(&lead.member.id);
            if rating.is_some_and(|rating| rating.speed.is_none() && rating.sequences == 0) {
                probes.entry(lead.member.id.clone()).or_insert_with(|| {
                    let task = tokio::spawn(probe(tracks.clone(), lead));
                    (Instant::now(), AbortOnDropHandle::new(task))
                });
            }
        }
        tracks.balancer.ratings.send_replace(ratings);
    }
}

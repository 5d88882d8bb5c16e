//! A track that dispatches one layer after another, and checks what it counts.

use rand::Rng;
use rand::rngs::SmallRng;

use super::expert::Expert;
use super::setup::{EXPERTS, LAYERS, LEASE, Tally, time};
use crate::{Action, CallId, Failover, Gather, Holder, Replicas, ShardId};

const WAIT: u32 = LEASE;

struct PendingCall {
    call: CallId,
    node: usize,
    pairs: Vec<usize>,
    due: u32,
    cancelled: bool,
}

struct Layer {
    gather: Gather,
    shards: Vec<ShardId>,
    counts: Vec<u32>,
    pending_calls: Vec<PendingCall>,
    started_at: u32,
}

#[derive(Default)]
pub(super) struct Track {
    pub hot_expert: usize,
    failover: Failover,
    layer: Option<Layer>,
}

impl Track {
    fn next_layer(&self, now: u32, random: &mut SmallRng) -> Layer {
        let (layer, pairs) = (random.random_range(0..LAYERS), random.random_range(1..90));
        let mut pick = || match random.random_bool(0.3) {
            true => self.hot_expert,
            false => random.random_range(0..EXPERTS),
        };
        let shards: Vec<_> = (0..pairs).map(|_| ShardId::new(layer, pick())).collect();
        let (gather, counts) = (
            Gather::new((0..).map(|pair| pair / (1 + pairs % 3)).zip(shards.clone()), time(WAIT)),
            vec![0; pairs],
        );
        Layer { gather, shards, counts, pending_calls: Vec::new(), started_at: now }
    }

    pub fn tick(
        &mut self,
        experts: &mut [Expert],
        now: u32,
        random: &mut SmallRng,
        tally: &mut Tally,
    ) {
        let mut layer = self.layer.take().unwrap_or_else(|| self.next_layer(now, random));
        assert!(now < layer.started_at + 10 * WAIT, "a layer waits without bound");
        self.take_replies(&mut layer, experts, now, tally);
        if layer.gather.is_done() {
            assert!(layer.counts.iter().all(|&count| count == 1), "counted {:?}", layer.counts);
            tally.layers += 1;
            return;
        }

        let linked: Vec<_> =
            (0..experts.len()).filter(|&n| experts[n].answers_track(now)).collect();
        let reports = linked.iter().filter_map(|&node| experts[node].seen_by_track.latest.clone());
        let holders = reports.map(|r| Holder {
            adapters: Default::default(),
            id: r.id.into(),
            speed: 1.0,
            draining: r.draining,
            held: r.held,
        });
        let replicas = Replicas::new(holders.collect());
        let heard = |node: usize| experts[linked[node]].acknowledgements;
        layer.gather.tick(&mut self.failover, &replicas, heard, time(now));
        let Ok(actions) = layer.gather.poll(&mut self.failover, &replicas, heard, time(now)) else {
            assert!(now >= layer.started_at + WAIT, "a layer fails before its wait is over");
            tally.failed_layers += 1;
            return;
        };
        for action in actions {
            match action {
                Action::Send { call, node, pairs, .. } => {
                    let (node, live) =
                        (linked[node], layer.pending_calls.iter().filter(|f| !f.cancelled));
                    tally.races +=
                        live.filter(|pending| pending.pairs.contains(&pairs[0])).count() as u64;
                    let longest = if now < experts[node].slow_until { 25 } else { 2 };
                    let due = now + random.random_range(1..=longest);
                    layer.pending_calls.push(PendingCall {
                        call,
                        node,
                        pairs,
                        due,
                        cancelled: false,
                    });
                }
                // The reply comes all the same, as it may if it is already on its way.
                Action::Cancel(call) => {
                    layer
                        .pending_calls
                        .iter_mut()
                        .for_each(|pending| pending.cancelled |= pending.call == call);
                }
                Action::Probe(_) => {}
            }
        }
        self.layer = Some(layer);
    }

    fn take_replies(
        &mut self,
        layer: &mut Layer,
        experts: &mut [Expert],
        now: u32,
        tally: &mut Tally,
    ) {
        let has_ended = |pending: &mut PendingCall| {
            let expert = &experts[pending.node];
            !expert.answers_track(now) || (now >= pending.due && expert.hears_track(now))
        };
        for PendingCall { call, node, pairs, .. } in
            layer.pending_calls.extract_if(.., has_ended).collect::<Vec<_>>()
        {
            let (expert, shards) =
                (&mut experts[node], pairs.iter().map(|&pair| layer.shards[pair]));
            if !expert.hears_track(now) || !shards.clone().all(|id| expert.truth.held.contains(&id))
            {
                layer.gather.failed(call, time(now));
                continue;
            }
            shards.for_each(|id| *expert.usage.tokens.entry(id).or_default() += 30);
            match layer.gather.replied(call, time(0), time(1) / 100, &mut self.failover, time(now))
            {
                Some(_) => pairs.iter().for_each(|&pair| layer.counts[pair] += 1),
                None => tally.late_replies += 1,
            }
        }
    }
}

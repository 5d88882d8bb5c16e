//! Brings what the node holds in line with the placement.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use prometheus::IntGauge;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};
use trackyard_cluster::{Node, State, View};
use trackyard_kernels::Device;
use trackyard_placement::{Assignment, ShardId, ShardSet};

use crate::adapters::{Adapters, Stock};
use crate::supply::{OutOfReach, RETRY_PAUSE, Supply};
use crate::{Options, place_of};

/// A withdrawn shard is dropped once no track has used it for this long.
const QUIET: Duration = Duration::from_millis(500);
/// While there is work, the node looks at the placement and publishes its shards this often.
const ROUND: Duration = Duration::from_millis(200);
/// A shard that has been read so often without loading will not load from those sources.
const MAX_FUTILE_READS: u32 = 3;

pub(crate) struct Holdings<'a, D: Device> {
    node: &'a Node,
    supply: &'a Supply<D>,
    adapters: Adapters<'a, D>,
    /// Without a new assignment the last one stands: a missing record drops no shard.
    assignment: Option<Assignment>,
    /// Loaded and offered.
    held: ShardSet,
    /// Loaded but no longer offered: when to look again, and its token count until then.
    withdrawn: BTreeMap<ShardId, (Instant, Option<u64>)>,
    loading: ShardSet,
    /// Of all three.
    used_bytes: u64,
    /// Wanted shards that could not be had: when that was, and why.
    failed: BTreeMap<ShardId, (Instant, String)>,
    /// For each shard that is loading, [`Supply::moved_bytes`] when it began.
    began_at: BTreeMap<ShardId, u64>,
    /// For each of `failed`, the attempts that read something. An outage causes at most one.
    futile_reads: BTreeMap<ShardId, u32>,
    /// False while the node only reads what has failed again and again, which is no progress.
    is_advancing: Arc<AtomicBool>,
    held_gauge: IntGauge,
    bytes_gauge: IntGauge,
}

impl<'a, D: Device> Holdings<'a, D> {
    pub fn new(node: &'a Node, supply: &'a Supply<D>, options: &Options) -> Result<Self> {
        let held_gauge = node.metrics.gauge("shards_held", "Shards that this node offers")?;
        let bytes_gauge = node.metrics.gauge("shard_bytes", "Memory that loaded shards take")?;
        let (assignment, held, withdrawn, loading, used_bytes, failed) = Default::default();
        Ok(Self {
            node,
            supply,
            adapters: Adapters::new(node, supply, options)?,
            assignment,
            held,
            withdrawn,
            loading,
            used_bytes,
            failed,
            began_at: BTreeMap::new(),
            futile_reads: BTreeMap::new(),
            is_advancing: Arc::new(true.into()),
            held_gauge,
            bytes_gauge,
        })
    }

    pub async fn follow_placement(self) -> Result<()> {
        let (node, supply, is_advancing) = (self.node, self.supply, self.is_advancing.clone());
        let (mut bytes, mut steps) = (0, 0);
        let count = || {
            let moved = supply.moved_bytes();
            let has_read = std::mem::replace(&mut bytes, moved) != bytes;
            steps += u64::from(has_read && is_advancing.load(Relaxed));
            steps
        };
        tokio::select! {
            result = self.follow() => result,
            never = node.report_progress(count) => match never {},
        }
    }

    async fn follow(mut self) -> Result<()> {
        let (mut cluster, supply) = (self.node.cluster.clone(), self.supply);
        let (mut loads, mut tidied) = (FuturesUnordered::new(), None);
        loop {
            let view = cluster.view();
            self.obey(&view);
            let (own, round_end) = (self.node.member.borrow().clone(), Instant::now() + ROUND);
            let mut arrived = Vec::new();
            {
                let (used_bytes, assignment) = (self.used_bytes, self.assignment.as_ref());
                let stock = Stock { offered: &self.held, used_bytes, assignment };
                let parts = self.adapters.catch_up((&view, &own), stock, round_end);
                let mut parts = std::pin::pin!(parts);
                // A shard on its way may have the link to a peer that the parts wait for.
                loop {
                    tokio::select! {
                        biased;
                        result = &mut parts => break result?,
                        Some(load) = loads.next() => arrived.push(load),
                    }
                }
            }
            self.publish();
            if !arrived.is_empty() {
                arrived.into_iter().try_for_each(|(id, result)| self.note_load(id, result))?;
                continue;
            }
            self.drop_unused().await?;
            let mut queue = self.missing(&view);
            let is_settled = self.withdrawn.is_empty()
                && loads.is_empty()
                && self.has_all()
                && self.adapters.is_settled();
            if is_settled {
                self.adapters.rest();
                self.publish();
                // A node that drains leaves its cache for its next start.
                if !self.node.shutdown.is_cancelled()
                    && tidied.replace(self.held.clone()).as_ref() != Some(&self.held)
                {
                    supply.tidy(self.held.clone()).await?;
                }
            }
            if is_settled || self.assignment.is_none() {
                cluster.changed().await;
                continue;
            }
            let mut round = std::pin::pin!(sleep_until(round_end.max(Instant::now() + ROUND / 4)));
            loop {
                while loads.len() < supply.loads_at_once
                    && let Some(id) = self.reserve(&mut queue)
                {
                    loads.push(async move { (id, supply.load(id).await) });
                }
                tokio::select! {
                    Some((id, result)) = loads.next() => self.note_load(id, result)?,
                    () = &mut round => break,
                }
                if loads.is_empty() && self.has_all() {
                    break;
                }
            }
        }
    }

    fn has_all(&self) -> bool {
        self.assignment.as_ref().is_some_and(|a| a.planned.is_subset(&self.held))
    }

    fn obey(&mut self, view: &View) {
        if let Some(mut assignment) = view.placement.nodes.get(&self.node.id).cloned() {
            assignment.planned.retain(|id| self.supply.parcels.spec_of(*id).is_some());
            self.assignment = Some(assignment);
        }
        let Some(assignment) = &self.assignment else { return };
        self.failed.retain(|id, _| assignment.planned.contains(id));
        self.futile_reads.retain(|id, _| assignment.planned.contains(id));
        self.held
            .extend(self.withdrawn.extract_if(.., |id, _| assignment.wants(id)).map(|(id, _)| id));
        for id in self.held.extract_if(.., |id| !assignment.wants(id)) {
            let (layer, expert) = place_of(id);
            let tokens = self.supply.parcels.shards.tokens(layer, expert);
            self.withdrawn.insert(id, (Instant::now() + QUIET, tokens));
        }
    }

    async fn drop_unused(&mut self) -> Result<()> {
        let (now, shards, mut unused) =
            (Instant::now(), self.supply.parcels.shards.clone(), Vec::new());
        self.withdrawn.retain(|&id, (look_at, tokens)| {
            let (layer, expert) = place_of(id);
            if now < *look_at {
                return true;
            }
            let is_used = std::mem::replace(tokens, shards.tokens(layer, expert)) != *tokens;
            *look_at = now + QUIET;
            unused.extend((!is_used).then_some(id));
            is_used
        });
        if unused.is_empty() {
            return Ok(());
        }
        self.used_bytes -=
            unused.iter().map(|&id| self.supply.parcels.shard_bytes(id)).sum::<u64>();
        // Each waits for the call that is running its layer.
        let mut places = unused.into_iter().map(place_of);
        Ok(spawn_blocking(move || places.try_for_each(|(layer, e)| shards.unload(layer, e)))
            .await??)
    }

    /// What to load, the most urgent last: shards with the fewest copies on nodes that stay.
    fn missing(&self, view: &View) -> Vec<ShardId> {
        let Some(assignment) =
            self.assignment.as_ref().filter(|_| !self.node.shutdown.is_cancelled())
        else {
            return Vec::new();
        };
        let is_due =
            |id: &&ShardId| self.failed.get(id).is_none_or(|(at, _)| at.elapsed() >= RETRY_PAUSE);
        let missing =
            assignment.planned.difference(&self.held).filter(|id| !self.loading.contains(id));
        let mut missing: Vec<_> = missing.filter(is_due).copied().collect();
        missing.sort_by_cached_key(|id| {
            let serving = view.members.iter().filter(|member| member.state == State::Serving);
            let copies = serving.filter(|member| member.shards.contains(id)).count();
            std::cmp::Reverse((self.failed.contains_key(id), copies, *id))
        });
        missing
    }

    /// The next shard that there is room for.
    fn reserve(&mut self, queue: &mut Vec<ShardId>) -> Option<ShardId> {
        let room = self.adapters.shard_room().saturating_sub(self.used_bytes);
        let bytes = |id| self.supply.parcels.shard_bytes(id);
        let id = std::iter::from_fn(|| queue.pop()).find(|&id| bytes(id) <= room)?;
        self.used_bytes += bytes(id);
        self.loading.insert(id);
        self.began_at.insert(id, self.supply.moved_bytes());
        let is_promising = |id| self.futile_reads.get(id).is_none_or(|it| *it < MAX_FUTILE_READS);
        self.is_advancing.store(self.loading.iter().any(is_promising), Relaxed);
        Some(id)
    }

    fn note_load(&mut self, id: ShardId, result: Result<()>) -> Result<()> {
        self.loading.remove(&id);
        self.failed.remove(&id);
        let has_read = self.began_at.remove(&id) != Some(self.supply.moved_bytes());
        match result {
            Ok(()) => {
                self.held.insert(id);
                self.futile_reads.remove(&id);
                self.is_advancing.store(true, Relaxed);
            }
            Err(cause) if cause.is::<OutOfReach>() => {
                self.used_bytes -= self.supply.parcels.shard_bytes(id);
                *self.futile_reads.entry(id).or_default() += u32::from(has_read);
                self.failed.insert(id, (Instant::now(), cause.to_string()));
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn publish(&self) {
        self.held_gauge.set(self.held.len() as i64);
        self.bytes_gauge.set(self.used_bytes as i64);
        let trouble = self.failed.values().next().map(|(_, cause)| cause.clone());
        if !self.node.shutdown.is_cancelled() {
            self.node.readiness.set(match (&self.assignment, &trouble) {
                (None, _) => Some("the controller to reach it and give it shards".into()),
                (_, Some(cause)) => Some(format!("a peer or the checkpoint ({cause})")),
                // More shards do not make a ready node unready.
                _ if self.has_all() || self.node.readiness.waiting_for().is_none() => None,
                _ => Some("its shards to load".into()),
            });
        }
        let Some(Assignment { stamp, .. }) = self.assignment else { return };
        self.node.member.send_if_modified(|member| {
            let before = member.clone();
            (member.shards, member.stamp) = (self.held.clone(), stamp);
            if !member.shards.is_subset(&before.shards) {
                *member.progress.get_or_insert(0) += 1;
            }
            (member.cached, member.trouble) = (ShardSet::default(), trouble);
            self.adapters.describe(member);
            *member != before
        });
    }
}

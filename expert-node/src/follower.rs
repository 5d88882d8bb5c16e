//! Loads and drops shards as [`Holdings`] decides, and publishes what the node holds.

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
use trackyard_placement::ShardId;

use crate::Options;
use crate::adapters::{AdapterLoader, ShardInventory};
use crate::holdings::Holdings;
use crate::ids::layer_and_expert;
use crate::loader::{LOADS_AT_ONCE, ShardLoader, ShardUnavailable};

/// While there is work, the node looks at the placement and publishes its shards this often.
const ROUND: Duration = Duration::from_millis(200);

pub(crate) struct PlacementFollower<'a, D: Device> {
    node: &'a Node,
    loader: &'a ShardLoader<D>,
    adapters: AdapterLoader<'a, D>,
    holdings: Holdings,
    /// The origin of the times that `holdings` is given.
    start: Instant,
    /// A copy of [`Holdings::is_advancing`], for the future that reports progress.
    is_advancing: Arc<AtomicBool>,
    held_gauge: IntGauge,
    bytes_gauge: IntGauge,
}

/// Returns the number of tokens that have run through a loaded shard.
fn tokens<D: Device>(loader: &ShardLoader<D>, id: ShardId) -> Option<u64> {
    let (layer, expert) = layer_and_expert(id);
    loader.codec.shards.tokens(layer, expert)
}

impl<'a, D: Device> PlacementFollower<'a, D> {
    pub fn new(node: &'a Node, loader: &'a ShardLoader<D>, options: &Options) -> Result<Self> {
        let sizes = loader.codec.spec.shards().map(|(layer, expert, mlp)| {
            (ShardId::on_track(layer.track, layer.layer, expert), mlp.bytes())
        });
        Ok(Self {
            node,
            loader,
            adapters: AdapterLoader::new(node, loader, options)?,
            holdings: Holdings::new(sizes.collect()),
            start: Instant::now(),
            is_advancing: Arc::new(true.into()),
            held_gauge: node.metrics.gauge("shards_held", "Shards that this node offers")?,
            bytes_gauge: node.metrics.gauge("shard_bytes", "Memory that loaded shards take")?,
        })
    }

    /// Follows the placement, and tells the cluster while loading advances. Returns only errors.
    pub async fn run(self) -> Result<()> {
        let (node, loader, is_advancing) = (self.node, self.loader, self.is_advancing.clone());
        let (mut bytes, mut steps) = (0, 0);
        let count = || {
            let moved = loader.moved_bytes();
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
        let (mut cluster, loader) = (self.node.cluster.clone(), self.loader);
        let (mut loads, mut tidied) = (FuturesUnordered::new(), None);
        loop {
            let view = cluster.view();
            let assignment = view.placement.nodes.get(&self.node.id);
            self.holdings.obey(assignment, |id| tokens(loader, id), self.start.elapsed());
            let (own, round_end) = (self.node.member.borrow().clone(), Instant::now() + ROUND);
            let mut arrived = Vec::new();
            {
                let inventory = ShardInventory {
                    offered: self.holdings.offered(),
                    used_bytes: self.holdings.used_bytes(),
                    assignment: self.holdings.assignment(),
                };
                let parts = self.adapters.catch_up(&view, &own, inventory, round_end);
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
                arrived.into_iter().try_for_each(|(id, result)| self.end_load(id, result))?;
                continue;
            }
            self.drop_unused().await?;
            let mut queue = self.missing(&view);
            let is_settled = self.holdings.is_settled() && self.adapters.is_settled();
            if is_settled {
                self.adapters.release_idle();
                self.publish();
                let offered = self.holdings.offered().clone();
                // A node that drains leaves its cache for its next start.
                if !self.node.shutdown.is_cancelled()
                    && tidied.replace(offered.clone()).as_ref() != Some(&offered)
                {
                    loader.tidy(offered).await?;
                }
            }
            if is_settled || self.holdings.assignment().is_none() {
                cluster.changed().await;
                continue;
            }
            let mut round = std::pin::pin!(sleep_until(round_end.max(Instant::now() + ROUND / 4)));
            loop {
                while loads.len() < LOADS_AT_ONCE
                    && let Some(id) = self.begin_load(&mut queue)
                {
                    loads.push(async move { (id, loader.load(id).await) });
                }
                tokio::select! {
                    Some((id, result)) = loads.next() => self.end_load(id, result)?,
                    () = &mut round => break,
                }
                if loads.is_empty() && self.holdings.has_all() {
                    break;
                }
            }
        }
    }

    async fn drop_unused(&mut self) -> Result<()> {
        let unused = self.holdings.take_unused(|id| tokens(self.loader, id), self.start.elapsed());
        if unused.is_empty() {
            return Ok(());
        }
        let shards = self.loader.codec.shards.clone();
        // Each unload waits for the call that is running its layer.
        let unload = move || {
            unused
                .into_iter()
                .map(layer_and_expert)
                .try_for_each(|(layer, expert)| shards.unload(layer, expert))
        };
        Ok(spawn_blocking(unload).await??)
    }

    /// Returns the shards to load in this round. A node that drains loads none.
    fn missing(&self, view: &View) -> Vec<ShardId> {
        if self.node.shutdown.is_cancelled() {
            return Vec::new();
        }
        let copies = |id| {
            let serving = view.members.iter().filter(|member| member.state == State::Serving);
            serving.filter(|member| member.shards.contains(&id)).count()
        };
        self.holdings.missing(copies, self.start.elapsed())
    }

    fn begin_load(&mut self, queue: &mut Vec<ShardId>) -> Option<ShardId> {
        let id = self.holdings.begin_load(
            queue,
            self.adapters.shard_limit_bytes(),
            self.loader.moved_bytes(),
        )?;
        self.is_advancing.store(self.holdings.is_advancing(), Relaxed);
        Some(id)
    }

    fn end_load(&mut self, id: ShardId, result: Result<()>) -> Result<()> {
        match result {
            Ok(()) => self.holdings.loaded(id),
            Err(cause) if cause.is::<ShardUnavailable>() => {
                let moved_bytes = self.loader.moved_bytes();
                self.holdings.load_failed(id, cause.to_string(), moved_bytes, self.start.elapsed());
            }
            Err(cause) => return Err(cause),
        }
        self.is_advancing.store(self.holdings.is_advancing(), Relaxed);
        Ok(())
    }

    /// Shows the holdings in the metrics, the readiness and the node's record.
    fn publish(&self) {
        let Self { node, holdings, .. } = self;
        self.held_gauge.set(holdings.offered().len() as i64);
        self.bytes_gauge.set(holdings.used_bytes() as i64);
        if !node.shutdown.is_cancelled() {
            let was_ready = node.readiness.waiting_for().is_none();
            node.readiness.set(holdings.waiting_for(was_ready));
        }
        let Some(assignment) = holdings.assignment() else { return };
        node.member.send_if_modified(|member| {
            let before = member.clone();
            (member.shards, member.stamp) = (holdings.offered().clone(), assignment.stamp);
            if !member.shards.is_subset(&before.shards) {
                *member.progress.get_or_insert(0) += 1;
            }
            member
                .cached
                .retain(|id| assignment.planned.contains(id) && !member.shards.contains(id));
            member.trouble = holdings.trouble().map(String::from);
            self.adapters.describe(member);
            *member != before
        });
    }
}

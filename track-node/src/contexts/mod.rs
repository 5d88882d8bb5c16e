//! Lets a conversation's pages outlive the track that computed them.
//!
//! A page is named by the tokens before it, and is the same on every track of one class. So one
//! mechanism, in `copy.rs`, serves every case: a target takes what it lacks of a prefix from the
//! sources that have it. A page that is missing or damaged is computed again.
//!
//! | Case | Target | Source | File |
//! | --- | --- | --- | --- |
//! | A sequence arrives | The engine | The disk and other tracks | `fetch.rs` |
//! | A sequence runs, or its track drains | Another track, and the disk | The engine | `backup.rs` |

mod backup;
mod context;
mod copy;
mod disk;
mod fetch;
mod folder;
mod memory;
mod peer;
mod places;
mod replica;
mod serve;
mod store;

use std::sync::{Arc, Once};

use anyhow::{Context as _, Result, ensure};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Node, Peers};
use trackyard_engine::{MemoryPlan, PrefixIndex};
use trackyard_generation::PrefixKey;
use trackyard_wire::Channel;
use trackyard_wire::pages::Message;

use self::backup::Backup;
pub(crate) use self::context::Context;
use self::fetch::Fetcher;
use self::folder::Folder;
use self::memory::EngineCache;
pub(crate) use self::places::ContextMetrics;
use self::places::Places;
use self::replica::Budget;
use self::store::Target;
use crate::compute::Work;
use crate::options::{ContextOptions, PrefixSharing};
use crate::speedometer::Speedometer;

/// What moving contexts needs of a lead's engine.
pub(crate) struct EngineParts<'a> {
    pub plan: &'a MemoryPlan,
    pub index: PrefixIndex,
    pub work: mpsc::UnboundedSender<Work>,
    pub speedometer: Speedometer,
    /// The digest of the weights on this node.
    pub weights: [u8; 32],
}

pub(crate) struct Contexts {
    places: Places,
    fetcher: Fetcher,
    copies_ahead: bool,
    copies_budget: Budget,
    disk_budget: Budget,
    disk_warning: Once,
}

impl Contexts {
    pub async fn new(
        node: &Node,
        peers: Peers,
        engine: EngineParts<'_>,
        options: &ContextOptions,
    ) -> Result<Self> {
        let EngineParts { plan, index, work, speedometer, weights } = engine;
        // A private track keeps no prefixes, so it copies and stores none.
        let kept_pages = plan.kept_prefix_pages();
        let mut folder = None;
        if let Some(root) = options.folder.clone() {
            ensure!(
                kept_pages > 0,
                "--prefix-dir needs a --prefix-cache that holds at least a page"
            );
            let used =
                node.metrics.gauge("prefix_dir_bytes", "Disk space that --prefix-dir takes")?;
            let (limit, name) = (options.folder_bytes, format!("--prefix-dir {}", root.display()));
            folder = Some(Arc::new(
                spawn_blocking(move || Folder::open(&root, limit, used)).await?.context(name)?,
            ));
        }
        let groups = 0..plan.sizes.demand.group_count();
        let sizes = groups
            .filter(|&it| plan.sizes.demand.keeps_all(it))
            .map(|it| plan.sizes.group_page_bytes(it));
        let page_bytes =
            sizes.map(|it| Folder::file_bytes(it * plan.rank.nodes as u64)).sum::<u64>().max(1);
        let disk_pages = folder.as_ref().map_or(0, |it| it.limit_bytes / page_bytes) as usize;
        let places = Places {
            node: node.clone(),
            cache: EngineCache::new(index, plan.sizes.clone(), work).into(),
            folder,
            peers: (kept_pages > 0 && options.sharing != PrefixSharing::Never).then_some(peers),
            weights,
            kept_pages,
            group_nodes: plan.rank.nodes,
            speedometer,
            metrics: ContextMetrics::new(&node.metrics)?,
        };
        Ok(Self {
            places,
            fetcher: Fetcher::default(),
            copies_ahead: options.sharing == PrefixSharing::Ahead,
            copies_budget: Budget::new(kept_pages),
            disk_budget: Budget::new(disk_pages),
            disk_warning: Once::new(),
        })
    }

    pub fn metrics(&self) -> &ContextMetrics {
        &self.places.metrics
    }

    /// Returns whether any page can come from another place or go to one.
    pub fn is_on(&self) -> bool {
        self.places.peers.is_some() || self.places.folder.is_some()
    }

    /// Returns for each key whether this track has that page of the first cache group, which is
    /// enough to choose a track by.
    pub fn held(&self, keys: impl Iterator<Item = PrefixKey>) -> Vec<bool> {
        let (memory, disk) = (self.places.memory(), self.places.disk());
        keys.map(|key| memory.has((0, key)) || disk.as_ref().is_some_and(|it| it.has((0, key))))
            .collect()
    }

    /// Brings in the pages of a sequence that is about to run, where that saves time.
    pub async fn fetch(&self, context: &Context) {
        self.fetcher.fetch(&self.places, context).await;
    }

    /// Returns the work that copies a sequence until it has ended. It cancels `hand_over` when the
    /// sequence should go on at another track.
    pub fn back_up(
        self: Arc<Self>,
        context: &Context,
        hand_over: CancellationToken,
    ) -> impl Future<Output = ()> + use<> {
        let (for_disk, for_peer, adapter) = (context.cursor(), context.cursor(), context.adapter);
        let hand_over = (!context.is_scored).then_some(hand_over);
        async move {
            let Self { places, copies_ahead, .. } = &*self;
            let to_disk = async {
                if places.folder.is_some()
                    && let Err(cause) =
                        backup::to_disk(places, self.disk_budget.clone(), for_disk).await
                {
                    self.disk_warning
                        .call_once(|| tracing::warn!("cannot write to --prefix-dir: {cause}"));
                }
            };
            let backup = Backup { places, adapter, copies_ahead: *copies_ahead, hand_over };
            tokio::join!(to_disk, backup.run(for_peer));
        }
    }

    /// Answers another lead.
    pub async fn serve(&self, channel: Channel<Message, Message>) {
        if self.places.peers.is_some() {
            let (budget, peer) = (self.copies_budget.clone(), self.places.stream(channel));
            if let Err(cause) = serve::serve(&self.places, budget, peer).await {
                tracing::debug!("a copy of pages has ended: {cause}");
            }
        }
    }
}

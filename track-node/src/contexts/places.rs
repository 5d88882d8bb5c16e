//! The places in which a lead can find pages: its engine, its disk and the other track groups.

use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;
use prometheus::IntCounter;
use trackyard_cluster::{Node, Peer, Peers, Role, State};
use trackyard_metrics::Metrics;
use trackyard_wire::Channel;
use trackyard_wire::SECOND_VERSION;
use trackyard_wire::pages::Message;

use super::disk::Disk;
use super::folder::Folder;
use super::memory::{EngineCache, Memory};
use super::peer::PeerStream;
use super::store::{Class, Source};
use crate::speedometer::Speedometer;

/// A shorter prefix is computed about as soon as it is copied.
pub(super) const LEAST_PAGES: usize = 16;

#[derive(Clone)]
pub(crate) struct ContextMetrics {
    pub fetched_tokens: IntCounter,
    pub copied_tokens: IntCounter,
    pub damaged_pages: IntCounter,
    pub hand_overs: IntCounter,
}

impl ContextMetrics {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        Ok(Self {
            fetched_tokens: metrics.counter(
                "fetched_tokens_total",
                "Tokens whose pages came from a track or the disk",
            )?,
            copied_tokens: metrics
                .counter("copied_tokens_total", "Tokens of other tracks' sequences copied here")?,
            damaged_pages: metrics
                .counter("damaged_pages_total", "Pages that did not match their digest")?,
            hand_overs: metrics
                .counter("hand_overs_total", "Sequences handed to another track in a drain")?,
        })
    }
}

pub(super) struct Places {
    pub node: Node,
    pub cache: Arc<EngineCache>,
    pub folder: Option<Arc<Folder>>,
    /// The other track nodes, unless pages may not travel.
    pub peers: Option<Peers>,
    /// The digest of the weights on this node.
    pub weights: [u8; 32],
    /// The number of pages in the longest prefix that the engine keeps.
    pub kept_pages: usize,
    pub group_nodes: usize,
    pub speedometer: Speedometer,
    pub metrics: ContextMetrics,
}

impl Places {
    /// The numerics classes of the followers and the expert nodes count too. They may change while
    /// this track runs.
    fn class(&self) -> Class {
        let (own, view) = (self.node.member.borrow(), self.node.cluster.peek());
        let experts =
            view.members.iter().find(|it| it.role == Role::Expert && it.model == own.model);
        let mut hasher = blake3::Hasher::new_derive_key("trackyard page class 1");
        let member = |id: &String| view.members.iter().find(|it| it.id == *id);
        let followers = own.group.iter().filter(|id| **id != own.id).filter_map(member);
        let parts = [&own.model, &own.numerics, experts.map_or(&own.numerics, |it| &it.numerics)];
        for part in parts.into_iter().chain(followers.map(|it| &it.numerics)) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
        }
        Class(hasher.update(&self.weights).finalize().into())
    }

    pub fn memory(&self) -> Memory {
        Memory { cache: self.cache.clone(), class: self.class() }
    }

    pub fn disk(&self) -> Option<Disk> {
        Some(Disk {
            folder: self.folder.clone()?,
            class: self.class(),
            groups: self.cache.sizes.demand.group_count(),
            damaged_pages: self.metrics.damaged_pages.clone(),
        })
    }

    pub fn stream(&self, channel: Channel<Message, Message>) -> PeerStream {
        let sizes = &self.cache.sizes;
        let largest = (0..sizes.demand.group_count()).map(|it| sizes.group_page_bytes(it)).max();
        PeerStream {
            channel,
            class: self.class(),
            // No follower's part is larger than the lead's, and each comes with its length.
            most_page_bytes: (largest.unwrap_or(0) + size_of::<u32>() as u64)
                * self.group_nodes as u64,
            damaged_pages: self.metrics.damaged_pages.clone(),
        }
    }

    pub async fn open(&self, lead: &Peer) -> Result<PeerStream> {
        Ok(self.stream(lead.link.pages().await?))
    }

    /// Returns the leads that can copy pages now. Those of groups that drain count unless `are_staying`.
    pub fn leads(&self, are_staying: bool) -> Vec<Arc<Peer>> {
        let Some(table) = self.peers.as_ref().map(Peers::peek) else { return Vec::new() };
        let all: Vec<_> = match are_staying {
            true => table.leads().collect(),
            false => table.live.values().filter(|peer| !peer.member.group.is_empty()).collect(),
        };
        all.into_iter()
            .filter(|lead| {
                lead.link.version() >= Some(SECOND_VERSION) && lead.member.trouble.is_none()
            })
            .cloned()
            .collect()
    }

    /// Returns the sources beside the engine, with the nearest first.
    pub async fn sources(&self) -> Vec<Box<dyn Source>> {
        let mut leads = self.leads(false);
        // A track that drains may exit in the middle of a copy.
        leads.sort_by_key(|lead| lead.member.state == State::Draining);
        let streams = join_all(leads.iter().map(|lead| self.open(lead))).await;
        let streams = streams.into_iter().flatten().map(|it| Box::new(it) as Box<dyn Source>);
        self.disk().map(|it| Box::new(it) as Box<dyn Source>).into_iter().chain(streams).collect()
    }
}

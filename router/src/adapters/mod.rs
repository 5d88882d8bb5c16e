//! The cluster's adapters: their record, and whether the nodes hold them.

pub(crate) mod admin;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use trackyard_api::ModelNames;
use trackyard_cluster::{AdapterRecord, Adapters, Cluster, Member, PeerTable, Peers, Role, View};

use crate::Served;

pub const MAX_ADAPTERS: usize = 64;
const MAX_NAME_BYTES: usize = 128;
/// The end of the name of an adapter that is being added. No other name has a space.
pub(crate) const LOADING_SUFFIX: &str = " (loading)";
const WRITE_LIMIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Checks a folder or a hub id against the model.
pub type FindAdapter =
    Box<dyn Fn(String) -> BoxFuture<'static, Result<AdapterRecord>> + Send + Sync>;
type ByName = BTreeMap<String, AdapterRecord>;

pub struct AdapterOptions {
    /// The adapters to add at the start, with their names.
    pub initial: Vec<(String, AdapterRecord)>,
    pub find: FindAdapter,
    /// The key for the admin routes. Without one, they refuse every request.
    pub admin_key: Option<String>,
}

pub fn check_adapter_name(name: &str, names: &ModelNames) -> Result<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
    ensure!(
        is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
        "an adapter's name takes 1 to {MAX_NAME_BYTES} letters, digits, -, _, ., : and /"
    );
    names.check_adapter(name).map_err(anyhow::Error::msg)
}

fn insert(all: &mut ByName, name: &str, record: &AdapterRecord) -> Result<()> {
    let twin = all.iter().find(|(_, other)| other.id() == record.id() && other.pin != record.pin);
    ensure!(twin.is_none(), "the id of {name} is taken by chance; save it again with any change");
    all.insert(name.into(), record.clone());
    let names: BTreeSet<_> = all.keys().map(|name| name.trim_end_matches(LOADING_SUFFIX)).collect();
    ensure!(names.len() <= MAX_ADAPTERS, "a cluster takes {MAX_ADAPTERS} adapters");
    Ok(())
}

/// Returns whether all members of this lead's group have the adapter.
pub(crate) fn group_holds(lead: &Member, peers: &PeerTable, id: u32) -> bool {
    lead.group
        .iter()
        .all(|it| peers.live.get(it).is_some_and(|it| it.member.adapters.contains(&id)))
}

pub(crate) struct AdapterCatalog {
    pub cluster: Cluster,
    pub peers: Peers,
    served: Arc<Served>,
    /// The last record that this router has seen, which stands while etcd has none.
    last_seen: Mutex<Arc<Adapters>>,
}

impl AdapterCatalog {
    pub fn new(cluster: Cluster, peers: Peers, served: Arc<Served>) -> Self {
        let none = Adapters { model: served.record.pin.clone(), by_name: ByName::new() };
        Self { cluster, peers, served, last_seen: Mutex::new(none.into()) }
    }

    fn in_view(&self, view: &View) -> Arc<Adapters> {
        let mut last_seen = self.last_seen.lock();
        if let Some(found) = view.adapters.as_ref().filter(|it| it.model == last_seen.model) {
            *last_seen = found.clone();
        }
        last_seen.clone()
    }

    pub fn current(&self) -> Arc<Adapters> {
        self.in_view(&self.cluster.peek())
    }

    /// Edits the record, and returns once this router sees the change.
    async fn change(&self, edit: impl Fn(&mut ByName) -> Result<()>) -> Result<()> {
        let mut cluster = self.cluster.clone();
        let write = async {
            loop {
                let view = cluster.view();
                let mut adapters = Adapters::clone(&self.in_view(&view));
                edit(&mut adapters.by_name)?;
                if view.adapters.as_deref() == Some(&adapters) {
                    return Ok(());
                }
                if view.outage.is_none()
                    && cluster.write_adapters(&adapters, &view).await.is_ok_and(|it| it)
                {
                    while cluster.view().adapters == view.adapters {
                        cluster.changed().await;
                    }
                    return Ok(());
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        tokio::time::timeout(WRITE_LIMIT, write).await.context("etcd does not take the change")?
    }

    pub async fn add_all(&self, added: &[(String, AdapterRecord)]) -> Result<()> {
        if added.is_empty() {
            return Ok(());
        }
        self.change(|all| added.iter().try_for_each(|(name, it)| insert(all, name, it))).await
    }

    /// Puts the record back if etcd has lost it.
    pub async fn keep_published(&self) {
        let view = self.cluster.peek();
        let adapters = self.in_view(&view);
        if view.adapters.is_none() && view.outage.is_none() && !adapters.by_name.is_empty() {
            // The next change of any record brings another try.
            let _ = self.cluster.write_adapters(&adapters, &view).await;
        }
    }

    /// Returns why some node cannot load the adapter.
    fn trouble(&self, id: u32) -> Option<String> {
        self.peers.peek().live.values().find_map(|peer| {
            let (_, cause) = peer.member.adapter_troubles.iter().find(|it| it.0 == id)?;
            Some(format!("{} cannot load it: {cause}", peer.member.id))
        })
    }

    /// Returns what keeps requests for the adapter from running, beyond what the model itself
    /// lacks.
    pub fn waiting_for(&self, id: u32, has_experts: bool) -> Option<String> {
        let peers = self.peers.peek();
        let has_group = peers.leads().any(|lead| group_holds(&lead.member, &peers, id));
        let experts = || peers.with_role(Role::Expert).map(|peer| &peer.member);
        let has_parts = !has_experts || experts().all(|it| it.adapters.contains(&id)) || {
            let with = self.served.copies(experts().filter(|it| it.adapters.contains(&id)));
            experts().flat_map(|it| it.shards.iter()).all(|shard| with.get(shard) != Some(&0))
        };
        (!has_group || !has_parts)
            .then(|| self.trouble(id).unwrap_or_else(|| "the nodes have not loaded it yet".into()))
    }
}

//! Links to the other nodes.
//!
//! A peer is live while it answers, not while it has a record: etcd only says whom to call.
//! From then on the peer itself says what it holds and whether it drains.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use trackyard_wire::control::{ControlClient, RECORD_WAIT, within};
use trackyard_wire::{Endpoint, Link};

use crate::backoff::Backoff;
use crate::starts::StartupWatch;
use crate::updates::changed;
use crate::{Member, Node, Role, State, records};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// A node that answers, with the link to it.
#[derive(Clone)]
pub struct Peer {
    /// The peer's latest record.
    pub member: Member,
    pub link: Link,
    pub control: ControlClient,
}

/// The state of all links at one moment, by node id.
#[derive(Clone, Default)]
pub struct PeerTable {
    pub live: BTreeMap<String, Arc<Peer>>,
    /// Members that do not answer, with the reason.
    pub unreachable: BTreeMap<String, String>,
}

impl PeerTable {
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Arc<Peer>> {
        self.live.values().filter(move |peer| peer.member.role == role)
    }

    /// Returns the leads of the track groups that take requests: all their members answer, and none
    /// drains.
    pub fn leads(&self) -> impl Iterator<Item = &Arc<Peer>> {
        let serves =
            |id: &String| self.live.get(id).is_some_and(|p| p.member.state == State::Serving);
        self.live
            .values()
            .filter(move |p| !p.member.group.is_empty() && p.member.group.iter().all(serves))
    }
}

type Table = watch::Sender<Arc<PeerTable>>;

/// A handle on the task that keeps the links. The task ends with the last handle.
#[derive(Clone)]
pub struct Peers {
    table: watch::Receiver<Arc<PeerTable>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Peers {
    /// Keeps a link to every node with one of `roles` that serves the same model as `node`.
    pub fn new(node: &Node, roles: &'static [Role]) -> Self {
        let (sender, table) = watch::channel(Arc::default());
        let task = tokio::spawn(discover(node.clone(), roles, sender));
        Self { table, _task: Arc::new(AbortOnDropHandle::new(task)) }
    }

    /// Returns the latest table, and marks it as seen for [`Peers::changed`].
    pub fn table(&mut self) -> Arc<PeerTable> {
        self.table.borrow_and_update().clone()
    }

    /// Returns the latest table without marking it as seen.
    pub fn peek(&self) -> Arc<PeerTable> {
        self.table.borrow().clone()
    }

    /// Completes when there is a table that this handle has not seen.
    pub async fn changed(&mut self) {
        changed(&mut self.table).await;
    }
}

async fn discover(node: Node, roles: &[Role], table: Table) {
    let (mut cluster, model) = (node.cluster.clone(), node.member.borrow().model.clone());
    let mut tasks: HashMap<String, AbortOnDropHandle<()>> = HashMap::new();
    let mut starts = StartupWatch::default();
    loop {
        tasks.retain(|_, task| !task.is_finished());
        let view = cluster.view();
        let awaited = view.members.iter().filter(|m| m.model == model && roles.contains(&m.role));
        if starts.advance(awaited) {
            node.loading.note_advance();
        }
        for member in &view.members {
            let serves = member.state != State::Starting && member.model == model;
            if roles.contains(&member.role)
                && serves
                && member.id != node.id
                && view.refusal(member).is_none()
            {
                tasks.entry(member.id.clone()).or_insert_with(|| {
                    let task = keep_linked(node.clone(), member.id.clone(), table.clone());
                    AbortOnDropHandle::new(tokio::spawn(task))
                });
            }
        }
        cluster.changed().await;
    }
}

impl Peer {
    /// Connects to a member and checks who answers, since a record can outlive its node and another
    /// node can take the port.
    pub async fn connect(endpoint: &Endpoint, member: &Member) -> Result<Self> {
        let link = tokio::time::timeout(CONNECT_LIMIT, endpoint.connect(&member.address)).await??;
        let mut peer = Self { member: member.clone(), control: link.control().await?, link };
        peer.update(CONNECT_LIMIT).await?;
        Ok(peer)
    }

    /// Waits for the peer's next record, and returns whether it differs from the last.
    async fn update(&mut self, limit: Duration) -> Result<bool> {
        // A server that refuses our certificate says so only after our side of the handshake.
        let record = tokio::select! {
            biased;
            cause = self.link.closed() => return Err(cause.into()),
            record = self.control.record(within(limit)) => record?,
        };
        let (found, member): (Member, _) = (records::decode(record.as_bytes())?, &self.member);
        ensure!(found.id == member.id, "{} answers there", found.id);
        let is_allowed = found.is_plain_expert() || self.link.has_all_roles();
        ensure!(is_allowed && found.role == member.role, "its certificate does not allow its role");
        ensure!(found.model == member.model, "it has loaded {}", found.model);
        ensure!(found.numerics == member.numerics, "its numerics class is {}", found.numerics);
        Ok(std::mem::replace(&mut self.member, found) != self.member)
    }
}

/// Keeps one peer's entry in the table up to date, until it has neither a link nor a record.
async fn keep_linked(node: Node, id: String, table: Table) {
    let (mut cluster, role) = (node.cluster.clone(), node.member.borrow().role);
    let set = |peer: Option<Peer>, trouble: Option<String>| {
        match peer.as_ref().filter(|peer| (role, peer.member.role) != (Role::Router, Role::Expert))
        {
            Some(peer) => node.token_links.lock().insert(id.clone(), peer.link.clone()),
            None => node.token_links.lock().remove(&id),
        };
        table.send_modify(|table| {
            let table = Arc::make_mut(table);
            table.live.remove(&id);
            table.live.extend(peer.map(|peer| (id.clone(), Arc::new(peer))));
            table.unreachable.remove(&id);
            table.unreachable.extend(trouble.map(|trouble| (id.clone(), trouble)));
        });
    };
    let mut backoff = Backoff::default();
    while let Some(member) = cluster.view().member(&id).cloned() {
        let follow = async {
            let mut peer = Peer::connect(&node.endpoint, &member).await?;
            backoff = Backoff::default();
            let link = peer.link.clone();
            let mut removal = std::pin::pin!(node.endpoint.until_removed(&link));
            loop {
                set(Some(peer.clone()), None);
                let progress = peer.member.progress;
                while !tokio::select! {
                    cause = &mut removal => return Err(cause.into()),
                    has_changed = peer.update(2 * RECORD_WAIT) => has_changed?,
                } {}
                if peer.member.progress != progress {
                    node.loading.note_advance();
                }
            }
        };
        let Err(trouble): Result<Infallible> = follow.await;
        let trouble = trouble.to_string();
        if table.borrow().unreachable.get(&id) != Some(&trouble) {
            let was_leaving =
                table.borrow().live.get(&id).is_some_and(|p| p.member.state == State::Draining);
            if !was_leaving {
                tracing::warn!("no link to {id} at {}: {trouble}", member.address);
            }
            set(None, Some(trouble));
        }
        backoff.wait().await;
    }
    set(None, None);
}

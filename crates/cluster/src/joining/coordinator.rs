//! Admits machines to the cluster of `serve`, and shares its records with them.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io::Write as _;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use trackyard_service::{host_name, own_addresses};
use trackyard_wire::joining::{Caller, Enrolment, JoinedLink, Listener, Refusal, Request, Update};
use trackyard_wire::{Channel, Credentials, KeyId};

use super::writes::{Leases, Writer};
use super::{Roster, Token, files};
use crate::store::Memory;
use crate::updates::changed;
use crate::{Cluster, LEASE};

/// The pause between looks at the roster, which `trackyard machines` changes.
const ROSTER_PAUSE: Duration = Duration::from_millis(500);
/// A host with many bridges would otherwise make a token of several lines.
const MAX_ADDRESSES: usize = 8;
/// A longer file is no token, and is not read.
const MAX_TOKEN_BYTES: u64 = 4096;

pub struct Invitation {
    /// The folder of the [`Roster`].
    pub folder: PathBuf,
    /// The file that gets the token. `None` prints it.
    pub token_file: Option<PathBuf>,
    pub listen: SocketAddr,
    /// The hosts that the token names, instead of this machine's own addresses and name.
    pub advertise: Vec<String>,
}

pub struct Coordinator {
    pub cluster: Cluster,
    /// The credentials of this process's nodes.
    pub credentials: Credentials,
    invitation: Invitation,
    listener: Listener,
    /// A machine that UDP does not get through for connects here, and so learns the cause.
    probes: TcpListener,
    store: Arc<Memory>,
    leases: Mutex<Leases>,
    token: Mutex<Token>,
    removed: watch::Sender<BTreeSet<KeyId>>,
    known_machines: usize,
}

fn addresses(advertise: &[String], bound: SocketAddr) -> Vec<String> {
    let with_port = |host: &String| {
        let (host, port) = crate::node::split_host(host);
        format!("{host}:{}", port.unwrap_or(bound.port()))
    };
    if !advertise.is_empty() {
        return advertise.iter().map(with_port).collect();
    }
    if !bound.ip().is_unspecified() {
        return vec![bound.to_string()];
    }
    let mut own = own_addresses();
    own.retain(|it| it.is_ipv4() || bound.is_ipv6());
    own.sort_by_key(IpAddr::is_ipv6);
    own.truncate(MAX_ADDRESSES);
    own.extend(own.is_empty().then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
    // The name still leads here when DHCP has changed the addresses.
    own.iter().map(IpAddr::to_string).chain([host_name()]).map(|it| with_port(&it)).collect()
}

/// Fails if the file has anything but an earlier token, so that a slip destroys nothing.
fn check_replaceable(path: &Path) -> Result<()> {
    let Ok(found) = path.metadata() else { return Ok(()) };
    let is_token =
        || std::fs::read_to_string(path).is_ok_and(|it| it.is_empty() || Token::is_meant(&it));
    ensure!(
        found.is_file() && found.len() <= MAX_TOKEN_BYTES && is_token(),
        "--invite {} exists and holds no token, so it is left alone",
        path.display()
    );
    Ok(())
}

impl Coordinator {
    /// Reads or creates the roster, listens, and writes the token.
    pub async fn open(invitation: Invitation) -> Result<Arc<Self>> {
        invitation.token_file.as_deref().map(check_replaceable).transpose()?;
        let roster = Roster::read_or_create(&invitation.folder)?;
        let listener = Listener::bind(invitation.listen, &roster.authority)?;
        let bound = listener.address()?;
        let probes = TcpListener::bind(bound).await;
        let probes = probes.with_context(|| format!("cannot listen on TCP {bound}"))?;
        let token = Token {
            addresses: addresses(&invitation.advertise, bound),
            fingerprint: roster.authority.fingerprint()?,
            secret: roster.secret,
        };
        tracing::info!("other machines can join at UDP {}", token.addresses.join(", "));
        let removed = watch::Sender::new(roster.removed());
        let (cluster, store) = Cluster::with_memory(removed.subscribe());
        let coordinator = Self {
            cluster,
            credentials: roster.authority.credentials()?,
            invitation,
            listener,
            probes,
            store,
            leases: Mutex::default(),
            token: Mutex::new(token),
            removed,
            known_machines: roster.machines().filter(|(_, it)| !it.is_removed).count(),
        };
        coordinator.write_token()?;
        Ok(Arc::new(coordinator))
    }

    fn write_token(&self) -> Result<()> {
        let line = self.token.lock().reveal() + "\n";
        let Some(path) = &self.invitation.token_file else {
            return Ok(std::io::stdout().write_all(line.as_bytes())?);
        };
        files::write_text(path, &line)?;
        tracing::info!("the token for `trackyard join` is in {}", path.display());
        Ok(())
    }

    /// Waits a little for the machines that have joined before. They still hold their shards, and a
    /// plan without them would move those.
    pub async fn wait_for_known_machines(&self) {
        let mut cluster = self.cluster.clone();
        let returning = async {
            while self.leases.lock().count() < self.known_machines {
                cluster.changed().await;
            }
        };
        let _ = timeout(LEASE, returning).await;
    }

    /// Serves the machines for as long as `work` runs.
    pub async fn run<T>(self: &Arc<Self>, work: impl Future<Output = Result<T>>) -> Result<T> {
        let this = self.clone();
        let result = tokio::select! {
            biased;
            result = work => result,
            () = self.listener.serve(move |caller| this.clone().answer(caller)) => {
                Err(anyhow::anyhow!("the coordinator's socket has closed"))
            }
            never = self.follow_roster() => match never {},
            never = self.answer_probes() => match never {},
        };
        self.listener.close().await;
        result
    }

    async fn answer_probes(&self) -> Infallible {
        loop {
            if self.probes.accept().await.is_err() {
                sleep(ROSTER_PAUSE).await;
            }
        }
    }

    async fn follow_roster(&self) -> Infallible {
        let mut is_troubled = false;
        loop {
            sleep(ROSTER_PAUSE).await;
            let followed = self.read_roster().await;
            if let (Err(cause), false) = (&followed, is_troubled) {
                tracing::warn!("{cause:#}");
            }
            is_troubled = followed.is_err();
        }
    }

    async fn read_roster(&self) -> Result<()> {
        let folder = self.invitation.folder.clone();
        let roster = spawn_blocking(move || Roster::read(&folder)).await??;
        let removed = roster.removed();
        if *self.removed.borrow() != removed {
            self.removed.send_replace(removed);
        }
        let before = std::mem::replace(&mut self.token.lock().secret, roster.secret);
        if before == roster.secret { Ok(()) } else { self.write_token() }
    }

    async fn answer(self: Arc<Self>, mut caller: Caller) -> trackyard_wire::Result<()> {
        let address = caller.address();
        let refusal = match (caller.enrolment.take(), caller.key.clone()) {
            (Some(enrolment), _) => match self.enrol(enrolment, address).await {
                Ok(Some(certificates)) => return caller.certify(certificates).await,
                Ok(None) => Refusal::WrongToken,
                Err(cause) => Refusal::Failed(format!("{cause:#}")),
            },
            (None, Some(key)) if self.removed.borrow().contains(&key) => Refusal::Removed,
            (None, Some(machine)) => {
                let writer = Writer { machine, session: rand::random() };
                let served = self.serve(caller.welcome().await?, &writer).await;
                self.store.change(|contents| self.leases.lock().end(contents, &writer));
                return served;
            }
            (None, None) => Refusal::WrongToken,
        };
        tracing::warn!("the machine at {address} is told: {refusal}");
        caller.refuse(refusal).await
    }

    /// Returns `None` for a wrong secret. The roster on disk decides, so that a replaced token ends
    /// at once.
    async fn enrol(&self, enrolment: Enrolment, address: IpAddr) -> Result<Option<[String; 2]>> {
        let folder = self.invitation.folder.clone();
        let enrol = move || {
            if !Roster::read(&folder)?.is_secret(&enrolment.secret) {
                return Ok(None);
            }
            let (name, certificates) = Roster::change(&folder, |it| it.enrol(&enrolment, address))?;
            tracing::info!("{name} has joined from {address}");
            Ok(Some(certificates))
        };
        spawn_blocking(enrol).await?
    }

    async fn serve(
        self: &Arc<Self>,
        link: JoinedLink,
        writer: &Writer,
    ) -> trackyard_wire::Result<()> {
        let requests = async {
            let mut _sender = None;
            loop {
                match link.accept().await? {
                    Request::Records(channel) => {
                        let sending = tokio::spawn(self.clone().send_records(channel));
                        _sender = Some(AbortOnDropHandle::new(sending));
                    }
                    Request::Write(mut channel) => {
                        // A write that the machine has given up on leaves its session open.
                        let Ok(write) = channel.expect().await else { continue };
                        let written =
                            self.store.change(|it| self.leases.lock().write(it, writer, write));
                        let _ = channel.send(&written.map_err(|cause| cause.to_string())).await;
                    }
                }
            }
        };
        let mut removed = self.removed.subscribe();
        let removal = async { drop(removed.wait_for(|keys| keys.contains(&writer.machine)).await) };
        tokio::select! {
            result = requests => result,
            () = removal => Ok(()),
        }
    }

    /// Sends whatever differs from what the machine has, so a slow machine needs no queue.
    async fn send_records(
        self: Arc<Self>,
        mut channel: Channel<Update, ()>,
    ) -> trackyard_wire::Result<()> {
        let (mut cluster, mut removed) = (self.cluster.clone(), self.removed.subscribe());
        let mut sent = HashMap::<String, i64>::new();
        loop {
            cluster.view();
            let removed_machines = removed.borrow_and_update().clone();
            let (deleted, mut written) = {
                let keys = &self.store.contents.lock().keys;
                let deleted = sent.extract_if(|key, _| !keys.contains_key(key)).map(|(key, _)| key);
                let deleted = deleted.collect();
                let new = keys.iter().filter(|(key, it)| sent.get(*key) != Some(&it.modified));
                (deleted, Vec::from_iter(new.map(|(key, it)| (key.clone(), it.clone()))))
            };
            written.sort_by_key(|(_, it)| it.modified);
            sent.extend(written.iter().map(|(key, it)| (key.clone(), it.modified)));
            channel.send(&Update { deleted, written, removed_machines }).await?;
            tokio::select! { () = cluster.changed() => {}, () = changed(&mut removed) => {} }
        }
    }
}

//! A connection, and the kinds of stream on it.

use std::time::Duration;

use bytes::Bytes;
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;
use trackyard_generation::PrefixKey;

use crate::attestation::{self, Attestor, Challenge, InboundLink, Proof};
use crate::control::{self, ControlClient};
use crate::dispatch::{Call, Packing, Reply};
use crate::generation::{Order, Report};
use crate::group::Message;
use crate::limits::MAX_FRAME_BYTES;
use crate::transfer::{Piece, Request};
use crate::{Channel, Error, LinkReport, Result, SECOND_VERSION, pages, rights, survey, version};

const CONTROL: u8 = 0;
const DISPATCH: u8 = 1;
const GENERATION: u8 = 2;
const GROUP: u8 = 3;
const TRANSFER: u8 = 4;
const SURVEY: u8 = 5;
const LOOKUP: u8 = 6;
const EVIDENCE: u8 = 7;
const PAGES: u8 = 8;
const SEED: u8 = 9;
/// The kinds that an expert node opens.
const EXPERTS_KINDS: [u8; 4] = [CONTROL, TRANSFER, SURVEY, SEED];

/// A bound on the bytes of orders that are being sent. Each choice of a request has a frame of its
/// own with all the request's tiles. This keeps them from being in memory all at once.
static ORDER_BYTES: Semaphore = Semaphore::const_new(MAX_FRAME_BYTES);

/// A stream that a peer opened.
pub enum Stream {
    Control(control::Server),
    /// Calls, with the tightest packing of sums that the track reads.
    Dispatch(Channel<Reply, Call>, Packing),
    Generation(Channel<Report, Order>),
    Group(Channel<Message, Message>),
    Transfer(Channel<Piece, Request>),
    /// Requests for shards from this node's copy of the checkpoint.
    Seed(Channel<Piece, Request>),
    /// For each key, whether the track holds that block of a prefix.
    Lookup(Channel<Vec<bool>, Vec<PrefixKey>>),
    Pages(Channel<pages::Message, pages::Message>),
}

impl Stream {
    /// Reads a new stream's kind. Returns `None` for the kinds that concern no role, which are
    /// answered here.
    pub(crate) async fn accept(
        inbound: &InboundLink,
        send: SendStream,
        mut receive: RecvStream,
    ) -> Result<Option<Self>> {
        let kind = receive.read_u8().await?;
        if !inbound.has_all_roles && !EXPERTS_KINDS.contains(&kind) {
            return Err(Error::Tls("its certificate allows only the expert role".into()));
        }
        if ![CONTROL, GENERATION, SURVEY, EVIDENCE].contains(&kind) {
            inbound.check()?;
        }
        Ok(Some(match kind {
            CONTROL => Self::Control(control::Server { send, receive }),
            DISPATCH => {
                let reads_bits = version::agreed(&inbound.connection) >= Some(SECOND_VERSION);
                let packing = if reads_bits { Packing::Bits } else { Packing::Bytes };
                Self::Dispatch(Channel::new(send, receive), packing)
            }
            SEED => Self::Seed(Channel::new(send, receive)),
            GENERATION => Self::Generation(Channel::new(send, receive)),
            GROUP => Self::Group(Channel::new(send, receive)),
            TRANSFER => Self::Transfer(Channel::new(send, receive)),
            LOOKUP => Self::Lookup(Channel::new(send, receive)),
            PAGES => Self::Pages(Channel::new(send, receive)),
            SURVEY => {
                return survey::answer(&inbound.connection, Channel::new(send, receive))
                    .await
                    .map(|()| None);
            }
            EVIDENCE => return inbound.answer(Channel::new(send, receive)).await.map(|()| None),
            kind => return Err(Error::Malformed(format!("unknown kind of stream {kind}"))),
        }))
    }
}

/// A link's counters since it was made. Bytes are those of UDP payloads.
pub struct LinkCounts {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub lost_packets: u64,
    pub round_trip: Duration,
}

/// A connection that this node made.
#[derive(Clone)]
pub struct Link(pub(crate) Connection);

impl Link {
    pub(crate) async fn open(&self, kind: u8) -> Result<(SendStream, RecvStream)> {
        let (mut send, receive) = self.0.open_bi().await.map_err(Error::link)?;
        send.write_all(&[kind]).await.map_err(Error::link)?;
        Ok((send, receive))
    }

    pub async fn control(&self) -> Result<ControlClient> {
        let (send, receive) = self.open(CONTROL).await?;
        Ok(control::client(send, receive))
    }

    pub async fn dispatch(&self) -> Result<Channel<Call, Reply>> {
        self.open(DISPATCH).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn generation(&self) -> Result<Channel<Order, Report>> {
        let (send, receive) = self.open(GENERATION).await?;
        Ok(Channel::new(send, receive).sharing(&ORDER_BYTES))
    }

    pub async fn group(&self) -> Result<Channel<Message, Message>> {
        self.open(GROUP).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn transfer(&self) -> Result<Channel<Request, Piece>> {
        self.open(TRANSFER).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn seed(&self) -> Result<Channel<Request, Piece>> {
        self.open(SEED).await.map(|(send, receive)| Channel::new(send, receive))
    }

    /// Returns whether the peer's certificate allows more than the expert role.
    pub fn has_all_roles(&self) -> bool {
        rights::has_all_roles(&self.0)
    }

    pub async fn lookup(&self) -> Result<Channel<Vec<PrefixKey>, Vec<bool>>> {
        self.open(LOOKUP).await.map(|(send, receive)| Channel::new(send, receive))
    }

    /// The link must have at least [`SECOND_VERSION`].
    pub async fn pages(&self) -> Result<Channel<pages::Message, pages::Message>> {
        self.open(PAGES).await.map(|(send, receive)| Channel::new(send, receive))
    }

    /// Exchanges evidence with the peer of a new link, and checks the peer's.
    pub(crate) async fn attest(&self, attestor: &dyn Attestor) -> Result<()> {
        let nonce = attestation::link_nonce(&self.0)?;
        let evidence = attestor.evidence(nonce).await.map_err(Error::Unattested)?;
        let theirs = self.challenge(Challenge { nonce, evidence }).await?;
        attestation::verify(attestor, &self.0, &theirs)
    }

    async fn challenge(&self, challenge: Challenge) -> Result<Bytes> {
        let (send, receive) = self.open(EVIDENCE).await?;
        let mut channel = Channel::<Challenge, Proof>::new(send, receive);
        channel.send(&challenge).await?;
        channel.expect().await?.map_err(Error::Unattested)
    }

    /// Asks the peer for its evidence on behalf of a third party, whose nonce this is.
    pub async fn evidence(&self, nonce: [u8; 32]) -> Result<Bytes> {
        self.challenge(Challenge { nonce, evidence: None }).await
    }

    /// Measures the link by filling it for half a second. The link must be new.
    pub async fn survey(&self) -> Result<LinkReport> {
        let (send, receive) = self.open(SURVEY).await?;
        survey::run(&self.0, Channel::new(send, receive)).await
    }

    /// Returns the version of the protocol that the two nodes have agreed on.
    pub fn version(&self) -> Option<u16> {
        version::agreed(&self.0)
    }

    pub fn counts(&self) -> LinkCounts {
        let stats = self.0.stats();
        LinkCounts {
            sent_bytes: stats.udp_tx.bytes,
            received_bytes: stats.udp_rx.bytes,
            sent_packets: stats.path.sent_packets,
            lost_packets: stats.path.lost_packets,
            round_trip: stats.path.rtt,
        }
    }

    /// Sends a packet that the peer's network thread acknowledges, however busy the peer is.
    pub fn probe(&self) {
        // A link that is gone shows in its streams.
        let _ = self.0.send_datagram(Bytes::from_static(&[0]));
    }

    /// Returns a count that grows as long as packets get through both ways.
    pub fn acknowledgements(&self) -> u64 {
        self.0.stats().frame_rx.acks
    }

    /// Completes with the reason once the link is gone.
    pub async fn closed(&self) -> Error {
        Error::link(self.0.closed().await)
    }

    /// Returns a number that tells this link from an earlier one to the same node.
    pub fn id(&self) -> usize {
        self.0.stable_id()
    }
}

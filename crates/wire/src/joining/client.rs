//! A machine's end of the joining protocol.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{Connection, ConnectionError, TransportErrorCode};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::version::TLS13;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, PeerIncompatible, RootCertStore,
    SignatureScheme,
};
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::authority::cannot_make;
use super::{
    Answer, Enrolment, Fingerprint, GREETING_BYTES, GREETING_LIMIT, Hello, PROTOCOL, PublicKey,
    RECORDS, Refusal, SURVEY, Secret, Update, WRITE, Write, transport,
};
use crate::delegation::{NODE_NAME, handshake_signatures};
use crate::frame::{parse, serialize};
use crate::tls::invalid;
use crate::version::{NONE_IN_COMMON, VERSIONS, Versions};
use crate::{Channel, Credentials, Link, LinkReport, socket, survey};

/// TLS's alert `unknown_ca`.
const UNKNOWN_CA: u8 = 48;
/// Packets are resent ever more seldom, so a new try finds a returning coordinator sooner.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(2);

/// Why a machine cannot join.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0} is not a name that this machine can resolve")]
    UnknownName(String),
    #[error("there is no route to {0}")]
    NoRoute(SocketAddr),
    #[error("{0} does not answer: its machine is off, or a firewall drops the packets")]
    Silent(SocketAddr),
    #[error("no `trackyard serve --invite` listens at {0}, or a firewall rejects the packets")]
    NotListening(SocketAddr),
    #[error("{0} belongs to another cluster: its CA is not the one that the token names")]
    OtherCluster(SocketAddr),
    #[error("UDP is blocked: {0} answers TCP, but not UDP; open that port in the firewalls")]
    UdpBlocked(SocketAddr),
    #[error("{0}")]
    Link(#[from] crate::Error),
    #[error("{0} refuses: {1}")]
    Refused(SocketAddr, Refusal),
}

impl Failure {
    /// Returns a number that is higher for a failure that says more.
    fn weight(&self) -> u8 {
        // Every machine with Docker has the same address on its bridge, so a token may name this one.
        let is_own = |address: &SocketAddr| UdpSocket::bind((address.ip(), 0)).is_ok();
        match self {
            Self::UnknownName(_) => 0,
            Self::NotListening(address) if is_own(address) => 1,
            Self::NoRoute(_) => 2,
            Self::Silent(_) => 3,
            Self::NotListening(_) => 4,
            Self::OtherCluster(_) => 5,
            Self::UdpBlocked(_) => 6,
            Self::Link(_) => 7,
            Self::Refused(..) => 8,
        }
    }
}

/// Accepts a server whose certificate allows every role, from the CA with this fingerprint.
#[derive(Debug)]
struct Pinned {
    fingerprint: Fingerprint,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        first: &CertificateDer,
        rest: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = rest.iter().find(|it| Sha256::digest(it)[..] == self.fingerprint);
        let (mut roots, first) = (RootCertStore::empty(), ParsedCertificate::try_from(first)?);
        roots.add(ca.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        verify_server_cert_signed_by_trust_anchor(&first, &roots, &[], now, self.algorithms.all)?;
        verify_server_name(&first, name).map(|()| ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

fn client_config(
    fingerprint: Fingerprint,
    credentials: Option<&Credentials>,
) -> crate::Result<quinn::ClientConfig> {
    let identity = credentials.map(Credentials::identity).transpose()?;
    let build = || {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned { fingerprint, algorithms }));
        let mut tls = match identity {
            Some((chain, key)) => tls.with_client_auth_cert(chain, key)?,
            None => tls.with_no_client_auth(),
        };
        tls.alpn_protocols = vec![PROTOCOL.into()];
        Ok(QuicClientConfig::try_from(tls)?)
    };
    let tls = build().map_err(|cause: Box<dyn std::error::Error>| invalid("TLS", cause))?;
    let mut config = quinn::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport());
    Ok(config)
}

/// Finds out why UDP gets no answer. The coordinator accepts TCP on its port for this alone.
async fn explain_silence(address: SocketAddr) -> Failure {
    // A neighbour that does not exist is given up after three seconds.
    match timeout(GREETING_LIMIT, TcpStream::connect(address)).await {
        Ok(Ok(_)) => Failure::UdpBlocked(address),
        Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused => {
            Failure::NotListening(address)
        }
        Ok(Err(_)) => Failure::NoRoute(address),
        Err(_) => Failure::Silent(address),
    }
}

async fn handshake(
    address: SocketAddr,
    config: &quinn::ClientConfig,
) -> Result<Connection, Failure> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let endpoint =
        socket::plain_endpoint((any, 0).into(), None).map_err(|_| Failure::NoRoute(address))?;
    let connecting = endpoint.connect_with(config.clone(), address, NODE_NAME);
    let mut connecting = connecting.map_err(|_| Failure::NoRoute(address))?;
    let outcome = match timeout(HANDSHAKE_LIMIT, &mut connecting).await {
        Ok(outcome) => outcome,
        // The coordinator may have started just now, and so answer the next packet.
        Err(_) => match explain_silence(address).await {
            blocked @ Failure::UdpBlocked(_) => {
                timeout(HANDSHAKE_LIMIT, connecting).await.map_err(|_| blocked)?
            }
            failure => return Err(failure),
        },
    };
    outcome.map_err(|cause| match cause {
        ConnectionError::TransportError(error)
            if error.code == TransportErrorCode::crypto(UNKNOWN_CA) =>
        {
            Failure::OtherCluster(address)
        }
        ConnectionError::ConnectionClosed(close)
            if close.error_code == TransportErrorCode::crypto(NONE_IN_COMMON) =>
        {
            Failure::Refused(address, Refusal::OtherVersion("or is no coordinator".into()))
        }
        cause => crate::Error::link(cause).into(),
    })
}

/// Tries all addresses at once. Returns the first connection, or the failure that says most.
async fn connect(
    addresses: &[String],
    config: &quinn::ClientConfig,
) -> Result<Connection, Failure> {
    let attempt = async |name: &String| {
        let found = timeout(HANDSHAKE_LIMIT, tokio::net::lookup_host(name)).await;
        // IPv4 comes first, since a coordinator that takes IPv6 takes both.
        let address = found.ok().and_then(|found| found.ok()?.min());
        handshake(address.ok_or_else(|| Failure::UnknownName(name.clone()))?, config).await
    };
    let mut attempts = FuturesUnordered::new();
    for name in addresses {
        attempts.push(attempt(name));
    }
    let mut worst = Failure::UnknownName(addresses.join(", "));
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(connection) => return Ok(connection),
            Err(failure) => worst = std::cmp::max_by_key(worst, failure, Failure::weight),
        }
    }
    Err(worst)
}

async fn greet(
    connection: &Connection,
    versions: Versions,
    enrolment: Option<Enrolment>,
) -> Result<Answer, Failure> {
    let hello = serialize(&Hello { versions: versions.into_inner(), enrolment })?;
    let exchange = async {
        let (mut send, mut receive) = connection.open_bi().await.map_err(crate::Error::link)?;
        send.write_all(&hello).await.map_err(crate::Error::link)?;
        send.finish().map_err(crate::Error::link)?;
        parse(&receive.read_to_end(GREETING_BYTES).await.map_err(crate::Error::link)?)
    };
    match timeout(GREETING_LIMIT, exchange).await.map_err(crate::Error::link)?? {
        Answer::Refused(refusal) => Err(Failure::Refused(connection.remote_address(), refusal)),
        answer => Ok(answer),
    }
}

fn out_of_turn() -> Failure {
    crate::Error::Malformed("an answer out of turn".into()).into()
}

/// Gets a certificate for a new key. The secret is sent only once the coordinator has proved itself.
pub async fn enrol(
    addresses: &[String],
    fingerprint: Fingerprint,
    secret: Secret,
    name: &str,
) -> Result<Credentials, Failure> {
    let connection = connect(addresses, &client_config(fingerprint, None)?).await?;
    let own = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(cannot_make)?;
    let enrolment =
        Enrolment { secret, name: name.into(), key: PublicKey(own.public_key_raw().into()) };
    let Answer::Certified([ca, certificate]) =
        greet(&connection, VERSIONS, Some(enrolment)).await?
    else {
        return Err(out_of_turn());
    };
    Ok(Credentials::from_pems([ca, certificate, own.serialize_pem()])?)
}

/// A joined machine's link to its coordinator.
#[derive(Clone)]
pub struct Session {
    link: Link,
    /// The address at which the coordinator sees this machine.
    pub own_address: IpAddr,
}

impl Session {
    pub async fn open(
        addresses: &[String],
        fingerprint: Fingerprint,
        credentials: &Credentials,
    ) -> Result<Self, Failure> {
        Self::speaking(VERSIONS, addresses, fingerprint, credentials).await
    }

    pub(super) async fn speaking(
        versions: Versions,
        addresses: &[String],
        fingerprint: Fingerprint,
        credentials: &Credentials,
    ) -> Result<Self, Failure> {
        let connection =
            connect(addresses, &client_config(fingerprint, Some(credentials))?).await?;
        let Answer::Welcome(own_address) = greet(&connection, versions, None).await? else {
            return Err(out_of_turn());
        };
        Ok(Self { link: Link(connection), own_address })
    }

    pub fn coordinator(&self) -> SocketAddr {
        self.link.0.remote_address()
    }

    /// Opens the stream on which the store's contents arrive, and then its changes.
    pub async fn records(&self) -> crate::Result<Channel<(), Update>> {
        self.link.open(RECORDS).await.map(|(send, receive)| Channel::new(send, receive))
    }

    /// Returns whether the guards held.
    pub async fn write(&self, write: &Write) -> crate::Result<bool> {
        let (send, receive) = self.link.open(WRITE).await?;
        let mut channel = Channel::<Write, Result<bool, String>>::new(send, receive);
        channel.send(write).await?;
        channel.expect().await?.map_err(crate::Error::Link)
    }

    /// Measures the link by filling it for half a second.
    pub async fn survey(&self) -> crate::Result<LinkReport> {
        let (send, receive) = self.link.open(SURVEY).await?;
        survey::run(&self.link.0, Channel::new(send, receive)).await
    }

    /// Ends the session, upon which the coordinator deletes this machine's records.
    pub fn close(&self) {
        self.link.0.close(0_u8.into(), b"the machine has left");
    }
}

//! The coordinator's end of the joining protocol.

use std::net::SocketAddr;
use std::sync::Arc;

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, SendStream};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{
    Answer, Authority, Enrolment, GREETING_BYTES, GREETING_LIMIT, Hello, PROTOCOL, RECORDS,
    Refusal, SURVEY, Update, WRITE, Write, transport,
};
use crate::frame::{parse, serialize};
use crate::rights::key_id;
use crate::tls::{invalid, peer_key};
use crate::version::VERSIONS;
use crate::{Channel, Error, KeyId, Result, socket, survey};

/// The most callers that are served before they have shown who they are.
const MAX_STRANGERS: usize = 32;

/// The coordinator's UDP socket.
pub struct Listener(quinn::Endpoint);

/// A machine that has said hello, and waits for the answer.
pub struct Caller {
    connection: Connection,
    reply: SendStream,
    /// The key of its certificate, if it has one from this cluster's CA.
    pub key: Option<KeyId>,
    pub enrolment: Option<Enrolment>,
}

/// The link of a machine whose session is open.
pub struct JoinedLink(Connection);

/// A stream that a joined machine has opened.
pub enum Request {
    Records(Channel<Update, ()>),
    Write(Channel<std::result::Result<bool, String>, Write>),
}

fn server_config(authority: &Authority) -> Result<quinn::ServerConfig> {
    let credentials = authority.credentials()?;
    let (roots, (mut chain, key)) = (credentials.roots()?, credentials.identity()?);
    // A new machine knows the CA only by its fingerprint.
    chain.push(authority.der()?);
    let build = || {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
        let mut tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(clients.allow_unauthenticated().build()?)
            .with_single_cert(chain, key)?;
        tls.alpn_protocols = vec![PROTOCOL.into()];
        Ok(QuicServerConfig::try_from(tls)?)
    };
    let tls = build().map_err(|cause: Box<dyn std::error::Error>| invalid("the CA", cause))?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(tls));
    config.transport_config(transport());
    Ok(config)
}

/// Reads a caller's hello. Returns `None` if it has been refused for its version.
async fn greet(incoming: quinn::Incoming) -> Result<Option<Caller>> {
    let connection = incoming.await.map_err(Error::link)?;
    let (reply, mut receive) = connection.accept_bi().await.map_err(Error::link)?;
    let hello = receive.read_to_end(GREETING_BYTES).await.map_err(Error::link)?;
    let Hello { versions: (oldest, newest), enrolment } = parse(&hello)?;
    let key = peer_key(&connection).ok().map(|key| key_id(&key));
    let caller = Caller { connection, reply, key, enrolment };
    if oldest <= *VERSIONS.end() && *VERSIONS.start() <= newest {
        return Ok(Some(caller));
    }
    caller.refuse(Refusal::OtherVersion(env!("CARGO_PKG_VERSION").into())).await.map(|()| None)
}

impl Listener {
    pub fn bind(address: SocketAddr, authority: &Authority) -> Result<Self> {
        let config = server_config(authority)?;
        let bound = socket::plain_endpoint(address, Some(config));
        bound.map(Self).map_err(|cause| Error::Bind { address, cause })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    /// Runs `serve` in a task of its own for every machine that says hello.
    pub async fn serve<F>(&self, serve: impl Fn(Caller) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send,
    {
        let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
        while let Some(incoming) = self.0.accept().await {
            // A retry costs no state, and keeps forged addresses from taking the places.
            if !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let Ok(place) = strangers.clone().try_acquire_owned() else { continue };
            let (serve, peer) = (serve.clone(), incoming.remote_address());
            tokio::spawn(async move {
                let served = async move {
                    let greeted = timeout(GREETING_LIMIT, greet(incoming)).await;
                    let Some(caller) = greeted.map_err(Error::link)?? else { return Ok(()) };
                    let _place = caller.key.is_none().then_some(place);
                    serve(caller).await
                };
                if let Err(cause) = served.await {
                    tracing::debug!("lost the machine at {peer}: {cause}");
                }
            });
        }
    }

    /// Closes all links and tells the machines, so that they need not wait for the idle limit.
    pub async fn close(&self) {
        crate::endpoint::close(&self.0).await;
    }
}

impl Caller {
    pub fn address(&self) -> std::net::IpAddr {
        self.connection.remote_address().ip().to_canonical()
    }

    async fn answer(mut self, answer: Answer) -> Result<Connection> {
        self.reply.write_all(&serialize(&answer)?).await.map_err(Error::link)?;
        self.reply.finish().map_err(Error::link)?;
        // Dropping the connection would discard an answer that has not arrived.
        let _ = timeout(GREETING_LIMIT, self.reply.stopped()).await;
        Ok(self.connection)
    }

    pub async fn refuse(self, refusal: Refusal) -> Result<()> {
        self.answer(Answer::Refused(refusal)).await.map(drop)
    }

    /// Sends what [`Authority::certify_expert`] has returned.
    pub async fn certify(self, certificates: [String; 2]) -> Result<()> {
        self.answer(Answer::Certified(certificates)).await.map(drop)
    }

    pub async fn welcome(self) -> Result<JoinedLink> {
        let address = self.address();
        self.answer(Answer::Welcome(address)).await.map(JoinedLink)
    }
}

impl JoinedLink {
    /// Returns the machine's next request. Surveys of the link are answered here.
    pub async fn accept(&self) -> Result<Request> {
        loop {
            let (send, mut receive) = self.0.accept_bi().await.map_err(Error::link)?;
            match receive.read_u8().await? {
                RECORDS => return Ok(Request::Records(Channel::new(send, receive))),
                WRITE => return Ok(Request::Write(Channel::new(send, receive))),
                SURVEY => {
                    let link = self.0.clone();
                    let channel = Channel::new(send, receive);
                    tokio::spawn(async move { survey::answer(&link, channel).await });
                }
                kind => return Err(Error::Malformed(format!("unknown kind of stream {kind}"))),
            }
        }
    }
}

impl Drop for JoinedLink {
    fn drop(&mut self) {
        self.0.close(0_u8.into(), b"the session is over");
    }
}

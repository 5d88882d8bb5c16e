//! Tests links over loopback: certificates, versions, broken frames and attestation.

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::mpsc;

use super::*;
use crate::MAX_FRAME_BYTES;
use crate::attestation::Verdict;
use crate::dispatch::{Call, Reply};
use crate::joining::{Authority, PublicKey};

fn speaking(versions: Versions, credentials: &Credentials) -> Endpoint {
    let options = EndpointOptions { versions, ..EndpointOptions::default() };
    Endpoint::bind("127.0.0.1:0".parse().unwrap(), credentials, options).unwrap()
}

fn bind(credentials: &Credentials) -> Endpoint {
    speaking(VERSIONS, credentials)
}

/// Starts a server that reports what each dispatch stream's first read gives.
fn server(endpoint: Endpoint) -> (String, mpsc::UnboundedReceiver<String>) {
    let (reads, received) = mpsc::unbounded_channel();
    let address = endpoint.address().to_string();
    let report = move |stream| {
        let reads = reads.clone();
        async move {
            let Stream::Dispatch(mut channel, _) = stream else { panic!("another kind of stream") };
            let read = channel.expect().await.map(|call| format!("layer {}", call.layer));
            reads.send(read.unwrap_or_else(|error| error.to_string())).unwrap();
            channel.send(&Reply::NotHeld).await.map(drop)
        }
    };
    tokio::spawn(async move { endpoint.serve(report).await });
    (address, received)
}

async fn call(client: &Endpoint, address: &str) -> Result<Reply> {
    let mut channel = client.connect(address).await?.dispatch().await?;
    channel.send(&Call { layer: 7, ..Call::default() }).await?;
    channel.expect().await
}

#[tokio::test]
async fn only_holders_of_the_clusters_certificate_get_through() {
    let (ours, theirs) = (Credentials::generate().unwrap(), Credentials::generate().unwrap());
    let (address, mut reads) = server(bind(&ours));

    let distrusting = call(&bind(&theirs), &address).await.err().unwrap();
    assert!(distrusting.to_string().contains("certificate"), "{distrusting}");
    // This client accepts the server, so it is the server that refuses.
    assert!(call(&bind(&theirs.trusting(&ours)), &address).await.is_err());
    assert!(reads.is_empty());

    assert!(matches!(call(&bind(&ours), &address).await, Ok(Reply::NotHeld)));
    assert_eq!(reads.recv().await.unwrap(), "layer 7");
}

#[tokio::test]
async fn adjacent_releases_agree_on_their_newest_common_version() {
    let credentials = Credentials::generate().unwrap();
    let (address, _reads) = server(speaking(2..=3, &credentials));
    for (versions, agreed) in [(1..=2, 2), (2..=3, 3), (3..=4, 3)] {
        let client = speaking(versions, &credentials);
        assert_eq!(client.connect(&address).await.unwrap().version(), Some(agreed));
        assert!(call(&client, &address).await.is_ok());
    }
    let refusal = speaking(4..=5, &credentials).connect(&address).await.err().unwrap();
    assert!(refusal.to_string().contains("no wire version from 4 to 5"), "{refusal}");
}

#[tokio::test]
async fn a_broken_frame_is_named() {
    let credentials = Credentials::generate().unwrap();
    let (address, mut reads) = server(bind(&credentials));
    let link = bind(&credentials).connect(&address).await.unwrap();
    let oversized = (MAX_FRAME_BYTES as u32 + 1).to_le_bytes();
    for (bytes, named) in [
        (&[9, 0][..], "ended inside a frame, after 2"),
        (&[9, 0, 0, 0], "ended inside a frame, after 4"),
        (&[9, 0, 0, 0, 1, 2], "ended inside a frame, after 6"),
        (&oversized, "over the limit"),
        (&[1, 0, 0, 0, 255], "malformed frame"),
    ] {
        let mut channel = link.dispatch().await.unwrap();
        channel.finish_with(bytes).await.unwrap();
        let read = reads.recv().await.unwrap();
        assert!(read.contains(named), "{read}");
    }
}

#[test]
fn certificates_are_written_once_and_read_back() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let (folder, key) = (folder.path(), folder.path().join("tls.key"));
    Credentials::generate().unwrap().write(folder).unwrap();
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(Credentials::read(folder).is_ok());

    let before = std::fs::read(&key).unwrap();
    assert!(Credentials::generate().unwrap().write(folder).is_err());
    assert_eq!(std::fs::read(&key).unwrap(), before);

    std::fs::write(&key, "not a key").unwrap();
    assert!(Credentials::read(folder).err().unwrap().to_string().contains("tls.key"));
}

#[tokio::test]
async fn a_key_of_its_own_counts_only_if_the_clusters_key_has_signed_it() {
    let (ours, theirs) = (Credentials::generate().unwrap(), Credentials::generate().unwrap());
    let own = |credentials: Credentials| bind(&credentials.with_own_key().unwrap().0);
    let (address, _reads) = server(own(ours.clone()));
    assert!(call(&own(ours.clone()), &address).await.is_ok());
    assert!(call(&bind(&ours), &address).await.is_ok());

    for stranger in [theirs.clone().trusting(&ours), theirs.posing_as(&ours)] {
        assert!(call(&own(stranger.clone()), &address).await.is_err());
        assert!(call(&bind(&ours), &server(own(stranger)).0).await.is_err());
    }
}

/// An attestor whose evidence is the nonce and the key that it claims, if it claims one.
struct Claims(Option<Vec<u8>>);

impl Attestor for Claims {
    fn evidence(&self, nonce: [u8; 32]) -> BoxFuture<'_, Verdict<Option<Bytes>>> {
        async move { Ok(self.0.as_ref().map(|key| [&nonce, &key[..]].concat().into())) }.boxed()
    }

    fn verify(&self, evidence: &[u8], nonce: [u8; 32], key: &[u8]) -> Verdict<()> {
        (evidence == [&nonce, key].concat()).then_some(()).ok_or("another key".into())
    }
}

#[tokio::test]
async fn activations_travel_only_between_two_attested_nodes() {
    let shared = Credentials::generate().unwrap();
    let private = |claim: fn(Vec<u8>) -> Option<Vec<u8>>| {
        let (credentials, key) = shared.clone().with_own_key().unwrap();
        let attestor = Some(Arc::new(Claims(claim(key))) as _);
        let options = EndpointOptions { attestor, ..EndpointOptions::default() };
        Endpoint::bind("127.0.0.1:0".parse().unwrap(), &credentials, options).unwrap()
    };
    let (honest, impostor) = (private(Some), private(|_| Some(vec![1])));
    let (address, reads) = server(private(Some));
    let refusal = async |from, to: &str| call(from, to).await.err().unwrap().to_string();

    assert!(refusal(&impostor, &address).await.contains("it refuses this node: another key"));
    assert_eq!(refusal(&honest, &server(impostor.clone()).0).await, "another key");
    assert!(refusal(&honest, &server(bind(&shared)).0).await.contains("unattested"));
    for silent in [bind(&shared), private(|_| None)] {
        assert!(silent.connect(&address).await.is_ok() && call(&silent, &address).await.is_err());
    }
    assert!(reads.is_empty());
    assert!(call(&honest, &address).await.is_ok());
}

/// Returns credentials that allow only the expert role, and their key's id.
fn joined(authority: &Authority) -> (Credentials, crate::KeyId) {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let public: PublicKey =
        postcard::from_bytes(&postcard::to_stdvec(key.public_key_raw()).unwrap()).unwrap();
    let [ca, certificate] = authority.certify_expert(&public).unwrap();
    (Credentials::from_pems([ca, certificate, key.serialize_pem()]).unwrap(), public.id())
}

#[tokio::test]
async fn a_joined_machine_opens_only_an_expert_nodes_streams_until_it_is_removed() {
    let authority = Authority::generate().unwrap();
    let (full, (expert, key)) = (authority.credentials().unwrap(), joined(&authority));
    let (removals, removed) = tokio::sync::watch::channel(Default::default());
    let options = EndpointOptions { removed, ..EndpointOptions::default() };
    let track = Endpoint::bind("127.0.0.1:0".parse().unwrap(), &full, options).unwrap();
    let (address, serving) = (track.address().to_string(), track.clone());
    let (accepted, mut streams) = mpsc::unbounded_channel();
    let note = move |_| std::future::ready(accepted.send(()).map_err(Error::link));
    tokio::spawn(async move { serving.serve(note).await });
    let mut served_kinds = async |link: &Link| {
        let mut served = Vec::new();
        for kind in [0, 1, 2, 3, 4, 6, 8, 9] {
            let (_send, mut receive) = link.open(kind).await.unwrap();
            receive.read_to_end(0).await.unwrap();
            served.extend(streams.try_recv().map(|()| kind));
        }
        served
    };
    let trusted = bind(&full).connect(&address).await.unwrap();
    assert_eq!(served_kinds(&trusted).await, [0, 1, 2, 3, 4, 6, 8, 9]);
    let link = bind(&expert).connect(&address).await.unwrap();
    assert_eq!(served_kinds(&link).await, [0, 4, 9]);

    // A key that the machine signs itself would have every role.
    let (own, _) = expert.clone().with_own_key().unwrap();
    assert!(track.connect(&server(bind(&own)).0).await.is_err());
    let (there, _reads) = server(bind(&expert));
    assert!(!track.connect(&there).await.unwrap().has_all_roles() && trusted.has_all_roles());

    removals.send_replace([key].into());
    assert!(link.closed().await.to_string().contains("removed"));
    assert!(track.connect(&there).await.err().unwrap().to_string().contains("removed"));
}

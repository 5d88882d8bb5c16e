//! Tests whom a joining machine trusts, and what it is told.

use tokio::sync::mpsc;

use super::*;

const SECRET: Secret = [7; 16];

/// Starts a coordinator that admits everyone, and reports each secret that it is sent.
fn coordinator(authority: &Authority) -> ([String; 1], mpsc::UnboundedReceiver<Secret>) {
    let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), authority).unwrap();
    let (address, authority) = (listener.address().unwrap(), authority.clone());
    let (seen, secrets) = mpsc::unbounded_channel();
    let serve = move |mut caller: Caller| {
        let (authority, seen) = (authority.clone(), seen.clone());
        async move {
            let Some(Enrolment { secret, key, .. }) = caller.enrolment.take() else {
                return caller.welcome().await?.accept().await.map(drop);
            };
            seen.send(secret).unwrap();
            caller.certify(authority.certify_expert(&key)?).await
        }
    };
    tokio::spawn(async move { listener.serve(serve).await });
    ([address.to_string()], secrets)
}

#[tokio::test]
async fn the_secret_goes_only_to_the_cluster_that_the_token_names() {
    let (ours, theirs) = (Authority::generate().unwrap(), Authority::generate().unwrap());
    let fingerprint = ours.fingerprint().unwrap();
    let (address, secrets) = coordinator(&theirs);
    let failure = enrol(&address, fingerprint, SECRET, "a").await.err().unwrap();
    assert!(matches!(failure, Failure::OtherCluster(_)), "{failure}");
    assert!(secrets.is_empty());

    let ([own], mut secrets) = coordinator(&ours);
    enrol(&[address[0].clone(), own], fingerprint, SECRET, "a").await.unwrap();
    assert_eq!(secrets.recv().await, Some(SECRET));
}

#[tokio::test]
async fn a_machine_without_a_common_version_is_told_which_to_install() {
    let authority = Authority::generate().unwrap();
    let (fingerprint, (address, _secrets)) =
        (authority.fingerprint().unwrap(), coordinator(&authority));
    let credentials = enrol(&address, fingerprint, SECRET, "a").await.unwrap();
    assert!(Session::speaking(2..=9, &address, fingerprint, &credentials).await.is_ok());
    let failure = Session::speaking(8..=9, &address, fingerprint, &credentials).await;
    let failure = failure.err().unwrap().to_string();
    assert!(failure.contains(concat!("another version of Trackyard, ", env!("CARGO_PKG_VERSION"))));
}

//! Tests that the first copy of some weights wins, also after etcd has lost its data.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use trackyard_service::Readiness;

use super::state::BATCH_DIGESTS;
use crate::records::tests::{MEMBER, MODEL};
use crate::store::Put;
use crate::{Cluster, ModelRecord, records};

const IDENTITY: &str = "abc/q8/int8/1";

/// Simulates another process of the same cluster, which writes digests for as long as the handle
/// lives.
fn process(shared: &Cluster) -> (Cluster, AbortOnDropHandle<Infallible>) {
    let mut cluster = shared.clone();
    cluster.digests = Arc::default();
    let (_, member) = watch::channel(records::decode(MEMBER.as_bytes()).unwrap());
    (cluster.clone(), AbortOnDropHandle::new(tokio::spawn(cluster.keep_digests(member))))
}

async fn accepts(cluster: &Cluster, digests: &[(&str, u8)]) -> bool {
    let digests = Vec::from_iter(digests.iter().map(|&(name, byte)| (name.into(), [byte; 32])));
    cluster.weights_check(IDENTITY).verify(&digests).await.is_ok()
}

async fn lose_data(cluster: &Cluster) {
    cluster.store.put(Put { clears: Some(""), ..Put::default() }).await.unwrap();
}

#[tokio::test]
async fn of_differing_copies_that_load_together_one_wins() {
    let shared = Cluster::in_memory();
    let [(a, _a), (b, _b), (late, _late)] = [(); 3].map(|()| process(&shared));
    let (first, second) = tokio::join!(accepts(&a, &[("x", 1)]), accepts(&b, &[("x", 2)]));
    assert!(first != second);
    assert_eq!(
        [accepts(&late, &[("x", 1)]).await, accepts(&late, &[("x", 2)]).await],
        [first, second]
    );
}

#[tokio::test]
async fn a_refused_copy_records_none_of_its_digests() {
    let (cluster, _writer) = process(&Cluster::in_memory());
    assert!(accepts(&cluster, &[("file", 1), ("cpu", 1)]).await);
    assert!(!accepts(&cluster, &[("file", 2), ("gpu", 2)]).await);
    assert!(accepts(&cluster, &[("gpu", 1)]).await);
}

#[tokio::test]
async fn a_large_model_takes_few_writes_and_all_return_after_a_loss() {
    let shared = Cluster::in_memory();
    let (cluster, _writer) = process(&shared);
    let load = async |number: usize| {
        let name = format!("expert {} of layer {}", number % 384, number / 384);
        accepts(&cluster, &[(&format!("{name} for cpu/v1"), 1), (&name, 1)]).await
    };
    assert!(stream::iter(0..25_000).map(load).buffer_unordered(64).all(async |it| it).await);
    let log = shared.peek().digests.clone();
    let bytes: usize = log.values().map(|batch| records::encode(&**batch).unwrap().len()).sum();
    println!("{} writes of {bytes} bytes", log.len());
    assert!(log.len() <= 400 && bytes < 5 << 20);

    lose_data(&shared).await;
    let mut watcher = shared.clone();
    while watcher.view().digests.values().map(|it| it.digests.len()).sum::<usize>() < 50_000 {
        watcher.changed().await;
    }
    assert_eq!(shared.peek().digests.len(), 50_000_usize.div_ceil(BATCH_DIGESTS));
    assert!(!accepts(&process(&shared).0, &[("expert 7 of layer 60", 2)]).await);
}

#[tokio::test]
async fn a_digest_that_etcd_had_lost_overrules_a_newer_one() {
    let shared = Cluster::in_memory();
    let (old, writer) = process(&shared);
    assert!(accepts(&old, &[("x", 1)]).await);
    drop(writer);
    lose_data(&shared).await;
    assert!(!accepts(&old, &[("x", 2)]).await);

    tokio::time::sleep(Duration::from_millis(2)).await;
    let (new, _new) = process(&shared);
    assert!(accepts(&new, &[("x", 2)]).await);
    let (_, member) = watch::channel(records::decode(MEMBER.as_bytes()).unwrap());
    let _writer = AbortOnDropHandle::new(tokio::spawn(old.clone().keep_digests(member)));
    assert!(new.until_overruled().await.to_string().contains("copy of x differs"));
    assert!(old.until_overruled().now_or_never().is_none());
    assert!(accepts(&process(&shared).0, &[("x", 1)]).await);
}

#[tokio::test]
async fn stored_digests_last_until_the_model_is_replaced() {
    // This is a batch as version 1 stores it. Every later release must read this.
    const BATCH: &str = r#"{"version":1,"model":"abc/q8/int8/1","digests":{"x":[5,"01010101010101010101010101010101"]}}"#;
    let (mut cluster, readiness) = (Cluster::in_memory(), Readiness::new("test"));
    let put = Put { key: "digests/0", value: Some(BATCH.into()), ..Put::default() };
    cluster.store.put(put).await.unwrap();
    let model: ModelRecord = records::decode(MODEL.as_bytes()).unwrap();
    for record in [&model, &ModelRecord { allow_mixed_numerics: true, ..model.clone() }] {
        cluster.publish_model(record, true, &readiness).await.unwrap();
        assert!(accepts(&cluster, &[("x", 1)]).await && !accepts(&cluster, &[("x", 2)]).await);
    }
    let other = ModelRecord { weights_version: Some(2), ..model };
    cluster.publish_model(&other, true, &readiness).await.unwrap();
    assert!(cluster.peek().digests.is_empty());
}

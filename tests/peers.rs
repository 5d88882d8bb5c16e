//! Sends real track and expert nodes what a router never would, such as broken frames.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::num::NonZeroUsize;

use futures::future::join_all;
use trackyard_cluster::{Cluster, ModelRecord, Node, NodeOptions, Role, State};
use trackyard_engine::ExpertsAt;
use trackyard_generation::{Event, Failure, Generation, Sampling};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_metrics::Metrics;
use trackyard_model::Checkpoint;
use trackyard_placement::{Assignment, Placement, ShardId};
use trackyard_wire::dispatch::{Call, Reply, Row};
use trackyard_wire::generation::{Order, Report};
use trackyard_wire::transfer::{Piece, Request};
use trackyard_wire::{Credentials, Link, MAX_FRAME_BYTES};

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/granitemoe-bf16");
const WIDTH: usize = 72;
/// A row's int8 activations are three blocks, each with a scale and 32 values.
const ROW_BYTES: usize = 108;

struct Nodes {
    track: Link,
    expert: Link,
    expert_metrics: Metrics,
}

/// Starts a track node and an expert node that holds every shard, and connects to both.
async fn start() -> Nodes {
    let mut cluster = Cluster::in_memory();
    let credentials = Credentials::generate().unwrap();
    let [router, track, expert] = [Role::Router, Role::Track, Role::Expert].map(|role| {
        let options = NodeOptions::new(role, credentials.clone(), Default::default());
        Node::new(cluster.clone(), options).unwrap()
    });
    let Checkpoint { source, pin, config, spec, .. } =
        Checkpoint::find(TINY, None, None).await.unwrap();
    let record = ModelRecord {
        source,
        pin,
        config,
        weights: "q8".into(),
        activations: "int8".into(),
        tracks: 1,
        allow_mixed_numerics: false,
        weights_version: None,
    };
    cluster.publish_model(&record, false, &router.readiness).await.unwrap();
    cluster.campaign(&cluster.peek(), "test").await.unwrap();
    let leadership = cluster.campaign(&cluster.peek(), "test").await.unwrap().unwrap();
    let planned = spec.shards().map(|(id, expert, _)| ShardId::new(id.layer, expert)).collect();
    let nodes = [(
        expert.id.clone(),
        Assignment { planned, kept: Default::default(), keeps_all: false, stamp: 1, speed: 1.0 },
    )]
    .into();
    assert!(
        cluster.write_placement(&Placement { nodes }, &cluster.peek(), leadership).await.unwrap()
    );

    let cpu = || Cpu::new(Isa::fastest(), NonZeroUsize::MIN).unwrap();
    let options = trackyard_track_node::Options::small(1 << 24);
    tokio::spawn(trackyard_track_node::run(track.clone(), cpu(), ExpertsAt::Nodes, options));
    tokio::spawn(trackyard_expert_node::run(
        expert.clone(),
        cpu(),
        trackyard_expert_node::Options::uncached(1 << 24),
    ));
    track.member.subscribe().wait_for(|member| member.state == State::Serving).await.unwrap();
    expert.member.subscribe().wait_for(|member| member.shards.len() == 21).await.unwrap();
    let expert_metrics = expert.metrics.clone();
    let [track, expert] = [track, expert].map(|node| node.endpoint.address().to_string());
    Nodes {
        track: router.endpoint.connect(&track).await.unwrap(),
        expert: router.endpoint.connect(&expert).await.unwrap(),
        expert_metrics,
    }
}

fn generation() -> Generation {
    Generation {
        prompt: vec![1, 2, 3, 2],
        max_tokens: 40,
        sampling: Sampling {
            frequency_penalty: 1.0,
            repetition_penalty: 1.5,
            ..Sampling::default()
        },
        top_logprobs: 2,
        ..Generation::default()
    }
}

async fn generate(track: &Link, generation: &Generation) -> Vec<Event> {
    let mut channel = track.generation().await.unwrap();
    let mut events = Vec::new();
    channel.send(&Order::Generate(generation.clone().into())).await.unwrap();
    while let Some(report) = channel.receive().await.unwrap() {
        match report {
            Report::NeedsSpellings | Report::Sealed(_) => panic!("there is no grammar"),
            Report::Admitted | Report::Event(Event::Scheduled { .. }) => {}
            Report::Event(event) => events.push(event),
        }
    }
    events
}

#[tokio::test]
async fn a_broken_frame_ends_its_own_stream_only() {
    let Nodes { track, expert, .. } = start().await;
    let expected = generate(&track, &generation()).await;
    assert_eq!(expected.len(), 41);
    let oversized = (MAX_FRAME_BYTES as u32 + 1).to_le_bytes();
    for bytes in [&[200, 0, 0, 0, 1, 2, 3][..], &oversized, &[2, 0, 0, 0, 255, 255]] {
        let broken = async {
            let mut to_track = track.generation().await.unwrap();
            let mut to_expert = expert.dispatch().await.unwrap();
            to_track.finish_with(bytes).await.unwrap();
            to_expert.finish_with(bytes).await.unwrap();
            assert!(to_track.expect().await.is_err() && to_expert.expect().await.is_err());
        };
        let generation = generation();
        assert_eq!(tokio::join!(generate(&track, &generation), broken).0, expected);
    }
}

#[tokio::test]
async fn an_expert_node_names_what_is_wrong_with_a_call() {
    let Nodes { expert, .. } = start().await;
    let mut channel = expert.dispatch().await.unwrap();
    let mut send = async |change: fn(&mut Call)| {
        let rows = vec![Row { step_exponent: -10, adapter: None, experts: vec![(6, 0.5)] }];
        let mut call = Call { track: 0, layer: 2, rows, activations: vec![1; ROW_BYTES].into() };
        change(&mut call);
        channel.send(&call).await.unwrap();
        match channel.expect().await.unwrap() {
            Reply::Sums(rows, _) => format!("{} good rows", rows.iter().flatten().count()),
            Reply::NotHeld => "not held".into(),
            Reply::Refused(cause) => cause,
        }
    };
    assert!(send(|call| call.layer = 3).await.contains("no experts in layer 3"));
    assert!(send(|call| call.track = 1).await.contains("track 1"));
    assert!(send(|call| call.rows[0].experts[0].0 = 7).await.contains("no expert 7"));
    assert!(send(|call| call.rows[0].experts = vec![(0, 1.0); 4]).await.contains("over 3 experts"));
    assert_eq!(send(|call| call.rows[0].adapter = Some(1)).await, "not held");
    assert!(send(|call| call.activations.truncate(5)).await.contains("expected bytes 108, got 5"));
    assert_eq!(send(|call| call.rows[0].experts[0].1 = f32::NAN).await, "0 good rows");
    assert_eq!(send(|call| *call = Call::default()).await, "0 good rows");
    assert_eq!(send(|_| {}).await, "1 good rows");
}

#[tokio::test]
async fn calls_that_run_together_get_their_own_answers() {
    let Nodes { expert, expert_metrics, .. } = start().await;
    let ask = async |number: u8, experts: u16| {
        let experts = vec![(u16::from(number) % experts, 0.5)];
        let rows = vec![Row { step_exponent: -10, adapter: None, experts }];
        let activations = vec![50 + number; ROW_BYTES].into();
        let mut channel = expert.dispatch().await.unwrap();
        channel.send(&Call { track: 0, layer: 1, rows, activations }).await.unwrap();
        let Reply::Sums(rows, _) = channel.expect().await.unwrap() else { return None };
        let mut sums = vec![0; WIDTH];
        rows[0].as_ref().unwrap().add_to(&mut sums);
        Some(sums)
    };
    // The model has seven experts, so a call to an eighth is refused.
    for experts in [7, 8] {
        let mut alone = Vec::new();
        for number in 0..12 {
            alone.push(ask(number, experts).await);
        }
        assert!(alone[10] != alone[11] && alone[7].is_none() == (experts == 8));
        for _ in 0..20 {
            assert_eq!(join_all((0..12).map(|number| ask(number, experts))).await, alone);
        }
    }
    let families = expert_metrics.registry().gather();
    let merged = families.iter().find(|family| family.name().ends_with("merged_calls_total"));
    assert!(merged.unwrap().get_metric()[0].get_counter().get_value() > 0.0);
}

#[tokio::test]
async fn a_request_for_a_shard_that_does_not_exist_is_refused() {
    let Nodes { expert, .. } = start().await;
    let mut channel = expert.transfer().await.unwrap();
    for (track, layer, expert) in [(1, 0, 0), (0, 3, 0), (0, 0, u16::MAX)] {
        channel.send(&Request { track, layer, expert, adapter: None }).await.unwrap();
        assert!(matches!(channel.expect().await.unwrap(), Piece::Refused(_)));
    }
    channel.send(&Request { track: 0, layer: 2, expert: 6, adapter: None }).await.unwrap();
    assert!(
        matches!(channel.expect().await.unwrap(), Piece::Bytes(b) if b.starts_with(b"TYSHARD1"))
    );
}

#[tokio::test]
async fn a_track_checks_generations_itself() {
    let Nodes { track, .. } = start().await;
    let changes: [fn(&mut Generation); 7] = [
        |g| g.prompt.clear(),
        |g| g.prompt[0] = 263,
        |g| g.generated = vec![263],
        |g| g.max_tokens = u32::MAX,
        |g| g.top_logprobs = 21,
        |g| g.sampling.temperature = f32::NAN,
        |g| g.sampling.logit_bias = vec![(263, 1.0)],
    ];
    for change in changes {
        let mut generation = generation();
        change(&mut generation);
        let events = generate(&track, &generation).await;
        assert!(matches!(events[..], [Event::Failed(Failure::Invalid(_))]), "{events:?}");
    }
}

#[tokio::test]
async fn a_generation_resumes_from_its_tokens_with_the_same_bits() {
    let Nodes { track, .. } = start().await;
    let whole = generate(&track, &generation()).await;
    for done in [1, 25, 40] {
        let tokens = whole[..done].iter().map(|event| match event {
            Event::Token(token) => token.id,
            other => panic!("{other:?}"),
        });
        let resumed = Generation { generated: tokens.collect(), ..generation() };
        assert_eq!(generate(&track, &resumed).await, whole[done..]);
    }
}

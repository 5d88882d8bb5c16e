//! A track node at work, as the lead of its group or as a follower.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::time::sleep;
use trackyard_cluster::{Node, Peers};
use trackyard_engine::{Engine, ExpertsAt, Follower, Limits};
use trackyard_kernels::Device;
use trackyard_service::spawn_thread;
use trackyard_wire::Stream;
use trackyard_wire::control::Load;

use crate::adapters::Keeper;
use crate::compute;
use crate::contexts::{Contexts, EngineParts};
use crate::grammars::Grammars;
use crate::group::{CurrentSession, Joiner, Lead, Syncer, track_peers, until_surplus};
use crate::intake::{Intake, Sealing};
use crate::options::Options;
use crate::speedometer::Speedometer;
use crate::startup::{Loaded, start};
use crate::watchdog::watch_engine;

/// How often a draining follower looks whether its lead has let it go.
const DRAIN_PAUSE: Duration = Duration::from_millis(50);

/// Ends a node that should start again, to load the tracks of another rank.
#[derive(Debug, thiserror::Error)]
#[error("this node's rank has a node too many, and another rank one too few")]
pub struct Surplus;

/// Runs until the node is told to stop and has drained.
pub async fn run<D: Device>(
    node: Node,
    device: D,
    experts: ExpertsAt,
    options: Options,
) -> Result<()> {
    let (description, numerics) = experts.identity(&device);
    let numerics = numerics + options.engine.kv_format.numerics_suffix();
    node.member.send_modify(|member| {
        (member.device, member.numerics) = (description, numerics);
        member.memory_bytes = options.engine.memory_bytes;
    });
    let role = async {
        let starting = start(&node, Arc::new(device), experts, &options);
        let Some(loaded) = node.start(starting).await? else { return Ok(()) };
        node.readiness.set_started(true);
        let rank = loaded.plan.rank;
        let peers = track_peers(&node, rank.nodes);
        let keeper = Keeper::new(&node, &loaded.forward, &loaded.plan, options.manifest())?;
        let syncer = Syncer::new(rank, options.nccl, &node.metrics)?;
        let work = async {
            match rank.leads() {
                true => lead(&node, peers.clone(), loaded, syncer, &options).await,
                false => follow(&node, peers.clone(), loaded, syncer).await,
            }
        };
        tokio::select! {
            result = work => result,
            never = keeper.run() => match never {},
            () = until_surplus(&node, rank, &peers) => Err(Surplus.into()),
        }
    };
    tokio::select! {
        result = node.run(role) => result,
        never = node.report_progress(trackyard_model::weights_progress) => match never {},
    }
}

async fn lead<D: Device>(
    node: &Node,
    peers: Peers,
    loaded: Loaded<D>,
    syncer: Syncer<D>,
    options: &Options,
) -> Result<()> {
    let Loaded { plan, forward, drafter, reporter, heartbeat } = loaded;
    let lora = forward.lora().clone();
    let hold_adapter = Arc::new(move |id| lora.hold(id));
    let mailbox = options.private.as_ref().map(|private| private.mailbox.clone());
    // A sequence may ask for more than this cache holds, since it can go on elsewhere.
    let limits = Limits { context_tokens: forward.model().spec.context_tokens, ..plan.limits };
    let grammars =
        Grammars::new(limits.vocab_size, plan.grammar_bytes, node.privacy, &node.metrics)?;
    let places = plan.options.max_running + options.max_waiting;
    let weights = *forward.model().track_digest().as_bytes();

    let speedometer = Speedometer::default();
    let engine = Engine::new(forward, plan.clone(), drafter, Box::new(speedometer.clone()));
    let (work, queue) = mpsc::unbounded_channel();
    let index = engine.prefix_index();
    let parts = EngineParts {
        plan: &plan,
        index,
        work: work.clone(),
        speedometer: speedometer.clone(),
        weights,
    };
    let contexts = Arc::new(Contexts::new(node, peers.clone(), parts, &options.contexts).await?);
    let fetched_tokens = contexts.metrics().fetched_tokens.clone();
    let sealing = Sealing { privacy: node.privacy, mailbox };
    let intake =
        Intake::new(limits, places, hold_adapter, grammars, sealing, contexts.clone(), work);
    let serving = intake.clone();
    let serve = move |stream| {
        let (intake, contexts) = (serving.clone(), contexts.clone());
        async move {
            match stream {
                Stream::Generation(channel) => intake.serve(channel).await?,
                Stream::Lookup(channel) => intake.look_up(channel).await?,
                Stream::Pages(channel) => contexts.serve(channel).await,
                _ => {}
            }
            Ok(())
        }
    };
    let session = Arc::new(CurrentSession::default());
    let shared = (plan.rank.nodes > 1).then(|| session.clone());
    let compute = move || compute::lead(engine, queue, shared.as_deref(), syncer);
    let metrics = reporter.engine.clone();
    let lead = Lead { node, plan: &plan, heartbeat: &heartbeat, session: &session };
    let load = move || Load {
        speed: speedometer.read(),
        places: places as u64,
        fetched_tokens: fetched_tokens.get(),
        ..reporter.read()
    };
    tokio::select! {
        result = spawn_thread("track", compute) => result?,
        result = watch_engine(node, &heartbeat, || intake.engine_has_work()) => result,
        () = node.serve(load, serve) => Ok(()),
        never = lead.keep_group(peers, || metrics.sequences() == 0) => match never {},
        _ = node.drain("its requests to finish", intake.drain()) => Ok(()),
    }
}

async fn follow<D: Device>(
    node: &Node,
    peers: Peers,
    loaded: Loaded<D>,
    syncer: Syncer<D>,
) -> Result<()> {
    let Loaded { plan, forward, reporter, heartbeat, .. } = loaded;
    let (joiner, sessions) = Joiner::new(node.clone(), peers, &plan, heartbeat.clone());
    let serving = joiner.clone();
    let serve = move |stream| {
        let joiner = serving.clone();
        async move {
            let Stream::Group(stream) = stream else { return Ok(()) };
            joiner.serve(stream).await
        }
    };
    let quiet = async {
        while !joiner.is_free() {
            sleep(DRAIN_PAUSE).await;
        }
    };
    node.readiness.set(None);
    let compute = move || compute::follow(Follower::new(forward), sessions, syncer);
    tokio::select! {
        result = spawn_thread("track", compute) => result?,
        () = node.serve(move || reporter.read(), serve) => Ok(()),
        result = watch_engine(node, &heartbeat, || !joiner.is_free()) => result,
        _ = node.drain("its group to finish", quiet) => Ok(()),
    }
}

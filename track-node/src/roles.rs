//! A loaded track node at work, as the lead of its group or as a follower.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use trackyard_cluster::{Node, Peers};
use trackyard_kernels::Device;
use trackyard_service::spawn_thread;
use trackyard_wire::Stream;
use trackyard_wire::control::Load;

use crate::Options;
use crate::adapters::Hold;
use crate::engine::{self, Engine};
use crate::forward::Forward;
use crate::grammars::Grammars;
use crate::group::{Current, Follower, keep_group};
use crate::intake::{Intake, look_up};
use crate::metrics::TrackMetrics;
use crate::request::Limits;
use crate::room::Room;
use crate::watchdog::watch_engine;

/// How often a draining follower looks whether its lead has let it go.
const DRAIN_PAUSE: Duration = Duration::from_millis(50);

pub(crate) async fn lead<D: Device>(
    node: &Node,
    peers: Peers,
    room: Room,
    forward: Forward<D>,
    metrics: TrackMetrics,
    options: &Options,
) -> Result<()> {
    let (library, places) = (forward.adapters.clone(), options.max_running + options.max_waiting);
    let hold = Arc::new(move |id| library.get(id).map(|loaded| loaded as Hold));
    let mailbox = options.private.as_ref().map(|private| private.mailbox.clone());
    // A sequence may ask for more than this cache holds, since it can go on elsewhere.
    let limits = Limits { context_tokens: forward.spec().context_tokens, ..room.limits };
    let grammars =
        Grammars::new(limits.vocab_size, room.grammar_bytes, node.privacy, &node.metrics)?;
    let (intake, arrivals) = Intake::new(limits, places, hold, grammars, mailbox);
    let current = Arc::new(Current::default());
    let engine = Engine::new(arrivals, current.clone(), forward, &room, options, metrics.clone());
    let (serving, index) = (intake.clone(), engine.index());
    let serve = move |stream| {
        let (intake, index) = (serving.clone(), index.clone());
        async move {
            match stream {
                Stream::Generation(channel) => intake.serve(channel).await,
                Stream::Lookup(channel) => look_up(index, channel).await,
                _ => Ok(()),
            }
        }
    };
    let context_tokens = |pages| room.demand.context_tokens(pages, room.limits.context_tokens);
    let is_idle = || metrics.sequences() == 0;
    let grouping =
        keep_group(node, peers, (room.seat, room.capacity), &current, context_tokens, is_idle);
    let (counted, speedometer) = (metrics.clone(), engine.speedometer());
    let load = move || Load { speed: speedometer.read(), places: places as u64, ..counted.load() };
    tokio::select! {
        result = spawn_thread("track", || engine.run()) => result?,
        result = watch_engine(node, || intake.engine_has_work()) => result,
        () = node.serve(load, serve) => Ok(()),
        never = grouping => match never {},
        _ = node.drain("its requests to finish", intake.drain()) => Ok(()),
    }
}

pub(crate) async fn follow<D: Device>(
    node: &Node,
    peers: Peers,
    room: Room,
    forward: Forward<D>,
    metrics: TrackMetrics,
) -> Result<()> {
    let (follower, sessions) = Follower::new(node.clone(), peers, room.seat, room.capacity);
    let serving = follower.clone();
    let serve = move |stream| {
        let follower = serving.clone();
        async move {
            let Stream::Group(stream) = stream else { return Ok(()) };
            follower.serve(stream).await
        }
    };
    let quiet = async {
        while !follower.is_free() {
            sleep(DRAIN_PAUSE).await;
        }
    };
    node.readiness.set(None);
    let counted = metrics.clone();
    tokio::select! {
        result = spawn_thread("track", || engine::follow(sessions, forward, counted)) => result?,
        () = node.serve(move || metrics.load(), serve) => Ok(()),
        result = watch_engine(node, || !follower.is_free()) => result,
        _ = node.drain("its group to finish", quiet) => Ok(()),
    }
}

//! Takes a track node from the cluster's model record to a forward pass that is ready to run.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use trackyard_cluster::Node;
use trackyard_engine::{Drafter, ExpertsAt, Forward, GroupRank, Heartbeat, MemoryPlan};
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Fetch};
use trackyard_placement::ShardId;
use trackyard_service::spawn_thread;

use crate::dispatch::Dispatcher;
use crate::drafting::{Drafting, open_draft_model};
use crate::group::take_rank;
use crate::load::LoadReporter;
use crate::options::Options;

/// A track node whose weights are loaded.
pub(crate) struct Loaded<D: Device> {
    pub plan: MemoryPlan,
    pub forward: Forward<D>,
    pub drafter: Box<dyn Drafter>,
    pub reporter: LoadReporter,
    pub heartbeat: Heartbeat,
}

pub(crate) async fn start<D: Device>(
    node: &Node,
    device: Arc<D>,
    experts: ExpertsAt,
    options: &Options,
) -> Result<Loaded<D>> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.member.send_modify(|member| member.model = record.identity());
    node.readiness.wait_for(format!("the files of {record}"));
    let weights = Some(record.weights.parse().map_err(Error::msg)?);
    let checkpoint = Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?;
    let checkpoint =
        checkpoint.checked_against(options.manifest().as_deref())?.for_group(record.tracks)?;
    let rank = GroupRank { rank: take_rank(node, record.tracks).await?, nodes: record.tracks };
    node.readiness.wait_for(format!("{record} to load"));
    let engine_options =
        trackyard_engine::Options { privacy: node.privacy, ..options.engine.clone() };
    let plan = MemoryPlan::new(&*device, &checkpoint.spec, rank, &experts, engine_options)?;
    ensure!(
        rank.nodes == 1 || plan.kv_pools() == 1,
        "a track group needs one shape of heads in all layers, since its messages name one KV pool"
    );
    let has_expert_nodes = matches!(experts, ExpertsAt::Nodes);
    let needs_little = has_expert_nodes && !checkpoint.spec.experts.is_empty();
    let fetch = if needs_little { Fetch::KeptRanges } else { Fetch::WholeFiles };
    let model = Arc::new(checkpoint.weights(fetch).await?);
    let draft = open_draft_model(&options.draft, &checkpoint, rank).await?;
    let drafting = Drafting::choose(&*device, &model, draft, &experts, plan, &options.draft)?;

    let (tracks, heartbeat) = (rank.tracks(model.spec.tracks()), Heartbeat::default());
    let mut dispatcher = None;
    if has_expert_nodes {
        dispatcher = Some(Dispatcher::new(node, options, heartbeat.clone())?);
    } else {
        let own = model.spec.shards().filter(|(id, ..)| tracks.contains(&id.track));
        let shards = own.map(|(id, expert, _)| ShardId::on_track(id.track, id.layer, expert));
        node.member.send_modify(|member| member.shards = shards.collect());
    }
    let (mut check, metrics) =
        (node.cluster.weights_check(&record.identity()), node.metrics.clone());
    let load = move || {
        let dispatch = dispatcher.as_ref().map(|dispatcher| dispatcher.metrics.clone());
        let mut executors = experts.load(&device, &model, tracks, &metrics)?;
        executors.extend(dispatcher.map(|dispatcher| Box::new(dispatcher) as _));
        let plan = drafting.plan.clone();
        let forward = Forward::load(device, model, &plan, executors, &metrics, heartbeat.clone())?;
        let drafter = drafting.load(&forward)?;
        let (engine, local_shards) = (forward.metrics.clone(), forward.local_shards());
        let reporter = LoadReporter { engine, local_shards, dispatch };
        anyhow::Ok(Loaded { plan, forward, drafter, reporter, heartbeat })
    };
    let loaded = spawn_thread("loader", load).await??;

    let name = format!("the weights of track rank {}", rank.rank);
    if !check.is_recorded(&name) {
        node.readiness.wait_for("the cluster to record the digest of its weights");
    }
    let digest = *loaded.forward.model().track_digest().as_bytes();
    let verdict = check.verify(&[(name.clone(), digest)]).await;
    let folder = checkpoint.folder().display();
    verdict.map_err(|differs| anyhow!("the copy of {name} in {folder} {differs}"))?;
    Ok(loaded)
}

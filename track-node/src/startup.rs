//! From a model and a seat to a forward pass that is ready to run.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use trackyard_cluster::Node;
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Fetch};
use trackyard_placement::ShardId;
use trackyard_service::spawn_thread;

use crate::dispatch::Dispatcher;
use crate::forward::Forward;
use crate::group::{Seat, take_rank};
use crate::metrics::TrackMetrics;
use crate::room::Room;
use crate::{ExpertsAt, Options};

pub(crate) async fn start<D: Device>(
    node: &Node,
    device: Arc<D>,
    experts: ExpertsAt,
    options: &Options,
) -> Result<(Room, Forward<D>, TrackMetrics)> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.member.send_modify(|member| member.model = record.identity());
    node.readiness.wait_for(format!("the files of {record}"));
    let weights = Some(record.weights.parse().map_err(Error::msg)?);
    let checkpoint = Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?;
    let checkpoint = checkpoint.held_to(options.manifest().as_deref())?.for_group(record.tracks)?;
    let seat = Seat { rank: take_rank(node, record.tracks).await?, nodes: record.tracks };
    node.readiness.wait_for(format!("{record} to load"));
    let room = Room::new(&*device, &checkpoint.spec, seat, &experts, options)?;
    let needs_little = matches!(experts, ExpertsAt::Nodes) && !checkpoint.spec.experts.is_empty();
    let fetch = if needs_little { Fetch::KeptRanges } else { Fetch::WholeFiles };
    let model = Arc::new(checkpoint.weights(fetch).await?);

    let mut dispatcher = None;
    if matches!(experts, ExpertsAt::Nodes) {
        dispatcher = Some(Dispatcher::new(node, options)?);
    } else {
        let tracks = seat.tracks(model.spec.tracks());
        let own = model.spec.shards().filter(|(id, ..)| tracks.contains(&id.track));
        let shards = own.map(|(id, expert, _)| ShardId::on_track(id.track, id.layer, expert));
        node.member.send_modify(|member| member.shards = shards.collect());
    }
    let metrics = node.metrics.clone();
    let (mut check, loaded) = (node.cluster.weights_check(&record.identity()), model.clone());
    let started = spawn_thread("loader", move || {
        let (forward, metrics) = room.load((device, model), (experts, dispatcher), &metrics)?;
        anyhow::Ok((room, forward, metrics))
    })
    .await??;
    let name = format!("the weights of track rank {}", seat.rank);
    if !check.is_recorded(&name) {
        node.readiness.wait_for("etcd to record the digest of its weights");
    }
    let verdict = check.verify(&[(name.clone(), *loaded.track_digest().as_bytes())]).await;
    let folder = checkpoint.folder().display();
    verdict.map_err(|differs| anyhow!("the copy of {name} in {folder} {differs}"))?;
    Ok(started)
}

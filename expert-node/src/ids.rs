//! Converts the placement's name for a shard to the model's.

use trackyard_model::LayerId;
use trackyard_placement::ShardId;

pub(crate) fn layer_and_expert(id: ShardId) -> (LayerId, usize) {
    (LayerId { track: id.track.into(), layer: id.layer.into() }, id.expert.into())
}

//! The id of a shard, and sets of them.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The id of a shard, which is one routed expert's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId {
    pub track: u16,
    pub layer: u16,
    pub expert: u16,
}

impl ShardId {
    /// Returns a shard's id. Model specs limit all three numbers to far less than a u16 holds.
    pub fn on_track(track: usize, layer: usize, expert: usize) -> Self {
        Self { track: track as u16, layer: layer as u16, expert: expert as u16 }
    }

    /// Returns the id of a shard in a model with one track.
    pub fn new(layer: usize, expert: usize) -> Self {
        Self::on_track(0, layer, expert)
    }

    pub(crate) fn same_layer(&self, other: &Self) -> bool {
        (self.track, self.layer) == (other.track, other.layer)
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expert {} of layer {}", self.expert, self.layer)?;
        if self.track > 0 { write!(f, " of track {}", self.track) } else { Ok(()) }
    }
}

/// Names a shard's own weights or, with an adapter, that adapter's part of the shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightsId {
    pub shard: ShardId,
    pub adapter: Option<u32>,
}

impl From<ShardId> for WeightsId {
    fn from(shard: ShardId) -> Self {
        Self { shard, adapter: None }
    }
}

/// A set of shards. It is cheap to clone, and stored layer by layer, which keeps the records of
/// large models small.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<StoredLayer>", into = "Vec<StoredLayer>")]
pub struct ShardSet(Arc<BTreeSet<ShardId>>);

#[derive(Serialize, Deserialize)]
struct StoredLayer {
    track: u16,
    layer: u16,
    experts: Vec<u16>,
}

impl From<Vec<StoredLayer>> for ShardSet {
    fn from(layers: Vec<StoredLayer>) -> Self {
        let shards = layers.into_iter().flat_map(|StoredLayer { track, layer, experts }| {
            experts.into_iter().map(move |expert| ShardId { track, layer, expert })
        });
        shards.collect()
    }
}

impl From<ShardSet> for Vec<StoredLayer> {
    fn from(set: ShardSet) -> Self {
        let shards = Vec::from_iter(set.iter().copied());
        let layers = shards.chunk_by(ShardId::same_layer).map(|shards| StoredLayer {
            track: shards[0].track,
            layer: shards[0].layer,
            experts: shards.iter().map(|shard| shard.expert).collect(),
        });
        layers.collect()
    }
}

impl FromIterator<ShardId> for ShardSet {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        Self(Arc::new(shards.into_iter().collect()))
    }
}

impl Deref for ShardSet {
    type Target = BTreeSet<ShardId>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for ShardSet {
    fn deref_mut(&mut self) -> &mut Self::Target {
        Arc::make_mut(&mut self.0)
    }
}

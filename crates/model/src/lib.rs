//! Reads a checkpoint, from a folder or the hub, into one [`ModelSpec`].

mod adapter;
mod cache;
mod compressed;
mod digest;
mod encoder;
mod error;
mod families;
mod file;
mod hub;
mod leftovers;
mod manifest;
mod model;
mod progress;
mod random;
mod sizes;
mod slice;
mod source;
mod spec;
mod split;
mod storage;
mod tensors;
mod weights;

pub use adapter::{Adapter, Target};
pub use cache::{CacheSpec, LayerCache, Retention};
pub use compressed::{Compression, MAX_RECOVERY_RANK, PieceFile, Recovery, write_index};
pub use digest::Digest;
pub use encoder::{EncoderLayerSpec, EncoderSpec};
pub use error::{Error, Result};
pub use file::{UNFINISHED_PREFIX, write_whole};
pub use manifest::Manifest;
pub use model::Model;
pub use progress::weights_progress;
pub use random::random_tensor;
pub use slice::Slice;
pub use source::{Checkpoint, Fetch};
pub use spec::{
    AttentionSpec, BlockSpec, BodySpec, DeltaSpec, ExpertsSpec, LatentSpec, LayerId, MatrixSpec,
    MlpSpec, ModelSpec, NormSpec, PartSpec, SharedSpec, TrackSpec,
};
pub use split::dealt;
pub use weights::Weights;

//! Reads a checkpoint, from a folder or the hub, into one [`ModelSpec`].

mod error;
mod families;
mod hub;
mod model;
mod random;
mod source;
mod spec;
mod tensors;

pub use error::{Error, Result};
pub use model::Model;
pub use random::random_tensor;
pub use source::Checkpoint;
pub use spec::{
    AttentionSpec, ExpertsSpec, FeedForwardSpec, LayerSpec, MatrixSpec, MlpSpec, ModelSpec,
    Retention, Slice, StateSpec,
};

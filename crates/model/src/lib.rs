//! Reads a checkpoint, from disk or the Hugging Face hub, into a [`ModelSpec`] and its tensors.
//!
//! - A [`Checkpoint`] is a model that has been found and pinned, and whose config has been read.
//! - A [`ModelSpec`] says what the model computes, whatever its family. It names each weight as a
//!   [`Slice`] of a tensor. One file in `families` builds it for each architecture.
//! - A [`Model`] is a spec with a source of tensors. It loads weights onto a device, and keeps a
//!   [`Digest`] of the bytes that it read.
//! - An [`Adapter`] is a LoRA adapter that fits a model.
//!
//! Start with `spec.rs`. Then follow a weight from `model.rs` through `sources` (which stored
//! tensor holds it) and `stored` (which bytes hold it, and how they decode) to `files` (reading and
//! checking byte ranges). `containers` has the two forms of a checkpoint's files, safetensors and
//! GGUF. A new stored weight format is a new file in `stored`.
//!
//! This crate knows nothing of placement, peers or scheduling.

mod adapter;
mod cache;
mod checkpoint;
mod compressed;
mod config;
mod containers;
mod digest;
mod disk;
mod encoder;
mod error;
mod families;
mod files;
mod folder;
mod ggml;
mod gguf;
mod hub;
mod inventory;
mod kept_formats;
mod lookups;
mod manifest;
mod matrix;
mod mix;
mod mixers;
mod model;
mod progress;
mod sizes;
mod slice;
mod sources;
mod spec;
mod split;
mod stored;
mod table;
mod weights;

pub use adapter::{Adapter, LoraTarget};
pub use cache::{CacheSpec, LayerCache, Retention};
pub use checkpoint::{Checkpoint, Fetch};
pub use compressed::{Compression, MAX_RECOVERY_RANK, PieceFile, Recovery, write_index};
pub use containers::TextFolder;
pub use digest::Digest;
pub use disk::{UNFINISHED_PREFIX, write_whole};
pub use encoder::{EncoderLayerSpec, EncoderSpec};
pub use error::{Error, Result};
pub use lookups::{
    LayerEmbeddingSpec, MAX_NGRAM_TOKENS, Multipliers, NgramHash, NgramSpec, TableSpec,
};
pub use manifest::Manifest;
pub use matrix::MatrixSpec;
pub use mixers::{
    AttentionSpec, CompressorSpec, DeltaSpec, IndexerSpec, LatentSpec, LayerNormSpec, Reach,
    SparseSpec,
};
pub use model::Model;
pub use progress::weights_progress;
pub use slice::Slice;
pub use sources::{random_affine, random_tensor};
pub use spec::{
    BlockSpec, BodySpec, ExpertsSpec, JoinSpec, LayerId, MlpSpec, ModelSpec, NormSpec, PartSpec,
    SharedSpec, StreamsSpec, TrackSpec,
};
pub use split::even_share;
pub use table::Table;
pub use weights::Weights;

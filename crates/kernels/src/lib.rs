//! The device interface, the weight formats, and the CPU and CUDA kernels behind them.
//!
//! [`Device`] is all that the engine asks of the hardware. It is the sum of [`Backend`], which
//! names a device's buffer types, and ten traits with one job each: [`LoadWeights`],
//! [`PagedCaches`], [`RowOps`], [`StreamOps`], [`MatrixOps`], [`MixerOps`], [`SparseOps`],
//! [`ExpertOps`], [`ExpertCopies`] and [`Collectives`].
//! [`cpu::Cpu`] and [`cuda::Cuda`] implement them. The other types describe what the operations
//! take: a [`Tensor`] holds a checkpoint's weights, a [`WeightFormat`] says how a device stores
//! them, a [`Segment`] places a batch's rows in their sequence, and a [`PageFormat`] describes a
//! page of the KV cache.
//!
//! Every operation has one arithmetic and one order of reduction, whatever the number of rows,
//! threads or the instruction set. That is what lets the cluster promise the same bits anywhere.
//!
//! Start reading at `device.rs`. Then `cpu/device.rs` and `cuda/device.rs` lead from each operation
//! to its kernel. This is the only crate that may use `unsafe`.

mod affine;
mod aligned;
pub mod astc;
mod attention;
mod batch;
mod block;
mod coded;
mod collective;
mod combine;
pub mod cpu;
pub mod cuda;
mod device;
mod error;
mod format;
mod gating;
mod heap;
mod low_rank;
mod mlp;
mod operand;
mod page;
mod planes;
mod recurrence;
mod rope;
mod row_ops;
mod sampling;
mod sparse;
mod streams;
mod tensor;
mod wiping;

pub use affine::{Affine, SuperBlock};
pub use attention::AttentionShape;
pub use batch::{Input, PAGE_TOKENS, Recurrence, SavedState, Segment};
pub use coded::CodedRow;
pub use collective::{Offer, Transfer};
pub use combine::{Pair, Routes, Sums};
pub use device::{
    Backend, ByRow, Collectives, Device, ExpertCopies, ExpertOps, LoadWeights, MatrixOps, MixerOps,
    PagedCaches, RowOps, SparseOps, StreamOps,
};
pub use error::{Error, Result};
pub use format::{BLOCK, Encoding, MAX_PALETTE_LEVEL, MatrixShape, Palette, WeightFormat};
pub use gating::{GateTerms, Gating, Scores};
pub use heap::trim_heap;
pub use low_rank::{Expansion, LoraShape, LoraUpdate, LowRank, MAX_RANKS, Shrink};
pub use mlp::{MlpShape, Swiglu};
pub use operand::Operand;
pub use page::{Element, KvFormat, PageFormat, PageLayout};
pub use recurrence::{Decay, DeltaShape, DeltaWeights, MAX_REPLAYED, MAX_SAVES};
pub use rope::{Rope, RopeScaling};
pub use row_ops::{Norm, Squash};
pub use sampling::{Adjustment, Draw, Pick, Sampler, Scored};
pub use sparse::{Filter, Paged, RowsLayout, Sparse};
pub use streams::{Balance, Connections, MAX_STREAMS, Mixing};
pub use tensor::{Dtype, Form, Tensor};
pub use wiping::{WipingAllocator, start_wiping};

//! The device interface, the weight formats, and the CPU and CUDA kernels behind them.
//!
//! Every operation has one arithmetic and one order of reduction, whatever the number of rows,
//! threads or the instruction set. That is what lets the cluster promise the same bits anywhere.

mod batch;
mod collective;
mod combine;
pub mod cpu;
pub mod cuda;
mod device;
mod error;
mod format;
mod norm;
mod operand;
mod sampling;
mod tensor;

pub use batch::{AttentionShape, Input, PAGE_TOKENS, Rope, Segment};
pub use collective::{Offer, Transfer};
pub use combine::{Gating, Pair, Routes, Sums};
pub use device::Device;
pub use error::{Error, Result};
pub use format::{Encoding, MlpShape, WeightFormat};
pub use norm::Norm;
pub use operand::Operand;
pub use sampling::{Adjustment, Draw, Pick, Sampler, Scored};
pub use tensor::{Dtype, Tensor};

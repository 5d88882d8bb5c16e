//! The places that a model's tensors come from, each behind the [`TensorSource`] trait.

mod compressed;
mod located;
mod plain;
mod random;
mod tensor_source;
#[cfg(test)]
mod tests;

pub(crate) use self::compressed::CompressedSource;
pub(crate) use self::located::Located;
pub(crate) use self::plain::PlainSource;
pub(crate) use self::random::{RandomSource, with_skew_bias};
pub use self::random::{random_affine, random_tensor};
pub(crate) use self::tensor_source::{TensorSource, read_apart, read_slices};

//! The parts that a model's layers are made of, and the one driver that runs them.
//!
//! Most layers are two parts: a mixer, such as attention, and a feed-forward. Each [`Part`] has a body,
//! which computes an update, and a residual rule, which reads its input from the residual stream
//! and writes the update back. The [`Driver`] runs parts for serving, for calibration and for the
//! image encoder, and an [`Observer`] can watch it.

mod attention;
mod compressor;
mod delta;
mod driver;
mod feed_forward;
mod history;
mod join;
mod latent;
mod load;
mod lookups;
mod micro_batch;
mod part;
mod products;
mod residual;
mod sparse;
mod streams;
mod weights;
mod workspace;

pub(crate) use driver::{Driver, Observer};
pub(crate) use history::History;
pub(crate) use load::PartLoader;
pub(crate) use micro_batch::{BatchContext, MicroBatch};
pub(crate) use part::{Body, Output, Part};
pub(crate) use residual::{BodyInput, Normalization, SingleStream, copy_rows};
pub(crate) use streams::Merge;
pub(crate) use weights::{Linear, RmsNorm, WeightLoader};
pub(crate) use workspace::Workspace;

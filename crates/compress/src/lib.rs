//! Quantizes a checkpoint, one layer at a time. `docs/compression.md` has the method.
//!
//! [`compress`] takes a [`Source`] and a [`Recipe`], writes a folder that loads like any other
//! checkpoint, and returns a [`Report`] of its size.
//!
//! Start reading at `pipeline.rs`. For palettes, `importance.rs` and `widths.rs` first choose each
//! tensor's bits. Then `files.rs` hands each expert to `mlp.rs`, which collects its calibration
//! statistics, and `rounding.rs` quantizes its matrices.

mod calibration;
mod files;
mod grid;
mod importance;
mod inputs;
mod job;
mod linear;
mod mlp;
mod palette;
mod pipeline;
mod progress;
mod report;
mod rounding;
mod sizes;
#[cfg(test)]
mod tests;
mod widths;

pub use self::calibration::excerpts;
pub use self::inputs::{Recipe, Source};
pub use self::pipeline::compress;
pub use self::report::{Report, Size};

//! The affine formats on the CPU.
//!
//! `panel.rs` has their layout in memory, and `unpack.rs` turns a block of any of them into bytes
//! and floats, with the help of `grid.rs`. `multiply.rs` works on those, so a format adds no tiles
//! of its own.

mod grid;
mod multiply;
mod panel;
mod unpack;

pub(super) use multiply::multiply_strip;
pub(super) use panel::{pack_row, read_row};

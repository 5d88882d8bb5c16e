//! The one forward pass, for every family, device and size of group.
//!
//! `blocks.rs` walks a model's track blocks. `resident.rs` does so for serving, with all weights
//! loaded, and `layerwise.rs` for measuring, with one part loaded at a time.

mod blocks;
mod layerwise;
mod resident;
mod vocabulary;

pub use layerwise::{FeedForward, Layerwise, Watcher};
pub use resident::Forward;
pub(crate) use vocabulary::Inputs;

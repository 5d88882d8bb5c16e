//! The two forms in which a checkpoint is published, each behind the [`Container`] trait.

mod container;
mod find;
mod gguf;
mod place;
mod safetensors;
mod text_folder;

pub(crate) use self::container::{Container, Opening};
pub(crate) use self::find::{find, is_local, pinned, pinned_commit};
pub(crate) use self::gguf::{is_from_gguf, without_fence};
pub(crate) use self::safetensors::read_config;
pub use self::text_folder::TextFolder;

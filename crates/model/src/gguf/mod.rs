//! GGUF files, as llama.cpp writes them.
//!
//! A GGUF model is presented as the checkpoint that it was converted from. `header.rs` reads the
//! headers of its files, `architectures/` makes a `config.json` of their metadata and undoes what
//! the converter did to the tensors, and `text/` makes the tokenizer's files. `choice.rs` finds a
//! model among the files of a folder or a repository.

pub(crate) mod architectures;
mod choice;
mod header;
mod metadata;
mod part;
mod part_names;
mod reader;
mod text;

pub(crate) use self::choice::{choose, has_model};
pub(crate) use self::header::{Header, Purpose};
pub(crate) use self::part_names::part_names;
pub(crate) use self::text::text_files;

//! GGUF files, as llama.cpp writes them.
//!
//! A GGUF model is presented as the checkpoint that it was converted from. `header.rs` parses the
//! files, `architectures/` makes a `config.json` of their metadata and undoes what the converter did
//! to the tensors, and `text/` makes the tokenizer's files.

pub(crate) mod architectures;
mod header;
mod text;

//! Makes a tokenizer's files from a GGUF file's metadata.

use std::collections::BTreeMap;

use super::header::Metadata;

/// Returns `tokenizer.json` and the files that go with it, by name.
pub(crate) fn text_files(_metadata: &Metadata) -> Result<BTreeMap<&'static str, Vec<u8>>, String> {
    Err("no tokenizer is supported yet".into())
}

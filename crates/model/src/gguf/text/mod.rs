//! Makes a tokenizer's files from a GGUF file's metadata.
//!
//! The files describe the tokenizer that the model was converted from, even where llama.cpp only
//! approximates it. Private mode hashes them, so the same metadata must always give the same bytes.

mod byte_level;
mod keys;
mod merges;
mod pre_tokenizers;
mod sentencepiece;
mod settings;
mod tokenizer;
mod vocabulary;

use std::collections::BTreeMap;

use serde::Serialize;

use super::header::Metadata;
use keys::Keys;
use vocabulary::Vocabulary;

const MODEL: &str = "tokenizer.ggml.model";

/// Returns `tokenizer.json` and the files that go with it, by name.
pub(crate) fn text_files(metadata: &Metadata) -> Result<BTreeMap<&'static str, Vec<u8>>, String> {
    let keys = Keys(metadata);
    let model = keys.string(MODEL)?.ok_or_else(|| keys::missing(MODEL))?;
    let (pipeline, default_ids): (tokenizer::ReadPipeline, &[_]) = match model {
        "gpt2" => (byte_level::pipeline, &[]),
        "llama" => (sentencepiece::pipeline, &sentencepiece::DEFAULT_IDS),
        "gemma4" => (sentencepiece::with_listed_merges, &[]),
        _ => {
            return Err(format!(
                "{MODEL} is {}, but only \"gpt2\" (byte-level BPE), \"llama\" (SentencePiece) and \
                 \"gemma4\" are supported",
                keys::quoted(model)
            ));
        }
    };
    let vocabulary = Vocabulary::read(keys, default_ids)?;
    let tokenizer = tokenizer::describe(keys, &vocabulary, pipeline(keys, &vocabulary)?)?;
    Ok(BTreeMap::from([
        ("tokenizer.json", bytes(&tokenizer)?),
        ("tokenizer_config.json", bytes(&settings::tokenizer_config(keys, &vocabulary)?)?),
        ("generation_config.json", bytes(&settings::generation_config(keys, &vocabulary)?)?),
    ]))
}

fn bytes(file: &impl Serialize) -> Result<Vec<u8>, String> {
    serde_json::to_vec(file).map_err(|cause| cause.to_string())
}

#[cfg(test)]
mod tests;

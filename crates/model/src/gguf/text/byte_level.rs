//! Byte-level BPE, which GGUF calls "gpt2".

use serde_json::{Value, json};

use super::keys::{Keys, quoted};
use super::merges;
use super::pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer, Split};
use super::tokenizer::Pipeline;
use super::vocabulary::Vocabulary;

const PRE: &str = "tokenizer.ggml.pre";

pub fn pipeline<'a>(keys: Keys<'a>, vocabulary: &Vocabulary<'a>) -> Result<Pipeline<'a>, String> {
    let pre = pre_tokenizer(keys)?;
    let bytes = json!({
        "type": "ByteLevel",
        "add_prefix_space": keys.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(false),
        "trim_offsets": false,
        "use_regex": pre.ends_with_gpt2,
    });
    let steps: Vec<_> = pre.splits.iter().map(step).chain([bytes.clone()]).collect();
    let merges = match pre.merges_by_rank {
        true => merges::implied(vocabulary)?.into_iter().map(|merge| merge.pair).collect(),
        false => merges::listed(keys, vocabulary)?,
    };
    Ok(Pipeline {
        nfc: pre.nfc,
        normalizers: Vec::new(),
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        merges,
        ignore_merges: pre.ignore_merges,
        byte_fallback: false,
        adds_bos: pre.adds_bos,
        decoder: bytes,
    })
}

fn pre_tokenizer(keys: Keys) -> Result<&'static PreTokenizer, String> {
    let name = match (keys.string(PRE)?, keys.string("general.architecture")?) {
        (None | Some("" | "default"), _) => {
            return Err(format!(
                "{PRE} names no pre-tokenizer, so the file does not say how to split words; \
                 convert the model again with a current llama.cpp"
            ));
        }
        // The converter names a tokenizer by its ids for one sample text, on which Granite's and
        // Refact's agree. Granite's does not split digits off first, which matters after spaces.
        (Some("refact"), Some("granitemoe")) => "gpt-2",
        (Some(name), _) => name,
    };
    PRE_TOKENIZERS.iter().find(|it| it.names.contains(&name)).ok_or_else(|| {
        let mut known: Vec<_> = PRE_TOKENIZERS.iter().flat_map(|it| it.names).copied().collect();
        known.sort_unstable();
        format!("{PRE} is {}, but only these are supported: {}", quoted(name), known.join(", "))
    })
}

fn step(split: &Split) -> Value {
    match split {
        Split::Regex(regex) => json!({
            "type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false,
        }),
        Split::Digits => json!({"type": "Digits", "individual_digits": true}),
    }
}

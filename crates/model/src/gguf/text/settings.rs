//! `tokenizer_config.json` and `generation_config.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::keys::Keys;
use super::vocabulary::Vocabulary;

const TEMPLATE: &str = "tokenizer.chat_template";

/// The roles of tokens that a chat template can name, with its names for them.
const TEMPLATE_TOKENS: [(&str, &str); 6] = [
    ("bos", "bos_token"),
    ("eos", "eos_token"),
    ("unknown", "unk_token"),
    ("padding", "pad_token"),
    ("seperator", "sep_token"),
    ("mask", "mask_token"),
];

/// The keys under `general.sampling` that take any number, with transformers' names for them.
const SAMPLING: [(&str, &str); 4] = [
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// Added tokens that end an answer. The converter keeps only one of a checkpoint's end tokens, so
/// the others have to be known by their text.
const END_TOKENS: [&str; 19] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

pub fn tokenizer_config(keys: Keys, vocabulary: &Vocabulary) -> Result<Value, String> {
    let mut config = Map::new();
    for (role, name) in TEMPLATE_TOKENS {
        config.extend(vocabulary.with_role(role).map(|token| (name.into(), token.text.into())));
    }
    let named = chat_templates(keys)?.into_iter();
    let named: Vec<_> = named.map(|(name, it)| json!({"name": name, "template": it})).collect();
    if !named.is_empty() {
        config.insert("chat_template".into(), named.into());
    }
    Ok(config.into())
}

/// Returns the templates' sources by name.
fn chat_templates(keys: Keys<'_>) -> Result<BTreeMap<&str, &str>, String> {
    let mut templates = BTreeMap::new();
    for key in keys.0.keys() {
        let name = match key.strip_prefix(TEMPLATE) {
            Some("") => Some("default"),
            rest => rest.and_then(|it| it.strip_prefix('.')).filter(|it| *it != "default"),
        };
        let Some(name) = name else { continue };
        // Some files have only the name of a template that is built into llama.cpp, such as
        // "chatml". As Jinja, that word would be the whole prompt of every conversation.
        let source = keys.string(key)?.filter(|source| source.contains('{'));
        templates.extend(source.map(|source| (name, source)));
    }
    Ok(templates)
}

pub fn generation_config(keys: Keys, vocabulary: &Vocabulary) -> Result<Value, String> {
    let mut config = json!({"eos_token_id": end_tokens(vocabulary)});
    for (key, name) in SAMPLING {
        if let Some(value) = keys.number(&format!("general.sampling.{key}"))? {
            config[name] = value.into();
        }
    }
    if let Some(top_k) = keys.integer("general.sampling.top_k")? {
        config["top_k"] = top_k.into();
    }
    if let Some(ids) = keys.integers("tokenizer.ggml.suppress_tokens")? {
        config["suppress_tokens"] = ids.into();
    }
    Ok(config)
}

fn end_tokens(vocabulary: &Vocabulary) -> BTreeSet<u32> {
    // Only added tokens count: Qwen has "</s>" as a normal token, for HTML.
    let added = |text| vocabulary.find(text).filter(|token| token.is_added());
    let has = |text| added(text).is_some();
    let by_role = ["eos", "eot", "eom"].into_iter().filter_map(|role| vocabulary.with_role(role));
    // GLM ends its turn by opening the next one.
    let of_glm = ["<|user|>", "<|observation|>"].into_iter().filter(|_| has("[gMASK]"));
    let by_text = END_TOKENS.into_iter().chain(of_glm).filter_map(added);
    // In Harmony, "<|end|>" ends one message, such as the reasoning before the answer.
    let is_harmony = has("<|return|>") && has("<|call|>");
    let ends = by_role.chain(by_text).filter(|token| !(is_harmony && token.text == "<|end|>"));
    ends.map(|token| token.id).collect()
}

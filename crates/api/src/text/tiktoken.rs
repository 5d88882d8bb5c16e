//! Kimi K2's tokenizer. The hub has its tokens by rank, and the rest only as Python code.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::vocabulary::byte_level_alphabet;

pub const FILE: &str = "tiktoken.model";
pub const CLASS: &str = "TikTokenTokenizer";
/// The number of special tokens, whose ids follow the last rank.
const SPECIAL_TOKENS: usize = 256;

/// Returns the regex that cuts a text into words before their bytes are merged.
fn pattern() -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let word =
        |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = [format!("{upper}*{lower}+"), format!("{upper}+{lower}*")].map(word).join("|");
    format!(
        r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
}

/// Builds the tokenizer. Each line of `file` is a token in base64, and its rank. `config` is the
/// tokenizer's.
pub fn tokenizer(file: &str, config: &Map<String, Value>) -> tokenizers::Result<Tokenizer> {
    let letters: HashMap<u8, char> =
        byte_level_alphabet().into_iter().map(|(c, byte)| (byte, c)).collect();
    let mut tokens = Vec::new();
    for (rank, line) in file.lines().filter(|line| !line.is_empty()).enumerate() {
        let bytes =
            line.strip_suffix(&format!(" {rank}")).and_then(|it| BASE64_STANDARD.decode(it).ok());
        let bytes =
            bytes.ok_or_else(|| format!("the token of rank {rank} is missing or damaged"))?;
        tokens.push(bytes.iter().map(|byte| letters[byte]).collect::<String>());
    }
    let ranks: HashMap<&str, usize> = tokens.iter().map(String::as_str).zip(0..).collect();
    // Any two tokens that make a third are merged, in the order of the third's rank.
    let splits = tokens
        .iter()
        .flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges: Vec<_> =
        splits.filter(|(a, b)| ranks.contains_key(a) && ranks.contains_key(b)).collect();

    let named = config.get("added_tokens_decoder").unwrap_or(&Value::Null);
    let added = (tokens.len()..tokens.len() + SPECIAL_TOKENS).map(|id| {
        let entry = &named[id.to_string()];
        let content = entry["content"]
            .as_str()
            .map_or_else(|| format!("<|reserved_token_{id}|>"), String::from);
        json!({
            "id": id, "content": content, "special": entry["special"].as_bool().unwrap_or(true),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let split = json!({"type": "Split", "pattern": {"Regex": pattern()}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokenizer = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": true},
    });
    tokenizer.to_string().parse()
}

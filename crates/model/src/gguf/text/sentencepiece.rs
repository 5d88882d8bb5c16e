//! SentencePiece's BPE, which GGUF calls "llama", or "gemma4" where the file lists its merges.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::keys::{Keys, quoted};
use super::merges::{self, Implied, Merge};
use super::tokenizer::Pipeline;
use super::vocabulary::{Kind, Vocabulary, check_length};

const SCORES: &str = "tokenizer.ggml.scores";
const SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
/// How SentencePiece writes a space.
const SPACE: char = '▁';

pub const DEFAULT_IDS: [(&str, i64); 3] = [("unknown", 0), ("bos", 1), ("eos", 2)];

pub fn pipeline<'a>(keys: Keys<'a>, vocabulary: &Vocabulary<'a>) -> Result<Pipeline<'a>, String> {
    with_merges(keys, merges_by_score(keys, vocabulary)?)
}

pub fn with_listed_merges<'a>(
    keys: Keys<'a>,
    vocabulary: &Vocabulary<'a>,
) -> Result<Pipeline<'a>, String> {
    with_merges(keys, merges::listed(keys, vocabulary)?)
}

fn with_merges<'a>(keys: Keys, merges: Vec<Merge<'a>>) -> Result<Pipeline<'a>, String> {
    let scheme = match keys.flag("tokenizer.ggml.add_space_prefix")? {
        Some(false) => Some("never"),
        _ => keys.string(SCHEME)?,
    };
    let (normalizers, pre_tokenizer) = match scheme {
        Some("first" | "always" | "never") => {
            let metaspace = json!({
                "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
            });
            (Vec::new(), metaspace)
        }
        Some(other) => return Err(format!("{SCHEME} is {}, which is unknown", quoted(other))),
        // Llama 2's tokenizer and llama.cpp put a space before a text and after each added token,
        // even where one is there already.
        None => {
            let prepend = json!({"type": "Prepend", "prepend": SPACE});
            (vec![prepend, replace(' ', SPACE)], Value::Null)
        }
    };
    let mut decoders =
        vec![replace(SPACE, ' '), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if scheme != Some("never") {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Ok(Pipeline {
        nfc: false,
        normalizers,
        pre_tokenizer,
        merges,
        ignore_merges: false,
        byte_fallback: true,
        adds_bos: true,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
    })
}

fn replace(from: char, to: char) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

/// Orders the merges as transformers does: by the score of their result, and then longest first.
/// Runs of spaces share one score, and so grow from the left as they do in SentencePiece.
fn merges_by_score<'a>(keys: Keys, vocabulary: &Vocabulary<'a>) -> Result<Vec<Merge<'a>>, String> {
    let scores = scores(keys, vocabulary)?;
    let score = |merge: &Implied| scores[merge.id as usize];
    let lengths = |merge: &Implied| Reverse(merge.pair.map(|part| part.chars().count()));
    let mut merges = merges::implied(vocabulary)?;
    merges.sort_by(|a, b| score(b).total_cmp(&score(a)).then_with(|| lengths(a).cmp(&lengths(b))));
    Ok(merges.into_iter().map(|merge| merge.pair).collect())
}

/// Returns a score for each id.
fn scores(keys: Keys, vocabulary: &Vocabulary) -> Result<Vec<f64>, String> {
    let mut scores = keys.numbers(SCORES)?.unwrap_or_else(|| vec![0.0; vocabulary.size()]);
    check_length(SCORES, scores.len(), vocabulary.size())?;
    let normal = || vocabulary.tokens().filter(|token| token.kind == Kind::Normal);
    let first = normal().next().map(|token| scores[token.id as usize]);
    // From a checkpoint without `tokenizer.model`, the converter gives all tokens one score. The
    // trainer numbers tokens by falling score, and Llama and Mistral merge runs of spaces last.
    if normal().all(|token| Some(scores[token.id as usize]) == first) {
        for token in normal() {
            let is_spaces = token.text.chars().all(|character| character == SPACE);
            scores[token.id as usize] = if is_spaces { f64::MIN } else { -f64::from(token.id) };
        }
    }
    Ok(scores)
}

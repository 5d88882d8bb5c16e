//! Tests of the files' contents. `tests/test_gguf_text.py` compares ids with original tokenizers.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::pre_tokenizers::{PRE_TOKENIZERS, Split};
use super::*;

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const GENERATION: &str = "generation_config.json";

/// Returns `base` with `changes`, in which `null` removes a key. A key without a dot is one under
/// `tokenizer.ggml`.
fn metadata(base: Value, changes: Value) -> Metadata {
    let mut metadata = Metadata::new();
    for (key, value) in [base, changes].iter().flat_map(|it| it.as_object().unwrap()) {
        let key = if key.contains('.') { key.clone() } else { format!("tokenizer.ggml.{key}") };
        metadata.insert(key, value.clone());
    }
    metadata.retain(|_, value| !value.is_null());
    metadata
}

fn bpe(changes: Value) -> Metadata {
    let base = json!({
        "model": "gpt2", "pre": "qwen2",
        "tokens": ["a", "b", "ab", "aba", "ba", "[PAD5]", "<s>", "<think>", "<|im_end|>"],
        "token_type": [1, 1, 1, 1, 1, 5, 3, 4, 3],
        "merges": ["a b", "ab a", "b a"],
        "bos_token_id": 6, "eos_token_id": 8,
    });
    metadata(base, changes)
}

fn sentencepiece(changes: Value) -> Metadata {
    let base = json!({
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", "<0x0A>", "▁▁", "▁a", "aa", "▁▁▁", "▁", "a"],
        "token_type": [2, 3, 3, 6, 1, 1, 1, 1, 1, 1],
        "scores": [0, 0, 0, 0, -1e9, -2, -1, -1e9, -1e9, -3],
    });
    metadata(base, changes)
}

fn file(metadata: &Metadata, name: &str) -> Value {
    serde_json::from_slice(&text_files(metadata).unwrap()[name]).unwrap()
}

#[test]
fn tokens_keep_their_ids_and_kinds() {
    let vocab = json!({
        "a": 0, "b": 1, "ab": 2, "aba": 3, "ba": 4, "<s>": 6, "<think>": 7, "<|im_end|>": 8,
    });
    // The second list has padding as an added token, and BOS as a normal one.
    for types in [[1, 1, 1, 1, 1, 5, 3, 4, 3], [1, 1, 1, 1, 1, 4, 1, 4, 3]] {
        let tokenizer = file(&bpe(json!({"token_type": types})), TOKENIZER);
        assert_eq!(tokenizer["model"]["vocab"], vocab);
        let added = tokenizer["added_tokens"].as_array().unwrap().iter();
        let added: Value = added.map(|it| json!([it["id"], it["special"]])).collect();
        assert_eq!(added, json!([[6, true], [7, false], [8, true]]));
    }
}

#[test]
fn no_word_becomes_a_trailing_added_token() {
    let listed = |tokens: &[&str], types: &[u8], merges: &[&str]| {
        let changes =
            json!({"pre": "glm4", "tokens": tokens, "token_type": types, "merges": merges});
        file(&bpe(changes), TOKENIZER)["model"]["vocab"].as_object().unwrap().len()
    };
    assert_eq!(listed(&["a", "b", "/nothink", "[PAD3]"], &[1, 1, 3, 5], &[]), 2);
    // The added token stays where a merge makes it, or where it would get another id.
    assert_eq!(listed(&["a", "b", "ab", "/nothink"], &[1, 1, 4, 3], &["a b"]), 3);
    assert_eq!(listed(&["a", "b", "[PAD2]", "/nothink"], &[1, 1, 5, 3], &[]), 3);
}

#[test]
fn bos_and_eos_are_added_as_the_file_or_else_the_tokenizer_says() {
    let framing = |metadata: Metadata| -> Value {
        let steps = file(&metadata, TOKENIZER)["post_processor"]["single"].clone();
        let steps = steps.as_array().into_iter().flatten();
        steps.map(|step| step["SpecialToken"]["id"].as_str().unwrap_or("text")).collect()
    };
    assert_eq!(framing(bpe(json!({}))), json!([]));
    assert_eq!(framing(bpe(json!({"add_eos_token": true}))), json!(["text", "<|im_end|>"]));
    assert_eq!(framing(bpe(json!({"pre": "llama-bpe"}))), json!(["<s>", "text"]));
    assert_eq!(framing(bpe(json!({"pre": "llama-bpe", "add_bos_token": false}))), json!([]));
    assert_eq!(framing(sentencepiece(json!({}))), json!(["<s>", "text"]));
}

#[test]
fn end_tokens_are_found_by_role_and_by_text() {
    let check = |control: &[&str], mut roles: Value, expected: &[&str]| {
        let tokens = [&["</s>", "x"], control].concat();
        roles["token_type"] = (0..tokens.len()).map(|id| if id < 2 { 1 } else { 3 }).collect();
        let base = json!({"model": "llama", "tokens": tokens, "bos_token_id": -1, "eos_token_id": 2,
            "unknown_token_id": u32::MAX});
        let ids = file(&metadata(base, roles), GENERATION)["eos_token_id"].clone();
        let ids: Vec<usize> = serde_json::from_value(ids).unwrap();
        assert_eq!(ids.into_iter().map(|id| tokens[id]).collect::<Vec<_>>(), expected);
    };
    let llama = ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>", "<|python_tag|>"];
    check(&llama, json!({}), &llama[..3]);
    let harmony = ["<|return|>", "<|call|>", "<|endoftext|>", "<|end|>"];
    check(&harmony, json!({}), &harmony[..3]);
    check(&harmony, json!({"eot_token_id": 5}), &harmony[..3]);
    let phi = ["<|endoftext|>", "<|end|>", "<|user|>"];
    check(&phi, json!({}), &phi[..2]);
    let glm = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"];
    check(&glm, json!({}), &glm[..3]);
    let gemma = ["<eos>", "<turn|>", "<|tool_response>", "<|turn>", "<tool_call|>"];
    check(&gemma, json!({}), &gemma[..3]);
    let minimax = ["<one>", "[e~[", "]~b]"];
    check(&minimax, json!({}), &minimax[..2]);
    let unusual = ["<one>", "<two>", "<three>", "<|fim_pad|>"];
    check(&unusual, json!({"eot_token_id": 3, "eom_token_id": 4}), &unusual[..3]);
}

#[test]
fn merges_follow_scores_or_ranks() {
    let merges = |metadata: Metadata| file(&metadata, TOKENIZER)["model"]["merges"].clone();
    assert_eq!(
        merges(sentencepiece(json!({}))),
        json!([["a", "a"], ["▁", "a"], ["▁▁", "▁"], ["▁", "▁▁"], ["▁", "▁"]])
    );
    assert_eq!(
        merges(sentencepiece(json!({"scores": vec![-1000; 10]}))),
        json!([["▁", "a"], ["a", "a"], ["▁▁", "▁"], ["▁", "▁▁"], ["▁", "▁"]])
    );
    assert_eq!(
        merges(bpe(json!({"pre": "kimi-k2", "merges": null}))),
        json!([["a", "b"], ["a", "ba"], ["ab", "a"], ["b", "a"]])
    );
}

#[test]
fn templates_and_sampling_defaults_are_passed_on() {
    let metadata = bpe(json!({
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.chat_templates": ["tool_use"],
        "general.sampling.temp": 0.5, "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.25,
    }));
    let templates = json!([
        {"name": "default", "template": "{{ messages }}"},
        {"name": "tool_use", "template": "{{ tools }}"},
    ]);
    assert_eq!(
        file(&metadata, CONFIG),
        json!({"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": templates})
    );
    assert_eq!(
        file(&metadata, GENERATION),
        json!({"eos_token_id": [8], "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25})
    );
    let built_in = bpe(json!({"tokenizer.chat_template": "chatml"}));
    assert_eq!(file(&built_in, CONFIG).get("chat_template"), None);
}

#[test]
fn every_pre_tokenizer_has_one_row_and_valid_expressions() {
    let names: Vec<_> = PRE_TOKENIZERS.iter().flat_map(|it| it.names).collect();
    assert_eq!(std::collections::BTreeSet::from_iter(&names).len(), names.len());
    for split in PRE_TOKENIZERS.iter().flat_map(|it| it.splits) {
        if let Split::Regex(regex) = split {
            fancy_regex::Expr::parse_tree(regex).unwrap();
        }
    }
}

/// Private mode's checksums cover these bytes, so a change makes every stored policy wrong.
#[test]
fn the_bytes_are_fixed_whatever_the_order_of_the_keys() {
    let names = PRE_TOKENIZERS.iter().map(|it| it.names[0]).filter(|&name| name != "minimax-m2");
    let settings = json!({
        "tokenizer.chat_template.b": "{b}", "tokenizer.chat_template.a": "{a}",
        "general.sampling.top_p": 0.95, "general.sampling.temp": 0.6, "add_eos_token": true,
    });
    let scheme = json!({"tokenizer.ggml.metaspace.prepend_scheme": "first"});
    let others = [bpe(settings.clone()), sentencepiece(settings), sentencepiece(scheme)];
    let digest = |all: Vec<Metadata>| {
        let mut digest = Sha256::new();
        for metadata in all {
            let files = text_files(&metadata).unwrap();
            assert_eq!(text_files(&metadata.into_iter().rev().collect()).unwrap(), files);
            files.values().for_each(|bytes| digest.update(bytes));
        }
        hex::encode(&digest.finalize()[..8])
    };
    let all = names.map(|name| bpe(json!({"pre": name}))).chain(others);
    assert_eq!(digest(all.collect()), "c09d89f9d0f40bee");
    assert_eq!(digest(vec![bpe(json!({"pre": "minimax-m2"}))]), "ae24fb1ef1975603");
}

#[test]
fn bad_metadata_is_refused_with_its_cause() {
    let one_token = |text: String, kind: u8| {
        sentencepiece(json!({"tokens": [text], "token_type": [kind], "scores": [0]}))
    };
    let cases = [
        (bpe(json!({"model": null})), "tokenizer.ggml.model is missing"),
        (bpe(json!({"model": "bert"})), "tokenizer.ggml.model is \"bert\""),
        (bpe(json!({"pre": "novel"})), "tokenizer.ggml.pre is \"novel\""),
        (bpe(json!({"pre": "é".repeat(999)})), "éé\"..., but only"),
        (bpe(json!({"pre": null})), "names no pre-tokenizer"),
        (bpe(json!({"tokens": []})), "has 0 tokens"),
        (bpe(json!({"tokens": ["a", 1]})), "tokens is not an array of strings"),
        (bpe(json!({"tokens": ["a", "a"], "token_type": null})), "\"a\" twice, as 0 and 1"),
        (bpe(json!({"token_type": [1]})), "token_type has 1 entries, but there are 9 tokens"),
        (bpe(json!({"token_type": vec![7; 9]})), "token 0 the unknown type 7"),
        (bpe(json!({"merges": null})), "merges is missing"),
        (bpe(json!({"merges": ["ab"]})), "\"ab\" at 0, which is not a pair"),
        (bpe(json!({"merges": ["a b", "a c"]})), "at 1, but \"c\" is not a token"),
        (bpe(json!({"merges": ["a "]})), "\"\" is not a token"),
        (bpe(json!({"merges": ["<|im_end|> a"]})), "\"<|im_end|>a\" is not a token"),
        (bpe(json!({"eos_token_id": "8"})), "eos_token_id is not an integer"),
        (bpe(json!({"add_bos_token": true, "bos_token_id": 9})), "bos_token_id names no token"),
        (bpe(json!({"tokenizer.ggml.normalizer.lowercase": true})), "lowercase is true"),
        (bpe(json!({"tokenizer.chat_template": [1]})), "chat_template is not a string"),
        (sentencepiece(json!({"scores": [0]})), "scores has 1 entries"),
        (sentencepiece(json!({"tokenizer.ggml.metaspace.prepend_scheme": "x"})), "is \"x\""),
        (one_token("a".repeat(1 << 15), 1), "too long to derive merges"),
        (one_token("a".repeat(5 << 20), 3), "bytes of added tokens"),
    ];
    for (metadata, cause) in cases {
        let error = text_files(&metadata).unwrap_err();
        assert!(error.contains(cause), "{error:?} lacks {cause:?}");
    }
}

#[test]
fn no_value_in_any_place_makes_a_panic() {
    let values = json!([null, true, -1, 0, 3, 5, u64::MAX, 0.5, "", " ", "▁", "a", [], [[]], [""]]);
    for metadata in [bpe(json!({})), bpe(json!({"pre": "kimi-k2"})), sentencepiece(json!({}))] {
        for (key, original) in &metadata {
            let entries = (0..original.as_array().map_or(0, Vec::len)).map(|at| format!("/{at}"));
            for place in entries.chain([String::new()]) {
                for value in values.as_array().unwrap() {
                    let mut damaged = metadata.clone();
                    *damaged[key].pointer_mut(&place).unwrap() = value.clone();
                    drop(text_files(&damaged));
                }
            }
        }
    }
}

//! Windows must give the ids of the library's own `encode`.

use std::cell::Cell;

use rand::prelude::*;
use serde_json::{Value, json};
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;

use super::*;

const SMALL: Sizes = Sizes { window_bytes: 256, max_window_bytes: 1 << 20, margin_bytes: 16 };
const PIECES: [&str; 22] = [
    "a", "b", "ab", " a", "A", "Ba", "'s", " ", "  ", "\n", "\r\n", "\t", "1", "23", "!", "/", "é",
    "e\u{301}", "中", "🚂", "<s>", "<mask>",
];
const LLAMA_3: &str = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const BY_CASE: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]+[\p{Ll}\p{Lo}\p{M}]*|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Returns a text of mostly short words, and some runs that are longer than a window.
fn sample(random: &mut StdRng, pieces: usize) -> String {
    let piece = |_| {
        let times = if random.random_ratio(1, 40) { random.random_range(2..400) } else { 1 };
        PIECES.choose(random).unwrap().repeat(times)
    };
    (0..pieces).map(piece).collect()
}

fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true,
        "use_regex": use_regex})
}

fn split_by(patterns: &[&str]) -> Value {
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps: Vec<_> = patterns.iter().map(split).chain([byte_level(false, false)]).collect();
    json!({"type": "Sequence", "pretokenizers": steps})
}

fn trained(normalizer: Value, pre_tokenizer: Value, lstrip: bool) -> Tokenizer {
    let settings = json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "vocab": {}, "merges": []}});
    let mut tokenizer: Tokenizer = settings.to_string().parse().unwrap();
    let trainer = BpeTrainer::builder().vocab_size(200).show_progress(false).build();
    let text = sample(&mut StdRng::seed_from_u64(0), 2000);
    tokenizer.train(&mut TrainerWrapper::from(trainer), [text].iter()).unwrap();
    let added = |text| tokenizers::AddedToken::from(text, true);
    tokenizer.add_special_tokens([added("<s>"), added("<mask>").lstrip(lstrip)]).unwrap();
    tokenizer
}

#[test]
fn windows_give_the_ids_of_the_whole_text() {
    let metaspace = |split| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": split});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]});
    let kinds = [
        (Value::Null, byte_level(false, true), false),
        (Value::Null, byte_level(true, true), true),
        (json!({"type": "NFC"}), split_by(&[LLAMA_3]), false),
        (Value::Null, split_by(&[BY_CASE]), false),
        (Value::Null, split_by(&[r"\p{N}{1,3}", "中+", LLAMA_3]), false),
        (Value::Null, metaspace(false), false),
        (Value::Null, metaspace(true), true),
        (prepend, Value::Null, false),
    ];
    for (kind, (normalizer, pre_tokenizer, lstrip)) in kinds.into_iter().enumerate() {
        let tokenizer = trained(normalizer, pre_tokenizer, lstrip);
        let encoder = TextEncoder { sizes: SMALL, ..TextEncoder::new(tokenizer.clone()).unwrap() };
        for seed in 0..4 {
            let text = sample(&mut StdRng::seed_from_u64(seed), 1000);
            let largest = Cell::new(0);
            let note = |bytes: usize| {
                largest.set(bytes.max(largest.get()));
                Ok(())
            };
            let ids = encoder.encode(&text, false, &note).unwrap().ids;
            assert!(ids == tokenizer.encode(&*text, false).unwrap().get_ids(), "{kind}, {seed}");
            assert!(largest.get() < MEMORY_PER_BYTE * text.len(), "{kind}, {seed}: one window");
        }
    }
}

#[test]
fn a_word_over_the_largest_window_is_exact_or_refused() {
    let tokenizer = trained(Value::Null, split_by(&[LLAMA_3]), false);
    let sizes = Sizes { max_window_bytes: 4096, ..SMALL };
    let encoder = TextEncoder { sizes, ..TextEncoder::new(tokenizer.clone()).unwrap() };
    let encode = |text: &str| encoder.encode(text, false, &|_| Ok(()));
    for run in ["a", "ab", "!/", "1"] {
        let text = format!("a b {} b", run.repeat(5001));
        assert_eq!(encode(&text).unwrap().ids, tokenizer.encode(text, false).unwrap().get_ids());
    }
    let refusal = encode(&" ".repeat(5000)).err().unwrap();
    assert!(refusal.to_string().contains("4096 bytes with hardly a word boundary"));
}

#[test]
fn a_split_at_spaces_that_the_normalizer_has_replaced_is_no_limit_on_a_text() {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let at_spaces = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let tokenizer = trained(replace, at_spaces, false);
    let sizes = Sizes { max_window_bytes: 4096, ..SMALL };
    let encoder = TextEncoder { sizes, ..TextEncoder::new(tokenizer.clone()).unwrap() };
    let text = "a ab! é 1\n".repeat(2000);
    let ids = encoder.encode(&text, false, &|_| Ok(())).unwrap().ids;
    assert_eq!(ids, tokenizer.encode(text, false).unwrap().get_ids());
}

//! Small checkpoint folders.

use serde_json::{Map, Value, json};

use crate::{LoadError, TextModel};

// In the byte-level tokenizer, an id below 256 is that byte.
pub const BEGIN: u32 = 256;
pub const END: u32 = 257;
pub const PAD: u32 = 258;
pub const FIRST_PIECE: u32 = 259;
/// Tokens from `FIRST_PIECE` on, which only the backend produces. `€` is E2 82 AC.
pub const PIECES: [&[u8]; 6] = [b"ab", b"ba", b"aab", b"a\xE2", b"\x82\xAC", b"\xACb"];
pub const FIRST_ADDED: u32 = FIRST_PIECE + PIECES.len() as u32;
pub const VOCAB_SIZE: usize = 300;

pub const TEMPLATE: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\
    {% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";

pub fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn added_token(id: u32, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true, "single_word": false,
        "lstrip": false, "rstrip": false, "normalized": false})
}

fn begin_processor(id: u32) -> Value {
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({"type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}}})
}

fn numbered(pieces: impl Iterator<Item = String>) -> Map<String, Value> {
    pieces.enumerate().map(|(id, piece)| (piece, id.into())).collect()
}

pub fn byte_level_tokenizer() -> Value {
    let letter = |&byte: &u8| {
        let byte = u32::from(byte);
        let shift = match byte {
            0..=32 => 256,
            127..=160 => 162,
            173 => 150,
            _ => 0,
        };
        char::from_u32(byte + shift).unwrap()
    };
    let bytes = (0..=255).map(|byte| letter(&byte).to_string());
    let specials = ["<s>", "</s>", "<pad>"].map(String::from);
    let pieces = PIECES.map(|piece| piece.iter().map(letter).collect());
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
        "use_regex": false});
    json!({
        "added_tokens": [added_token(BEGIN, "<s>"), added_token(END, "</s>"), added_token(PAD, "<pad>")],
        "pre_tokenizer": step, "decoder": step, "post_processor": begin_processor(BEGIN),
        "model": {"type": "BPE", "vocab": numbered(bytes.chain(specials).chain(pieces)), "merges": []},
    })
}

/// Returns the byte-level tokenizer with more special tokens, from `FIRST_ADDED` on.
pub fn tokenizer_with(names: &[&str]) -> Value {
    let mut tokenizer = byte_level_tokenizer();
    let added = (FIRST_ADDED..).zip(names).map(|(id, name)| added_token(id, name));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    tokenizer
}

/// Returns a SentencePiece tokenizer with the ids 0 `<s>`, 1 `▁`, 2 `a`, 3 `b`, 4 `▁a`, 5 `▁b`,
/// then the three bytes of `€`.
pub fn sentencepiece_tokenizer() -> Value {
    let pieces = ["<s>", "▁", "a", "b", "▁a", "▁b", "<0xE2>", "<0x82>", "<0xAC>"];
    json!({
        "added_tokens": [added_token(0, "<s>")],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "post_processor": begin_processor(0),
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a", "▁ b"],
            "vocab": numbered(pieces.into_iter().map(String::from))},
    })
}

/// Loads the byte-level tokenizer with `files` beside or over it. A string is written as it is.
pub fn load(files: Value, vocab_size: usize) -> Result<TextModel, LoadError> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &Value| {
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    write("tokenizer.json", &byte_level_tokenizer());
    files.as_object().unwrap().iter().for_each(|(name, content)| write(name, content));
    TextModel::load(folder.path(), vocab_size)
}

pub fn model(files: Value) -> TextModel {
    load(files, VOCAB_SIZE).unwrap()
}

pub fn model_with_template(template: &str) -> TextModel {
    model(json!({"tokenizer_config.json": {"chat_template": template, "eos_token": "</s>"}}))
}

//! The shape of `tokenizer.json`, and the parts of it that all kinds of tokenizer share.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::keys::Keys;
use super::merges::{self, Merge};
use super::vocabulary::{Kind, Token, Vocabulary};

/// Normalizers that the metadata can ask for, and that only embedding models have.
const REFUSED: [&str; 2] =
    ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"];

/// The parts in which byte-level BPE and SentencePiece differ.
pub struct Pipeline<'a> {
    /// Whether text is brought into NFC, unless the file says.
    pub nfc: bool,
    /// The normalizers that follow NFC.
    pub normalizers: Vec<Value>,
    pub pre_tokenizer: Value,
    pub merges: Vec<Merge<'a>>,
    /// Whether a word that is a token becomes that token, even if the merges would not make it.
    pub ignore_merges: bool,
    /// Whether a character without a token becomes its bytes' tokens, or else the unknown token.
    pub byte_fallback: bool,
    /// Whether BOS goes before a text, unless the file says.
    pub adds_bos: bool,
    pub decoder: Value,
}

pub type ReadPipeline = for<'a> fn(Keys<'a>, &Vocabulary<'a>) -> Result<Pipeline<'a>, String>;

#[derive(Serialize)]
pub struct Tokenizer<'a> {
    version: &'static str,
    added_tokens: Vec<AddedToken<'a>>,
    normalizer: Option<Value>,
    pre_tokenizer: Value,
    post_processor: Option<Value>,
    decoder: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
struct AddedToken<'a> {
    id: u32,
    content: &'a str,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "ids_by_text")]
    vocab: Vec<&'a Token<'a>>,
    merges: Vec<Merge<'a>>,
}

fn ids_by_text<S: Serializer>(tokens: &[&Token], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().map(|token| (token.text, token.id)))
}

/// Returns the contents of `tokenizer.json`.
pub fn describe<'a>(
    keys: Keys,
    vocabulary: &'a Vocabulary,
    pipeline: Pipeline<'a>,
) -> Result<Tokenizer<'a>, String> {
    for key in REFUSED {
        if keys.flag(key)? == Some(true) {
            return Err(format!("{key} is true, which is not supported"));
        }
    }
    let nfc = keys.flag("tokenizer.ggml.normalizer.nfc")?.unwrap_or(pipeline.nfc);
    let normalizers = nfc.then(|| json!({"type": "NFC"})).into_iter().chain(pipeline.normalizers);
    let normalizers: Vec<_> = normalizers.collect();
    let added = vocabulary.tokens().filter(|token| token.is_added()).map(|token| AddedToken {
        id: token.id,
        content: token.text,
        single_word: false,
        lstrip: false,
        rstrip: false,
        normalized: false,
        special: token.kind == Kind::Control,
    });
    let bos = framing_token(keys, vocabulary, "bos", pipeline.adds_bos)?;
    let eos = framing_token(keys, vocabulary, "eos", false)?;
    let unknown = vocabulary.with_role("unknown").filter(|_| pipeline.byte_fallback);
    let vocab = match pipeline.ignore_merges {
        true => without_trailing_added(vocabulary, &pipeline.merges),
        false => vocabulary.tokens().collect(),
    };
    Ok(Tokenizer {
        version: "1.0",
        added_tokens: added.collect(),
        normalizer: (!normalizers.is_empty())
            .then(|| json!({"type": "Sequence", "normalizers": normalizers})),
        pre_tokenizer: pipeline.pre_tokenizer,
        post_processor: post_processor(bos, eos),
        decoder: pipeline.decoder,
        model: Bpe {
            unk_token: unknown.map(|token| token.text),
            fuse_unk: pipeline.byte_fallback,
            byte_fallback: pipeline.byte_fallback,
            ignore_merges: pipeline.ignore_merges,
            vocab,
            merges: pipeline.merges,
        },
    })
}

/// Returns the tokens that BPE itself needs. Under `ignore_merges`, a word becomes any token that
/// BPE knows, so an added one such as GLM's "/nothink" could not be escaped.
///
/// The `tokenizers` crate gives an added token that BPE lacks the next free id, whatever the file
/// says. So only those at the end can be left out, and only if no unused id lies before them.
fn without_trailing_added<'a>(vocabulary: &'a Vocabulary, merges: &[Merge]) -> Vec<&'a Token<'a>> {
    let mut tokens: Vec<_> = vocabulary.tokens().collect();
    if tokens.last().is_some_and(|last| last.id as usize + 1 == tokens.len()) {
        let last_merged = merges::last_id(merges, vocabulary);
        while tokens.pop_if(|token| token.is_added() && Some(token.id) > last_merged).is_some() {}
    }
    tokens
}

/// Returns the token with this role, if it is added to every text.
fn framing_token<'a>(
    keys: Keys,
    vocabulary: &'a Vocabulary,
    role: &str,
    by_default: bool,
) -> Result<Option<&'a Token<'a>>, String> {
    let key = format!("tokenizer.ggml.add_{role}_token");
    match (keys.flag(&key)?, vocabulary.with_role(role)) {
        (Some(true), None) => {
            Err(format!("{key} is true, but tokenizer.ggml.{role}_token_id names no token"))
        }
        (is_added, token) => Ok(token.filter(|_| is_added.unwrap_or(by_default))),
    }
}

fn post_processor(bos: Option<&Token>, eos: Option<&Token>) -> Option<Value> {
    bos.or(eos)?;
    let step = |token: &Token| json!({"SpecialToken": {"id": token.text, "type_id": 0}});
    let framed = |name: &str| {
        let text = json!({"Sequence": {"id": name, "type_id": 0}});
        bos.map(step).into_iter().chain([text]).chain(eos.map(step))
    };
    let entry =
        |&Token { id, text, .. }| (text, json!({"id": text, "ids": [id], "tokens": [text]}));
    Some(json!({
        "type": "TemplateProcessing",
        "single": Value::from_iter(framed("A")),
        "pair": Value::from_iter(framed("A").chain(framed("B"))),
        "special_tokens": Value::from_iter(bos.into_iter().chain(eos).map(entry)),
    }))
}

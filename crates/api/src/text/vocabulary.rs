//! The bytes of every token.
//!
//! The tokenizer's own decoder gives only whole strings, so it cannot tell the bytes of a token
//! that holds part of a character. This table can, and makes decoding a look-up.

use std::borrow::Cow;
use std::collections::HashMap;

use tokenizers::{Decoder as _, DecoderWrapper, Tokenizer};

pub struct Vocabulary {
    tokens: Vec<Token>,
    /// Whether decoding drops a first space. SentencePiece puts a space before a text, which
    /// decoding must take away again.
    pub(super) drops_first_space: bool,
}

#[derive(Default)]
struct Token {
    bytes: Box<[u8]>,
    special: bool,
}

impl Vocabulary {
    pub(super) fn new(tokenizer: &Tokenizer, vocab_size: usize) -> tokenizers::Result<Self> {
        let decoder = tokenizer.get_decoder();
        let has = |is_step| decoder.is_some_and(|decoder| has_step(decoder, is_step));
        let byte_level = has(|step| matches!(step, DecoderWrapper::ByteLevel(_)));
        let byte_fallback = has(|step| matches!(step, DecoderWrapper::ByteFallback(_)));
        let decode = |pieces: &[&str]| match decoder {
            Some(decoder) => decoder.decode(pieces.iter().map(|&piece| piece.into()).collect()),
            None => Ok(pieces.join(" ")),
        };
        let alphabet = byte_level_alphabet();
        let added = tokenizer.get_added_tokens_decoder();

        let mut tokens = Vec::with_capacity(vocab_size);
        let mut drops_first_space = None;
        for id in (0..=u32::MAX).take(vocab_size) {
            let Some(piece) = tokenizer.id_to_token(id) else {
                tokens.push(Token::default());
                continue;
            };
            let bytes = if byte_level && added.contains_key(&id) {
                piece.into_bytes()
            } else if byte_level {
                let bytes: Option<_> = piece.chars().map(|c| alphabet.get(&c).copied()).collect();
                bytes.unwrap_or_else(|| piece.into_bytes())
            } else if let Some(byte) = fallback_byte(&piece).filter(|_| byte_fallback) {
                vec![byte]
            } else {
                // Decoders treat a text's first token apart, so decode this one as a second.
                let pair = decode(&["a", &piece])?;
                let text = pair.strip_prefix('a').unwrap_or(&pair);
                if drops_first_space.is_none() && text.starts_with(' ') && !piece.starts_with(' ') {
                    // Llama 2's first such token is two spaces, of which one remains.
                    drops_first_space = Some(decode(&[&piece])? != text);
                }
                text.into()
            };
            let special = added.get(&id).is_some_and(|token| token.special);
            tokens.push(Token { bytes: bytes.into(), special });
        }
        Ok(Self { tokens, drops_first_space: drops_first_space.unwrap_or(false) })
    }

    /// Returns the number of tokens, which is the width of the logits.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// Returns a token's bytes, which are empty for an id that the tokenizer does not know.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize).map_or(&[], |token| &token.bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokens.get(id as usize).is_some_and(|token| token.special)
    }

    /// Returns the token's name in logprobs. Parts of characters are spelt out as OpenAI spells
    /// them, which keeps them distinct as keys.
    pub fn label(&self, id: u32) -> Cow<'_, str> {
        let bytes = self.bytes(id);
        match str::from_utf8(bytes) {
            Ok(text) => text.into(),
            Err(_) => {
                let escaped: String = bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect();
                format!("bytes:{escaped}").into()
            }
        }
    }
}

fn has_step(decoder: &DecoderWrapper, is_step: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => {
            steps.get_decoders().iter().any(|step| has_step(step, is_step))
        }
        step => is_step(step),
    }
}

/// Returns the byte of each character of a byte-level vocabulary. Such vocabularies write printable
/// bytes as themselves, and the rest, in order, as the characters from U+0100 on.
pub(super) fn byte_level_alphabet() -> HashMap<char, u8> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let (kept, moved): (Vec<u8>, Vec<u8>) = (0..=u8::MAX).partition(printable);
    let kept = kept.into_iter().map(|byte| (char::from(byte), byte));
    kept.chain(('\u{100}'..).zip(moved)).collect()
}

/// Returns the byte of a token such as `<0xE2>`.
fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|it| it.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

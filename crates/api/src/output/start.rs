//! The state in which a prompt leaves the choices that answer it.

use std::sync::Arc;

use super::ReasoningSplitter;
use crate::calls::{CallContext, CallParser};
use crate::text::{Decoder, Vocabulary};

#[derive(Clone)]
pub struct ChoiceStart {
    /// The decoder as the prompt leaves it, which decides a leading space or a split character.
    pub(super) decoder: Decoder,
    pub(super) splitter: ReasoningSplitter,
    pub(super) parser: Option<CallParser>,
    pub(super) characters: usize,
    pub(super) echo: Option<Arc<Echo>>,
}

pub(super) struct Echo {
    pub text: String,
    /// Each token's id, and its offset into `text` in characters.
    pub tokens: Vec<(u32, usize)>,
}

impl ChoiceStart {
    /// Decodes a prompt. `text` is the prompt as the client wrote it, which lacks the first
    /// `added_tokens`.
    pub fn new(
        vocabulary: &Vocabulary,
        tokens: &[u32],
        added_tokens: usize,
        text: Option<String>,
        echo: bool,
        splitter: ReasoningSplitter,
    ) -> Self {
        let mut decoder = Decoder::default();
        let mut decoded = String::new();
        let mut characters = 0;
        let mut placed = Vec::with_capacity(tokens.len());
        // A tokenizer that normalizes may decode to more than was written.
        let written = text.as_ref().map(|text| text.chars().count());
        for (position, &id) in tokens.iter().enumerate() {
            placed.push((id, characters.min(written.unwrap_or(usize::MAX))));
            if position >= added_tokens {
                let start = decoded.len();
                decoder.push(vocabulary, id, &mut decoded);
                characters += decoded[start..].chars().count();
            }
        }
        let echo = echo.then(|| Arc::new(Echo { text: text.unwrap_or(decoded), tokens: placed }));
        Self { decoder, splitter, parser: None, characters: written.unwrap_or(characters), echo }
    }

    pub fn with_calls(mut self, call_context: Option<Arc<CallContext>>) -> Self {
        self.splitter.takes_calls = call_context.is_some();
        Self { parser: call_context.map(CallParser::new), ..self }
    }
}

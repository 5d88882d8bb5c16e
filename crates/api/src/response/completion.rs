//! The choices of `/v1/completions`, with OpenAI's legacy logprobs.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use trackyard_generation::ScoredToken;

use super::choices::{ChoiceFormat, finish_reason, json_logprob};
use crate::output::Delta;
use crate::text::Vocabulary;

pub struct Completion;

impl ChoiceFormat for Completion {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn choice<'a>(
        index: usize,
        whole: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize {
        let logprobs = logprobs.map(|vocabulary| Logprobs::new(whole, vocabulary));
        Choice { index, text: &whole.text, logprobs, finish_reason: finish_reason(whole) }
    }

    fn chunk<'a>(
        index: usize,
        delta: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize {
        Self::choice(index, delta, logprobs)
    }

    fn opening_chunk(_index: usize) -> Option<serde_json::Value> {
        None
    }
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: &'a str,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Logprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Alternatives<'a>>>,
    text_offset: Vec<usize>,
}

impl<'a> Logprobs<'a> {
    fn new(delta: &'a Delta, vocabulary: &'a Vocabulary) -> Self {
        let mut logprobs = Self::default();
        for token in &delta.tokens {
            let score = token.score.as_ref();
            logprobs.tokens.push(vocabulary.label(token.id));
            logprobs.token_logprobs.push(score.map(|score| json_logprob(score.logprob)));
            logprobs.top_logprobs.push(score.map(|score| Alternatives { score, vocabulary }));
            logprobs.text_offset.push(token.offset);
        }
        logprobs
    }
}

/// The likeliest tokens and the chosen one, as a map from text to logprob.
struct Alternatives<'a> {
    score: &'a ScoredToken,
    vocabulary: &'a Vocabulary,
}

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ScoredToken { id, logprob, top } = self.score;
        let mut entries = Vec::with_capacity(top.len() + 1);
        for &(id, logprob) in top.iter().chain(&[(*id, *logprob)]) {
            let label = self.vocabulary.label(id);
            // Of tokens with one text, the likeliest stays: harnesses look for the maximum.
            if entries.iter().all(|(known, _)| *known != label) {
                entries.push((label, json_logprob(logprob)));
            }
        }
        serializer.collect_map(entries)
    }
}

//! A server's predictions for a text, from `/v1/completions` with `echo`.
//!
//! The API has no tokenizer. So a prompt is a little longer than a chunk, and the next starts where
//! the server says that the chunk's tokens end.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use crate::predictions::MAX_BYTES_PER_TOKEN;
use crate::{Chunking, Prediction, Server, Tally};

#[derive(Deserialize)]
struct Choice {
    text: String,
    logprobs: Logprobs,
}

#[derive(Deserialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    text_offset: Vec<usize>,
}

/// The tokens and the scored predictions of each chunk, as a server has echoed them.
pub struct Echoes(Vec<Chunk>);

struct Chunk {
    tokens: Vec<String>,
    predictions: Vec<Prediction>,
}

async fn echo(server: &impl Server, prompt: &str, alternatives: u8) -> Result<Choice> {
    let body = json!({"prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": alternatives});
    let choice = Choice::deserialize(&server.post("/v1/completions", body).await?["choices"][0]);
    let choice = choice.ok().filter(|it| !it.logprobs.tokens.is_empty());
    choice.context("the server gives no logprobs for a prompt, which --text needs")
}

impl Logprobs {
    fn into_chunk(mut self, chunking: Chunking) -> Option<Chunk> {
        let prediction = |at: usize| {
            Some(Prediction::Listed(
                self.top_logprobs.get_mut(at + 1)?.take()?,
                (*self.token_logprobs.get(at + 1)?)?,
            ))
        };
        let predictions = chunking.scored().map(prediction).collect::<Option<_>>()?;
        self.tokens.truncate(chunking.tokens);
        Some(Chunk { tokens: self.tokens, predictions })
    }
}

impl Echoes {
    pub async fn ask(
        server: &impl Server,
        mut text: &str,
        chunking: Chunking,
        alternatives: u8,
    ) -> Result<Self> {
        let (mut chunks, mut bytes) = (Vec::new(), chunking.tokens);
        while chunks.len() < chunking.count && !text.is_empty() {
            let prompt = &text[..text.ceil_char_boundary(bytes)];
            let Choice { text: echoed, logprobs } = echo(server, prompt, alternatives).await?;
            // The last token may be half a word.
            let end = logprobs.text_offset.get(chunking.tokens).copied();
            let count = logprobs.tokens.len();
            bytes = prompt.len() * (chunking.tokens + chunking.tokens / 8 + 2) / count + 1;
            ensure!(
                bytes < 2 * MAX_BYTES_PER_TOKEN * chunking.tokens,
                "the server echoes too few tokens"
            );
            let Some(end) = end else {
                if prompt.len() == text.len() {
                    break;
                }
                ensure!(bytes > prompt.len(), "the server gives too few text offsets");
                continue;
            };
            // The next chunk may have far more tokens for its bytes.
            bytes = chunking.tokens;
            let left_over = prompt.chars().rev().take(echoed.chars().count().saturating_sub(end));
            text = &text[prompt.len() - left_over.map(char::len_utf8).sum::<usize>()..];
            chunks.push(
                logprobs.into_chunk(chunking).context("the server leaves some logprobs out")?,
            );
        }
        ensure!(!chunks.is_empty(), chunking.too_short());
        Ok(Self(chunks))
    }

    pub fn tally(&self, reference: Option<&Self>) -> Result<Tally> {
        let mut tally = Tally::default();
        for (index, own) in self.0.iter().enumerate() {
            let reference = reference.map(|all| {
                all.0
                    .get(index)
                    .filter(|it| it.tokens == own.tokens)
                    .context("the model and the reference have different tokenizers")
            });
            tally.add(&own.predictions, reference.transpose()?.map(|it| &it.predictions[..]))?;
        }
        Ok(tally)
    }
}

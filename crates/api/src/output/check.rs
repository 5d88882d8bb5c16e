//! Shows a request's prompts to the guard, and holds each answer back until it has passed.

use std::sync::Arc;

use bytes::Bytes;
use trackyard_generation::{Failure, Generation};

use super::Delta;
use crate::guard::{Guard, Subject};
use crate::metrics::RequestMetrics;
use crate::text::{Decoder, Vocabulary};

/// A stream is checked after the first number of new bytes at its start, and after up to the second
/// number later on, so that a slow guard does not fall ever further behind.
const BATCH_BYTES: [usize; 2] = [200, 2000];

/// Decodes a prompt, with a line break for each special token.
fn prompt_text(tokens: &[u32], vocabulary: &Vocabulary) -> String {
    let (mut decoder, mut text) = (Decoder::default(), String::new());
    for &id in tokens {
        match vocabulary.is_special(id) {
            true => text.push('\n'),
            false => decoder.push(vocabulary, id, &mut text),
        }
    }
    text
}

/// Shows the guard the prompts, and the request's images as `previews`. Returns the check for
/// each generation's answer, or `None` if the guard blocks a prompt or an image.
pub async fn check_prompts(
    guard: &Arc<Guard>,
    metrics: &Arc<RequestMetrics>,
    vocabulary: &Vocabulary,
    generations: &[Generation],
    previews: Vec<Bytes>,
    is_streamed: bool,
) -> Result<Option<Vec<AnswerCheck>>, Failure> {
    let mut checks = Vec::new();
    for choices in generations.chunk_by(|a, b| a.prompt == b.prompt) {
        let text: Arc<str> = prompt_text(&choices[0].prompt, vocabulary).into();
        if guard.blocks(Subject { text: &text, passed_bytes: 0, prompt: None }, metrics).await? {
            return Ok(None);
        }
        let check = |_| AnswerCheck::new(guard.clone(), metrics.clone(), text.clone(), is_streamed);
        checks.extend(choices.iter().map(check));
    }
    let is_blocked = guard.blocks_images(previews, metrics).await?;
    Ok((!is_blocked).then_some(checks))
}

/// The guard's check of one choice's answer.
pub struct AnswerCheck {
    guard: Arc<Guard>,
    metrics: Arc<RequestMetrics>,
    prompt: Arc<str>,
    is_streamed: bool,
    /// The text that the guard has passed, followed by the text that is held.
    text: String,
    passed_bytes: usize,
    /// The text that logprobs show, which includes markers and text that is held back or dropped.
    logprob_text: String,
    decoder: Decoder,
    held: Delta,
}

impl AnswerCheck {
    fn new(
        guard: Arc<Guard>,
        metrics: Arc<RequestMetrics>,
        prompt: Arc<str>,
        is_streamed: bool,
    ) -> Self {
        Self {
            guard,
            metrics,
            prompt,
            is_streamed,
            text: String::new(),
            passed_bytes: 0,
            logprob_text: String::new(),
            decoder: Decoder::default(),
            held: Delta::default(),
        }
    }

    /// Holds a delta back, and returns whether it is time for a verdict.
    pub fn hold(&mut self, delta: Delta) -> bool {
        self.text.extend([&*delta.reasoning, &delta.text]);
        for call in &delta.calls {
            self.text.extend(call.header.iter().map(|header| format!("\n{} ", header.name)));
            self.text.push_str(&call.arguments);
        }
        self.held.append(delta);
        let batch = (self.passed_bytes / 4).clamp(BATCH_BYTES[0], BATCH_BYTES[1]);
        self.held.end.is_some() || self.is_streamed && self.text.len() - self.passed_bytes >= batch
    }

    /// Asks for a verdict, and returns the held deltas as one, or `None` if the guard blocks them.
    pub async fn release(&mut self, vocabulary: &Vocabulary) -> Result<Option<Delta>, Failure> {
        let Self { decoder, logprob_text, .. } = self;
        let logprob_bytes_before = logprob_text.len();
        self.held.tokens.iter().for_each(|token| decoder.push(vocabulary, token.id, logprob_text));
        let passed_before = std::mem::replace(&mut self.passed_bytes, self.text.len());
        let others = (*logprob_text != self.text).then_some((&*logprob_text, logprob_bytes_before));
        for (text, passed_bytes) in [(&self.text, passed_before)].into_iter().chain(others) {
            let subject = Subject { text, passed_bytes, prompt: Some(&self.prompt) };
            if self.guard.blocks(subject, &self.metrics).await? {
                return Ok(None);
            }
        }
        Ok(Some(std::mem::take(&mut self.held)))
    }
}

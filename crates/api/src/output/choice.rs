//! Turns the backend's events for one choice into what the client may see, without I/O or a clock.

use std::collections::VecDeque;
use std::sync::Arc;

use trackyard_generation::{Event, Failure, FinishReason, ScoredToken};

use super::reasoning::Split;
use super::start::{ChoiceStart, Echo};
use super::stop::StopFilter;
use super::{Delta, End, EndReason, ReasoningSplitter, ShownToken, TokenCounts};
use crate::calls::CallParser;
use crate::text::{Decoder, Vocabulary};

/// What all choices of a request have in common.
pub struct ChoiceRules {
    pub stop: Vec<String>,
    pub end_tokens: Vec<u32>,
    pub stop_tokens: Vec<u32>,
    /// Whether the text includes the stop string or the stop token that ends it.
    pub shows_stop: bool,
    /// The number of first tokens that cannot end a choice.
    pub min_tokens: u32,
    pub logprobs: bool,
}

pub struct Choice {
    rules: Arc<ChoiceRules>,
    /// The prompt, until it has been sent back.
    echo: Option<Arc<Echo>>,
    prompt_scores: Vec<ScoredToken>,
    decoder: Decoder,
    splitter: ReasoningSplitter,
    parser: Option<CallParser>,
    /// The search for stop strings, which sees neither reasoning nor calls.
    filter: StopFilter,
    /// Tokens whose logprobs would give away held-back text, each with the value that
    /// `shown_bytes` must reach first.
    held_tokens: VecDeque<(usize, ShownToken)>,
    decoded_bytes: usize,
    shown_bytes: usize,
    /// The number of characters so far, counted from the start of the prompt.
    characters: usize,
    generated_tokens: usize,
    /// The prompt tokens that the first attempt found in the prefix cache. Usage counts a prompt
    /// once, so other choices start with zero.
    cached_tokens: Option<usize>,
}

impl Choice {
    pub fn new(rules: Arc<ChoiceRules>, start: ChoiceStart, is_first: bool) -> Self {
        Self {
            rules,
            echo: start.echo,
            prompt_scores: Vec::new(),
            decoder: start.decoder,
            splitter: start.splitter,
            parser: start.parser,
            filter: StopFilter::default(),
            held_tokens: VecDeque::new(),
            decoded_bytes: 0,
            shown_bytes: 0,
            characters: start.characters,
            generated_tokens: 0,
            cached_tokens: (!is_first).then_some(0),
        }
    }

    /// Handles one event. The choice is over once this fails or returns a delta with an `end`.
    pub fn handle(&mut self, event: Event, vocabulary: &Vocabulary) -> Result<Delta, Failure> {
        let mut delta = Delta::default();
        match event {
            Event::Scheduled { cached_tokens } => {
                self.cached_tokens.get_or_insert(cached_tokens as usize);
            }
            Event::Prompt(score) => self.prompt_scores.push(score),
            Event::Token(token) => {
                self.echo_prompt(&mut delta)?;
                let is_last = self.rules.stop_tokens.contains(&token.id);
                self.add_token(token, vocabulary, &mut delta);
                if is_last && delta.end.is_none() {
                    self.finish(FinishReason::EndToken, &mut delta);
                }
            }
            Event::Finished(reason) => {
                self.echo_prompt(&mut delta)?;
                self.finish(reason, &mut delta);
            }
            Event::Failed(failure) => return Err(failure),
        }
        Ok(delta)
    }

    fn echo_prompt(&mut self, delta: &mut Delta) -> Result<(), Failure> {
        let Some(echo) = self.echo.take() else { return Ok(()) };
        delta.text.push_str(&echo.text);
        if !self.rules.logprobs {
            return Ok(());
        }
        let scores = std::mem::take(&mut self.prompt_scores);
        if scores.len() + 1 != echo.tokens.len() {
            let (scored, length) = (scores.len(), echo.tokens.len());
            let message = format!("the backend scored {scored} tokens of a prompt of {length}");
            return Err(Failure::Internal(message));
        }
        // Nothing predicts the first token.
        let scores = std::iter::once(None).chain(scores.into_iter().map(Some));
        let tokens = echo.tokens.iter().zip(scores);
        delta.tokens.extend(tokens.map(|(&(id, offset), score)| ShownToken { id, offset, score }));
        Ok(())
    }

    fn add_token(&mut self, token: ScoredToken, vocabulary: &Vocabulary, delta: &mut Delta) {
        self.generated_tokens += 1;
        let id = token.id;
        let mut text = String::new();
        let is_read = !vocabulary.is_special(id) || self.splitter.reads(vocabulary.bytes(id));
        let ChoiceRules { end_tokens, stop_tokens, shows_stop, .. } = &*self.rules;
        if is_read && !end_tokens.contains(&id) && (*shows_stop || !stop_tokens.contains(&id)) {
            self.decoder.push(vocabulary, id, &mut text);
        }
        let (split, has_characters) = (self.splitter.push(id, &text), !text.is_empty());
        let text = self.take_reasoning_and_calls(split, delta);
        self.decoded_bytes += text.len();
        if has_characters {
            self.complete_character();
        }
        if self.rules.logprobs {
            // A token that ends within a character also waits for that character.
            let needed_bytes = self.decoded_bytes + usize::from(self.decoder.is_mid_character());
            let token = ShownToken { id, offset: self.characters, score: Some(token) };
            self.held_tokens.push_back((needed_bytes, token));
        }
        self.characters += text.chars().count();
        self.filter_text(&text, delta);
    }

    /// Ends the wait of the tokens that began a character. If that character has gone to the
    /// reasoning or to a call, the answer will never show the byte that they were waiting for.
    fn complete_character(&mut self) {
        let needs = self.held_tokens.iter_mut().rev().map(|(needed_bytes, _)| needed_bytes);
        needs.take_while(|it| **it > self.decoded_bytes).for_each(|it| *it = self.decoded_bytes);
    }

    /// Adds reasoning and calls to `delta`, and returns the remaining text.
    fn take_reasoning_and_calls(&mut self, split: Split, delta: &mut Delta) -> String {
        let Split { reasoning, answer, recipient } = split;
        delta.reasoning += &reasoning;
        let Some(parser) = &mut self.parser else { return answer };
        let before = recipient.map(|name| parser.begin(name, &mut delta.calls));
        before.unwrap_or_default() + &parser.push(&answer, &mut delta.calls)
    }

    fn finish(&mut self, reason: FinishReason, delta: &mut Delta) {
        let mut text = String::new();
        self.decoder.flush(&mut text);
        let split = self.splitter.finish(&text);
        let mut text = self.take_reasoning_and_calls(split, delta);
        let has_calls = self.parser.as_ref().is_some_and(|parser| parser.calls > 0);
        text.extend(self.parser.as_mut().map(|it| it.finish(reason == FinishReason::EndToken)));
        self.decoded_bytes += text.len();
        self.complete_character();
        self.filter_text(&text, delta);
        if delta.end.is_none() {
            let rest = self.filter.flush();
            self.show(&rest, delta);
            delta.end = Some(self.end(match reason {
                FinishReason::EndToken if has_calls => EndReason::ToolCalls,
                FinishReason::EndToken => EndReason::Stop,
                FinishReason::Length => EndReason::Length,
            }));
        }
    }

    fn filter_text(&mut self, text: &str, delta: &mut Delta) {
        let ChoiceRules { stop, shows_stop, min_tokens, .. } = &*self.rules;
        let stops = if self.generated_tokens > *min_tokens as usize { &stop[..] } else { &[] };
        let filtered = self.filter.push(text, stops, *shows_stop);
        self.show(&filtered.text, delta);
        if filtered.stop.is_some() {
            delta.end = Some(End { stop: filtered.stop, ..self.end(EndReason::Stop) });
        }
    }

    fn show(&mut self, text: &str, delta: &mut Delta) {
        delta.text.push_str(text);
        self.shown_bytes += text.len();
        while let Some((_, token)) =
            self.held_tokens.pop_front_if(|(needed_bytes, _)| *needed_bytes <= self.shown_bytes)
        {
            delta.tokens.push(token);
        }
    }

    pub fn end(&self, reason: EndReason) -> End {
        let (cached, reasoning) = (self.cached_tokens.unwrap_or(0), self.splitter.reasoning_tokens);
        let tokens = TokenCounts { generated: self.generated_tokens, reasoning, cached };
        End { reason, stop: None, tokens }
    }
}

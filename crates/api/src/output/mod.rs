//! Turns the backend's tokens into the text and logprobs that a client may see, in no API's shape.

mod check;
mod choice;
pub mod memory;
mod reasoning;
mod resume;
mod run;
mod start;
mod stats;
mod stop;

use trackyard_generation::ScoredToken;

use crate::calls::CallDelta;

pub use choice::{Choice, ChoiceRules};
pub use reasoning::{HARMONY_TOKENS, ReasoningMarkup, ReasoningSplitter, THINK_TAGS, ThinkTags};
pub use run::{ChoiceDelta, Client, Deltas, Runner};
pub use start::ChoiceStart;

/// The next part of one choice. An unstreamed answer is its deltas joined, so the two agree.
#[derive(Default)]
pub struct Delta {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    /// The tokens with their logprobs. The list is empty unless the client asked for logprobs.
    pub tokens: Vec<ShownToken>,
    pub end: Option<End>,
}

impl Delta {
    pub fn append(&mut self, next: Delta) {
        self.reasoning.push_str(&next.reasoning);
        self.text.push_str(&next.text);
        for call in next.calls {
            match self.calls.last_mut().filter(|last| last.index == call.index) {
                Some(last) => last.arguments.push_str(&call.arguments),
                None => self.calls.push(call),
            }
        }
        self.tokens.extend(next.tokens);
        self.end = next.end;
    }

    fn is_empty(&self) -> bool {
        self.reasoning.is_empty()
            && self.text.is_empty()
            && self.calls.is_empty()
            && self.tokens.is_empty()
            && self.end.is_none()
    }
}

pub struct ShownToken {
    pub id: u32,
    /// The token's offset in characters from the start of the prompt.
    pub offset: usize,
    /// The token's logprobs, which the first token of a prompt lacks.
    pub score: Option<ScoredToken>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: EndReason,
    /// The index of the stop string that ended the choice.
    pub stop: Option<usize>,
    pub tokens: TokenCounts,
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub generated: usize,
    /// The generated tokens that were reasoning.
    pub reasoning: usize,
    /// The prompt's tokens that came from the prefix cache.
    pub cached: usize,
}

impl TokenCounts {
    /// Adds the counts of the choice that `delta` ends, if it ends one.
    pub fn with(self, delta: &Delta) -> Self {
        let more = delta.end.map_or(Self::default(), |end| end.tokens);
        Self {
            generated: self.generated + more.generated,
            reasoning: self.reasoning + more.reasoning,
            cached: self.cached + more.cached,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum EndReason {
    Stop,
    Length,
    ToolCalls,
    ContentFilter,
}

impl EndReason {
    pub const ALL: [Self; 4] = [Self::Stop, Self::Length, Self::ToolCalls, Self::ContentFilter];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
            Self::ContentFilter => "content_filter",
        }
    }
}

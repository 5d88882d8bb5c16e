//! The choices of `/v1/chat/completions`.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::choices::{ChoiceFormat, finish_reason, json_logprob};
use crate::calls::{CallDelta, CallHeader};
use crate::output::Delta;
use crate::text::Vocabulary;

pub struct Chat;

impl ChoiceFormat for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn choice<'a>(
        index: usize,
        whole: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize {
        let mut text = Text::from(whole);
        // Clients send the message back, and some servers refuse an index there.
        text.tool_calls
            .iter_mut()
            .filter_map(Value::as_object_mut)
            .for_each(|call| drop(call.shift_remove("index")));
        let body = Body::Message { role: "assistant", text };
        Choice::new(index, body, whole, logprobs)
    }

    fn chunk<'a>(
        index: usize,
        delta: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize {
        Choice::new(index, Body::Delta(delta.into()), delta, logprobs)
    }

    fn opening_chunk(index: usize) -> Option<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        Some(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null}))
    }
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body<'a> {
    Message {
        role: &'static str,
        #[serde(flatten)]
        text: Text<'a>,
    },
    Delta(Text<'a>),
}

#[derive(Serialize)]
struct Text<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    /// The answer's text, which is null in a message that has only calls.
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

fn tool_call(call: &CallDelta) -> Value {
    let mut written = json!({"index": call.index, "function": {"arguments": call.arguments}});
    if let Some(CallHeader { id, name }) = &call.header {
        (written["id"], written["type"]) = (id.as_str().into(), "function".into());
        written["function"]["name"] = name.as_str().into();
    }
    written
}

impl<'a> From<&'a Delta> for Text<'a> {
    fn from(delta: &'a Delta) -> Self {
        let content = Some(&*delta.text).filter(|text| !text.is_empty() || delta.calls.is_empty());
        let tool_calls = delta.calls.iter().map(tool_call).collect();
        Self { reasoning_content: &delta.reasoning, content, tool_calls }
    }
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Position<'a>>,
}

#[derive(Serialize)]
struct Position<'a> {
    #[serde(flatten)]
    chosen: Candidate<'a>,
    top_logprobs: Vec<Candidate<'a>>,
}

#[derive(Serialize)]
struct Candidate<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
}

impl<'a> Choice<'a> {
    fn new(index: usize, body: Body<'a>, delta: &Delta, logprobs: Option<&'a Vocabulary>) -> Self {
        let logprobs = logprobs.map(|vocabulary| Logprobs::new(delta, vocabulary));
        Self { index, body, logprobs, finish_reason: finish_reason(delta) }
    }
}

impl<'a> Logprobs<'a> {
    fn new(delta: &Delta, vocabulary: &'a Vocabulary) -> Self {
        let candidate = |(id, logprob)| Candidate {
            token: vocabulary.label(id),
            logprob: json_logprob(logprob),
            bytes: vocabulary.bytes(id),
        };
        let scores = delta.tokens.iter().filter_map(|token| token.score.as_ref());
        let positions = scores.map(|score| Position {
            chosen: candidate((score.id, score.logprob)),
            top_logprobs: score.top.iter().copied().map(candidate).collect(),
        });
        Self { content: positions.collect() }
    }
}

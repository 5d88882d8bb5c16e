//! The answer of `/v1/responses`.

use axum::response::Response;
use serde_json::{Value, json};
use trackyard_service::Charge;

use super::blocks::{Blocks, Change, Kind};
use super::writer::{AnswerWriter, Frame, Reply, typed_frame};
use crate::buffer::json_response;
use crate::calls::StringReader;
use crate::error::ApiError;
use crate::output::{Delta, EndReason};
use crate::request::{CallKind, Origin};

pub struct Responses {
    reply: Reply,
    blocks: Blocks,
    frames: usize,
    /// The reader that takes the input out of the current call's arguments, if it calls a custom
    /// tool.
    input: Option<StringReader>,
}

/// Writes a block's content part. Returns `None` for a call, which has no parts.
fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        Kind::Call { .. } => None,
    }
}

impl Responses {
    fn origin(&self, function: &str) -> Origin {
        let plain = || Origin { kind: CallKind::Function, name: function.into(), namespace: None };
        self.reply.origins.get(function).cloned().unwrap_or_else(plain)
    }

    fn push(&mut self, mut delta: Delta) -> Vec<Change> {
        for call in &mut delta.calls {
            if let Some(header) = &call.header {
                self.input = (self.origin(&header.name).kind == CallKind::Custom)
                    .then(StringReader::default);
            }
            if let Some(reader) = &mut self.input {
                call.arguments = reader.push(&call.arguments);
            }
        }
        self.blocks.push(delta)
    }

    fn call(&self, id: &str, function: &str, text: &str) -> Value {
        let Origin { kind, name, namespace } = self.origin(function);
        let mut item = match kind {
            CallKind::Function => json!({"type": "function_call", "name": name, "arguments": text}),
            CallKind::Custom => json!({"type": "custom_tool_call", "name": name, "input": text}),
            CallKind::Search => {
                let arguments = text.parse().unwrap_or_else(|_| json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
        };
        item["call_id"] = id.into();
        namespace.into_iter().for_each(|namespace| item["namespace"] = namespace.into());
        item
    }

    fn cut_short_by(&self) -> Option<&'static str> {
        match self.blocks.end?.reason {
            EndReason::Length => Some("max_output_tokens"),
            EndReason::ContentFilter => Some("content_filter"),
            EndReason::Stop | EndReason::ToolCalls => None,
        }
    }

    fn item_id(&self, index: usize) -> String {
        format!("item_{}_{index}", self.reply.id)
    }

    /// Writes an output item as it is when it opens, or with `is_done` as it is when it closes.
    fn item(&self, index: usize, is_done: bool) -> Value {
        let block = &self.blocks.all[index];
        let parts = Vec::from_iter(part(&block.kind, &block.text).filter(|_| is_done));
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": parts}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": parts}),
            Kind::Call { id, name } => self.call(id, name, if is_done { &block.text } else { "" }),
        };
        let is_cut = index + 1 == self.blocks.all.len() && self.cut_short_by().is_some();
        let done = if is_cut { "incomplete" } else { "completed" };
        item["status"] = if is_done { done } else { "in_progress" }.into();
        item["id"] = self.item_id(index).into();
        item
    }

    fn status(&self) -> &'static str {
        let done = if self.cut_short_by().is_some() { "incomplete" } else { "completed" };
        self.blocks.end.map_or("in_progress", |_| done)
    }

    /// Writes the response object. A response in progress lists no output, since clients build that
    /// from the events.
    fn response(&self, has_output: bool) -> Value {
        let indices = (0..self.blocks.all.len()).filter(|_| has_output);
        let (reply, output) = (&self.reply, indices.map(|index| self.item(index, true)));
        let usage = self.blocks.end.map(|end| {
            json!({
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": end.tokens.cached, "cache_write_tokens": 0},
                "output_tokens": end.tokens.generated,
                "output_tokens_details": {"reasoning_tokens": end.tokens.reasoning},
                "total_tokens": reply.prompt_tokens + end.tokens.generated,
            })
        });
        let mut response = json!({
            "id": format!("resp_{}", reply.id), "object": "response", "created_at": reply.created,
            "model": reply.model, "status": self.status(), "error": null, "store": false,
            "incomplete_details": self.cut_short_by().map(|reason| json!({"reason": reason})),
            "output": output.collect::<Vec<_>>(), "usage": usage,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        reply.echoed.iter().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    fn frame(&mut self, kind: &str, mut members: Value) -> Frame {
        members["sequence_number"] = self.frames.into();
        self.frames += 1;
        typed_frame(&format!("response.{kind}"), members)
    }

    /// Returns the kind and the own members of each event that reports `change`.
    fn events(&self, change: &Change, index: usize) -> Vec<(String, Value)> {
        let block = &self.blocks.all[index];
        let call = match &block.kind {
            Kind::Call { name, .. } => Some(self.origin(name)),
            _ => None,
        };
        let stem = match (&block.kind, call.as_ref().map(|origin| origin.kind)) {
            (Kind::Reasoning, _) => Some("reasoning_text"),
            (_, None) => Some("output_text"),
            (_, Some(CallKind::Function)) => Some("function_call_arguments"),
            (_, Some(CallKind::Custom)) => Some("custom_tool_call_input"),
            (_, Some(CallKind::Search)) => None,
        };
        let whole = || match &call {
            Some(Origin { kind: CallKind::Custom, .. }) => json!({"input": block.text}),
            Some(Origin { name, .. }) => json!({"name": name, "arguments": block.text}),
            None => json!({"text": block.text, "logprobs": []}),
        };
        let of_part = |event: &str, text| {
            part(&block.kind, text).map(|part| (event.into(), json!({"part": part})))
        };
        let of_item =
            |event: &str, is_done| Some((event.into(), json!({"item": self.item(index, is_done)})));
        let events = match change {
            Change::Opened(_) => {
                vec![of_item("output_item.added", false), of_part("content_part.added", "")]
            }
            Change::Grown(_, text) => {
                vec![stem.map(|it| (format!("{it}.delta"), json!({"delta": text, "logprobs": []})))]
            }
            Change::Closed(_) => vec![
                stem.map(|stem| (format!("{stem}.done"), whole())),
                of_part("content_part.done", &block.text),
                of_item("output_item.done", true),
            ],
        };
        events.into_iter().flatten().collect()
    }
}

impl AnswerWriter for Responses {
    const ECHOED: &[&str] = &[
        "instructions",
        "max_output_tokens",
        "metadata",
        "parallel_tool_calls",
        "reasoning",
        "temperature",
        "text",
        "tool_choice",
        "tools",
        "top_p",
        "truncation",
    ];

    fn new(reply: Reply) -> Self {
        Self { reply, blocks: Blocks::default(), frames: 0, input: None }
    }

    fn opening(&mut self) -> Vec<Frame> {
        let response = json!({"response": self.response(false)});
        ["created", "in_progress"].map(|kind| self.frame(kind, response.clone())).into()
    }

    fn delta(&mut self, _: usize, delta: Delta) -> Vec<Frame> {
        let mut frames = Vec::new();
        for change in self.push(delta) {
            let (Change::Opened(index) | Change::Grown(index, _) | Change::Closed(index)) = change;
            for (kind, mut members) in self.events(&change, index) {
                (members["output_index"], members["content_index"]) = (index.into(), 0.into());
                members["item_id"] = self.item_id(index).into();
                frames.push(self.frame(&kind, members));
            }
        }
        frames
    }

    fn heartbeat(&mut self) -> Frame {
        self.frame("in_progress", json!({"response": self.response(false)}))
    }

    fn closing(mut self) -> Vec<Frame> {
        vec![self.frame(self.status(), json!({"response": self.response(true)}))]
    }

    fn failure(mut self, error: ApiError) -> Frame {
        let mut response = self.response(true);
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": error.to_string()});
        self.frame("failed", json!({"response": response}))
    }

    fn whole(mut self, wholes: Vec<Delta>, charge: Charge) -> Response {
        wholes.into_iter().for_each(|whole| drop(self.push(whole)));
        json_response(&self.response(true), charge)
    }
}

//! The answer of `/v1/responses`.

use axum::response::Response;
use serde_json::{Value, json};
use trackyard_service::Charge;

use super::blocks::{Blocks, Change, Kind};
use super::{Dialect, Frame, Reply, typed_frame};
use crate::buffer::json_response;
use crate::error::ApiError;
use crate::output::{Delta, EndReason};

pub struct Responses {
    reply: Reply,
    blocks: Blocks,
    frames: usize,
}

/// `None` for a call, which has no parts.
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

    /// As it is when it opens, or else when it closes.
    fn item(&self, index: usize, is_done: bool) -> Value {
        let block = &self.blocks.all[index];
        let parts = Vec::from_iter(part(&block.kind, &block.text).filter(|_| is_done));
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": parts}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": parts}),
            Kind::Call { id, name } => {
                let arguments = if is_done { &*block.text } else { "" };
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments})
            }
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

    fn response(&self) -> Value {
        let (reply, output) =
            (&self.reply, (0..self.blocks.all.len()).map(|it| self.item(it, true)));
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

    /// Kinds of event, and their own members.
    fn events(&self, change: &Change, index: usize) -> Vec<(String, Value)> {
        let block = &self.blocks.all[index];
        let stem = match block.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Text => "output_text",
            Kind::Call { .. } => "function_call_arguments",
        };
        let whole = || match &block.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": block.text}),
            _ => json!({"text": block.text, "logprobs": []}),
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
                vec![Some((format!("{stem}.delta"), json!({"delta": text, "logprobs": []})))]
            }
            Change::Closed(_) => vec![
                Some((format!("{stem}.done"), whole())),
                of_part("content_part.done", &block.text),
                of_item("output_item.done", true),
            ],
        };
        events.into_iter().flatten().collect()
    }
}

impl Dialect for Responses {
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
    ];

    fn new(reply: Reply) -> Self {
        Self { reply, blocks: Blocks::default(), frames: 0 }
    }

    fn opening(&mut self) -> Vec<Frame> {
        let response = json!({"response": self.response()});
        ["created", "in_progress"].map(|kind| self.frame(kind, response.clone())).into()
    }

    fn delta(&mut self, _: usize, delta: Delta) -> Vec<Frame> {
        let mut frames = Vec::new();
        for change in self.blocks.push(delta) {
            let (Change::Opened(index) | Change::Grown(index, _) | Change::Closed(index)) = change;
            for (kind, mut members) in self.events(&change, index) {
                (members["output_index"], members["content_index"]) = (index.into(), 0.into());
                members["item_id"] = self.item_id(index).into();
                frames.push(self.frame(&kind, members));
            }
        }
        frames
    }

    fn closing(mut self) -> Vec<Frame> {
        vec![self.frame(self.status(), json!({"response": self.response()}))]
    }

    fn failure(mut self, error: ApiError) -> Frame {
        let mut response = self.response();
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": error.to_string()});
        self.frame("failed", json!({"response": response}))
    }

    fn whole(mut self, wholes: Vec<Delta>, charge: Charge) -> Response {
        wholes.into_iter().for_each(|whole| drop(self.blocks.push(whole)));
        json_response(&self.response(), charge)
    }
}

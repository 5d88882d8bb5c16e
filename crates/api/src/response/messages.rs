//! The answer of Anthropic's `/v1/messages`.

use axum::response::Response;
use serde_json::{Value, json};
use trackyard_service::Charge;

use super::blocks::{Blocks, Change, Kind};
use super::writer::{AnswerWriter, Frame, Reply, typed_frame};
use crate::buffer::json_response;
use crate::error::ApiError;
use crate::output::{Delta, EndReason};

pub struct Messages {
    reply: Reply,
    blocks: Blocks,
}

/// Writes one content block. A call that was cut off has no arguments.
fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            let input = text.parse().unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl Messages {
    fn message(&self) -> Value {
        let (reply, end) = (&self.reply, self.blocks.end);
        let stop_sequence = end.and_then(|end| reply.rules.stop.get(end.stop?));
        let stop_reason = end.map(|end| match end.reason {
            _ if stop_sequence.is_some() => "stop_sequence",
            EndReason::Stop => "end_turn",
            EndReason::Length => "max_tokens",
            EndReason::ToolCalls => "tool_use",
            EndReason::ContentFilter => "refusal",
        });
        let tokens = end.map(|end| end.tokens).unwrap_or_default();
        let content: Vec<_> = self.blocks.all.iter().map(|it| block(&it.kind, &it.text)).collect();
        json!({
            "id": format!("msg_{}", reply.id), "type": "message", "role": "assistant",
            "model": reply.model, "content": content,
            "stop_reason": stop_reason, "stop_sequence": stop_sequence,
            "usage": {
                "input_tokens": reply.prompt_tokens.saturating_sub(tokens.cached),
                "cache_read_input_tokens": tokens.cached, "cache_creation_input_tokens": 0,
                "output_tokens": tokens.generated,
            },
        })
    }

    fn frame(&self, change: Change) -> Frame {
        match change {
            Change::Opened(index) => {
                let empty = block(&self.blocks.all[index].kind, "");
                typed_frame("content_block_start", json!({"index": index, "content_block": empty}))
            }
            Change::Grown(index, text) => {
                let delta = match self.blocks.all[index].kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                typed_frame("content_block_delta", json!({"index": index, "delta": delta}))
            }
            Change::Closed(index) => typed_frame("content_block_stop", json!({"index": index})),
        }
    }
}

impl AnswerWriter for Messages {
    fn new(reply: Reply) -> Self {
        Self { reply, blocks: Blocks::default() }
    }

    fn opening(&mut self) -> Vec<Frame> {
        vec![typed_frame("message_start", json!({"message": self.message()}))]
    }

    fn delta(&mut self, _: usize, delta: Delta) -> Vec<Frame> {
        self.blocks.push(delta).into_iter().map(|change| self.frame(change)).collect()
    }

    fn heartbeat(&mut self) -> Frame {
        typed_frame("ping", Value::Null)
    }

    fn closing(self) -> Vec<Frame> {
        let all = self.message();
        let delta =
            json!({"stop_reason": all["stop_reason"], "stop_sequence": all["stop_sequence"]});
        vec![
            typed_frame("message_delta", json!({"delta": delta, "usage": all["usage"]})),
            typed_frame("message_stop", Value::Null),
        ]
    }

    fn failure(self, error: ApiError) -> Frame {
        typed_frame("error", error.anthropic_body())
    }

    fn whole(mut self, wholes: Vec<Delta>, charge: Charge) -> Response {
        wholes.into_iter().for_each(|whole| drop(self.blocks.push(whole)));
        json_response(&self.message(), charge)
    }
}

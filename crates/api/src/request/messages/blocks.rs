//! The turns of `/v1/messages`, as a chat's messages.

use serde_json::{Value, json};

use super::tools;
use crate::attachments::document_text;
use crate::error::ApiError;
use crate::request::fields::Object;
use crate::request::parts::{self, append, text_of};
use crate::request::tools::Toolbox;
use crate::request::unsupported::unless_one_of;

const PARTS: [&str; 7] = [
    "text",
    "image",
    "document",
    "search_result",
    "tool_reference",
    "tool_addition",
    "tool_removal",
];

fn attached(block: &Object, kind: &str) -> Result<Value, ApiError> {
    let source = block.require("source")?.object()?;
    let data = |name| source.require(name)?.string();
    let title = block.string("title")?;
    let forms = ["base64", "url", "text", "content"];
    let forms = if kind == "image" { &forms[..2] } else { &forms };
    let source = match unless_one_of(&source.require("type")?, forms)? {
        "base64" => data("data")?,
        "url" => data("url")?,
        form => {
            let text = match form {
                "text" => data("data")?.into(),
                _ => text_of(&source.require("content")?, &["text"])?,
            };
            let mut text = Value::from(text);
            append(&mut text, block.string("context")?.unwrap_or_default());
            return Ok(parts::foreign_part(&document_text(
                title,
                text.as_str().unwrap_or_default(),
            )));
        }
    };
    Ok(match kind {
        "image" => parts::image_part(block, source, None),
        _ => parts::file_part(block, source, title, None),
    })
}

fn chat_part(block: &Object, tools: &mut Toolbox) -> Result<Value, ApiError> {
    let string = |name| block.require(name)?.string();
    let text = match unless_one_of(&block.require("type")?, &PARTS)? {
        "text" => return Ok(parts::text_part(string("text")?)),
        "search_result" => {
            let name = format!("{}, {}", string("title")?, string("source")?);
            document_text(Some(&name), &text_of(&block.require("content")?, &["text"])?)
        }
        "tool_reference" => tools::load(string("tool_name")?, tools),
        "tool_addition" | "tool_removal" => tools::change(block, tools)?,
        kind => return attached(block, kind),
    };
    Ok(parts::foreign_part(&text))
}

fn result(block: &Object, tools: &mut Toolbox) -> Result<Value, ApiError> {
    let content = block.get("content").map(|it| parts::translated(&it, |it| chat_part(it, tools)));
    let mut content = content.transpose()?.unwrap_or_default();
    if block.flag("is_error")? == Some(true) {
        let first = content.extract_if(..content.len().min(1), |it| it["type"] == "text").next();
        let text = first.as_ref().and_then(|it| it["text"].as_str()).unwrap_or_default();
        content.insert(0, parts::text_part(&format!("Error: {text}")));
    }
    let id = block.require("tool_use_id")?.string()?;
    Ok(json!({"role": "tool", "tool_call_id": id, "content": content}))
}

/// Returns whether a block is of a kind that is dropped. Only Anthropic can read such blocks, and
/// the text after a hosted tool's call says what it has found.
fn is_opaque(kind: &str) -> bool {
    ["redacted_thinking", "server_tool_use", "mcp_tool_use"].contains(&kind)
        || kind.ends_with("_tool_result")
}

/// Translates one turn. A user's turn has its tool results first, and each becomes a message of its
/// own.
pub fn add_turn(
    turn: &Object,
    tools: &mut Toolbox,
    messages: &mut Vec<Value>,
) -> Result<(), ApiError> {
    let role = turn.require("role")?.one_of(&["user", "assistant", "system"])?;
    let (content, mut message) = (turn.require("content")?, json!({"role": role}));
    if content.value.is_string() {
        messages.push(json!({"role": role, "content": content.string()?}));
        return Ok(());
    }
    let (mut calls, mut said, mut is_a_turn) = (Vec::new(), Vec::new(), role == "assistant");
    for block in parts::list(&content)? {
        let block = block.object()?;
        let string = |name| block.require(name)?.string();
        match (role, string("type")?) {
            (_, "text") if string("text")?.is_empty() => is_a_turn = true,
            ("assistant", kind) if is_opaque(kind) => {}
            ("assistant", "thinking") => {
                append(&mut message["reasoning_content"], string("thinking")?)
            }
            ("assistant", "tool_use") => {
                let arguments = block.require("input")?.object()?.value().to_string();
                let function = json!({"name": string("name")?, "arguments": arguments});
                calls.push(json!({"id": string("id")?, "type": "function", "function": function}));
            }
            ("user" | "system", "tool_result") => messages.push(result(&block, tools)?),
            _ => said.push(parts::or_refused(&block, chat_part(&block, tools))?),
        }
    }
    if is_a_turn || !said.is_empty() {
        (message["content"], message["tool_calls"]) = (said.into(), calls.into());
        messages.push(message);
    }
    Ok(())
}

//! The input items of `/v1/responses`, as a chat's messages.

use serde_json::{Value, json};

use super::tools::{Catalog, SEARCH, flat_name};
use crate::constraint::INPUT;
use crate::error::ApiError;
use crate::request::fields::Object;
use crate::request::parts::{self, DETAILS, append, text_of};
use crate::request::unsupported::{self, unless_one_of};

const TEXT_PARTS: [&str; 5] =
    ["input_text", "output_text", "reasoning_text", "summary_text", "text"];
const KINDS: [&str; 11] = [
    "agent_message",
    "compaction",
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
];
/// The calls of hosted tools, which a conversation that began with OpenAI has. They are dropped.
/// The answer after each says what it has found.
const HOSTED_CALLS: [&str; 6] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
];
/// The calls of tools that OpenAI defines and clients run. Each has an output of this name too.
const BUILT_IN_CALLS: [&str; 4] =
    ["local_shell_call", "shell_call", "apply_patch_call", "computer_call"];
const COMPACTED: &str =
    "[Earlier turns are left out here: another service has encrypted their summary.]";

/// Returns the assistant's turn at the end of `messages`, and opens one if needed. Reasoning, text
/// and calls are items of their own, and one turn for a template.
fn assistant(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "tool_calls": []}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn chat_part(part: &Object) -> Result<Value, ApiError> {
    let kinds = [&TEXT_PARTS[..], &["refusal", "input_image", "input_file"]].concat();
    let kind = unless_one_of(&part.require("type")?, &kinds)?;
    let string = |name| part.require(name)?.string();
    unsupported::refuse(part, &[("file_id", &[])])?;
    let detail = part.one_of("detail", &DETAILS)?;
    Ok(match kind {
        "input_image" => parts::image_part(part, string("image_url")?, detail),
        "input_file" => {
            let source = part.string("file_url")?.map_or_else(|| string("file_data"), Ok)?;
            parts::file_part(part, source, part.string("filename")?, detail)
        }
        "refusal" => parts::text_part(string("refusal")?),
        _ => parts::text_part(string("text")?),
    })
}

fn add_message(item: &Object, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    let role = item.require("role")?.one_of(&["system", "developer", "user", "assistant"])?;
    let content = parts::translated(&item.require("content")?, chat_part)?;
    if role == "assistant" {
        let turn = &mut assistant(messages)["content"];
        content.iter().for_each(|part| append(turn, part["text"].as_str().unwrap_or_default()));
    } else {
        messages.push(json!({"role": role, "content": content}));
    }
    Ok(())
}

fn add_call(id: &str, name: &str, arguments: &str, messages: &mut Vec<Value>) {
    let function = json!({"name": name, "arguments": arguments});
    if let Value::Array(calls) = &mut assistant(messages)["tool_calls"] {
        calls.push(json!({"id": id, "type": "function", "function": function}));
    }
}

/// Translates what one of Codex's agents says to another. Only OpenAI's own models write it
/// encrypted.
fn agent_message(item: &Object) -> Result<Value, ApiError> {
    let part = |part: &Object| match part.string("encrypted_content")? {
        Some(text) => Ok(parts::text_part(text)),
        None => chat_part(part),
    };
    let content = parts::translated(&item.require("content")?, part)?;
    let foreign = |part: Value| part["text"].as_str().map(parts::foreign_part).unwrap_or(part);
    Ok(json!({"role": "user", "content": content.into_iter().map(foreign).collect::<Value>()}))
}

/// Translates a built-in tool's call or output, from a conversation that began with OpenAI, into a
/// function's call or its result.
fn add_built_in(item: &Object, kind: &str, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    let (id, value) = (item.string("call_id")?.unwrap_or_default(), item.value());
    if let Some(name) = kind.strip_suffix("_call") {
        let arguments = ["action", "operation"].iter().find_map(|name| value.get(name));
        add_call(id, name, &arguments.map_or("{}".into(), Value::to_string), messages);
        return Ok(());
    }
    let content = match (&value["output"], value["output"]["image_url"].as_str()) {
        (_, Some(url)) => parts::image_part(item, url, None),
        (Value::String(text), _) => parts::text_part(text),
        (output, _) => parts::text_part(&output.to_string()),
    };
    messages.push(json!({"role": "tool", "tool_call_id": id, "content": [content]}));
    Ok(())
}

pub fn add(
    item: &Object,
    catalog: &mut Catalog,
    messages: &mut Vec<Value>,
) -> Result<(), ApiError> {
    let string = |name| item.require(name)?.string();
    let kind = match item.get("type") {
        Some(kind) if HOSTED_CALLS.iter().any(|hosted| kind.value == hosted) => return Ok(()),
        Some(kind) if kind.value == "item_reference" => {
            return Err(unsupported::nothing_is_kept(item.path()));
        }
        Some(kind)
            if let Some(kind) = kind.value.as_str()
                && BUILT_IN_CALLS.contains(&kind.trim_end_matches("_output")) =>
        {
            return add_built_in(item, kind, messages);
        }
        Some(kind) => unless_one_of(&kind, &KINDS)?,
        None => "message",
    };
    match kind {
        "message" => add_message(item, messages)?,
        "agent_message" => messages.push(agent_message(item)?),
        "compaction" => messages.push(json!({"role": "user", "content": COMPACTED})),
        "reasoning" => {
            let text = item.get("content").map(|parts| text_of(&parts, &TEXT_PARTS)).transpose()?;
            if let Some(text) = text.filter(|text| !text.is_empty()) {
                append(&mut assistant(messages)["reasoning_content"], &text);
            }
        }
        "function_call" => {
            add_call(string("call_id")?, &flat_name(item)?, string("arguments")?, messages)
        }
        "custom_tool_call" => {
            let arguments = format!("{{\"{INPUT}\": {}}}", Value::from(string("input")?));
            add_call(string("call_id")?, &flat_name(item)?, &arguments, messages);
        }
        "tool_search_call" => {
            let arguments = item.get("arguments").map_or("{}".into(), |it| it.value.to_string());
            add_call(item.string("call_id")?.unwrap_or(SEARCH), SEARCH, &arguments, messages);
        }
        "tool_search_output" => {
            let (id, content) = (item.string("call_id")?.unwrap_or(SEARCH), catalog.load(item)?);
            messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
        }
        "additional_tools" => messages.push(
            json!({"role": "developer", "content": [parts::foreign_part(&catalog.load(item)?)]}),
        ),
        _ => {
            let content = parts::translated(&item.require("output")?, chat_part)?;
            messages.push(json!({"role": "tool", "tool_call_id": item.string("call_id")?, "content": content}));
        }
    }
    Ok(())
}

//! The body of `/v1/responses`, translated into a chat request.

use serde_json::{Value, json};

use super::chat::{self, MAX_MESSAGES};
use super::fields::Object;
use super::form::renamed;
use super::parts::{self, DETAILS, text_of};
use super::reasoning::EFFORTS;
use super::tools::MAX_TOOLS;
use super::unsupported::{self, Table, unless_one_of};
use super::{Served, ValidRequest};
use crate::error::ApiError;
use crate::output::Markup;
use crate::text::TextModel;

/// Nothing is stored, so nothing can be referred to.
const UNSUPPORTED: Table = &[
    ("background", &["false"]),
    ("context_management", &["[]"]),
    ("conversation", &[]),
    ("previous_response_id", &[]),
    ("prompt", &[]),
    ("top_logprobs", &["0"]),
    ("truncation", &[r#""disabled""#]),
];
const TEXT_PARTS: [&str; 4] = ["input_text", "output_text", "reasoning_text", "summary_text"];
const OWN_NAMES: [(&str, &str); 4] = [
    ("messages", "input"),
    (".function", ""),
    ("response_format.json_schema", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];

pub fn validate(body: &Object, served: &Served) -> Result<ValidRequest, ApiError> {
    let translated = translate(body, served.text)?;
    renamed(chat::validate(&Object::root(&translated)?, served), &OWN_NAMES)
}

/// Reasoning, text and calls are items of their own, and one turn for a template.
fn assistant(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "tool_calls": []}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

pub(super) fn append(text: &mut Value, more: &str) {
    let parts = [text.as_str().unwrap_or_default(), more];
    *text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n").into();
}

fn chat_part(part: &Object) -> Result<Value, ApiError> {
    let kinds = [&TEXT_PARTS[..], &["input_image", "input_file"]].concat();
    let (kind, string) =
        (unless_one_of(&part.require("type")?, &kinds)?, |name| part.require(name)?.string());
    unsupported::refuse(part, &[("file_id", &[])])?;
    let detail = part.one_of("detail", &DETAILS)?;
    Ok(match kind {
        "input_image" => parts::image_part(part, string("image_url")?, detail),
        "input_file" => {
            let source = part.string("file_url")?.map_or_else(|| string("file_data"), Ok)?;
            parts::file_part(part, source, part.string("filename")?, detail)
        }
        _ => parts::text_part(string("text")?),
    })
}

fn add_item(item: &Object, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    let kinds = ["message", "reasoning", "function_call", "function_call_output"];
    let string = |name| item.require(name)?.string();
    match item.get("type").map_or(Ok("message"), |kind| unless_one_of(&kind, &kinds))? {
        "message" => {
            let role =
                item.require("role")?.one_of(&["system", "developer", "user", "assistant"])?;
            let content = item.require("content")?;
            match role {
                "assistant" => {
                    append(&mut assistant(messages)["content"], &text_of(&content, &TEXT_PARTS)?)
                }
                _ => messages.push(
                    json!({"role": role, "content": parts::translated(&content, chat_part)?}),
                ),
            }
        }
        "reasoning" => {
            let text = item.get("content").map(|parts| text_of(&parts, &TEXT_PARTS)).transpose()?;
            append(&mut assistant(messages)["reasoning_content"], &text.unwrap_or_default());
        }
        "function_call" => {
            let function = json!({"name": string("name")?, "arguments": string("arguments")?});
            let call = json!({"id": string("call_id")?, "type": "function", "function": function});
            assistant(messages)["tool_calls"]
                .as_array_mut()
                .into_iter()
                .for_each(|all| all.push(call.clone()));
        }
        _ => {
            let content = parts::translated(&item.require("output")?, chat_part)?;
            messages.push(
                json!({"role": "tool", "tool_call_id": string("call_id")?, "content": content}),
            );
        }
    }
    Ok(())
}

/// Without nulls, which a template would print.
pub(super) fn chat_tool(tool: &Object, schema_name: &str) -> Result<Value, ApiError> {
    let mut function = json!({
        "name": tool.require("name")?.string()?,
        "description": tool.string("description")?,
        "parameters": tool.object(schema_name)?.map(|schema| schema.value()),
        "strict": tool.flag("strict")?,
    });
    function.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
    Ok(json!({"type": "function", "function": function}))
}

fn response_format(format: &Object) -> Result<Value, ApiError> {
    Ok(match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
        "json_schema" => {
            let schema = format.require("schema")?.object()?.value();
            json!({"type": "json_schema", "json_schema": {"schema": schema}})
        }
        kind => json!({"type": kind}),
    })
}

fn translate(body: &Object, model: &TextModel) -> Result<Value, ApiError> {
    unsupported::refuse(body, UNSUPPORTED)?;
    let instructions = body.string("instructions")?;
    let mut messages =
        Vec::from_iter(instructions.map(|it| json!({"role": "system", "content": it})));
    match body.require("input")? {
        text if text.value.is_string() => {
            messages.push(json!({"role": "user", "content": text.string()?}))
        }
        items => {
            items.list(MAX_MESSAGES)?.try_for_each(|it| add_item(&it.object()?, &mut messages))?
        }
    }
    let tool = |tool: &Object| {
        unless_one_of(&tool.require("type")?, &["function"])?;
        chat_tool(tool, "parameters")
    };
    let tool_choice = match body.get("tool_choice") {
        Some(named) if named.value.is_object() => {
            let named = named.object()?;
            unless_one_of(&named.require("type")?, &["function"])?;
            json!({"function": {"name": named.require("name")?.string()?}})
        }
        mode => mode.map(|mode| mode.one_of(&["auto", "none", "required"])).transpose()?.into(),
    };
    let format = body.object("text")?.map(|text| text.object("format")).transpose()?.flatten();
    // Agents send an effort, and offer a web search, whatever the model and the server.
    let effort = body.object("reasoning")?.map(|it| it.one_of("effort", &EFFORTS)).transpose()?;
    let effort = effort.filter(|_| model.markup != Markup::None);
    let mut tools = body.objects("tools", MAX_TOOLS)?;
    tools.retain(|tool| {
        !tool.value()["type"].as_str().is_some_and(|it| it.starts_with("web_search"))
    });
    Ok(json!({
        "messages": messages,
        "tools": tools.iter().map(tool).collect::<Result<Vec<_>, _>>()?,
        "tool_choice": tool_choice,
        "parallel_tool_calls": body.flag("parallel_tool_calls")?,
        "response_format": format.as_ref().map(response_format).transpose()?,
        "reasoning_effort": effort,
        "max_tokens": body.integer("max_output_tokens", 1..=u32::MAX)?,
        "temperature": body.number("temperature", 0.0..=2.0)?,
        "top_p": body.number("top_p", 0.0..=1.0)?,
        "seed": body.integer("seed", i64::MIN..=i64::MAX)?,
        "stream": body.flag("stream")?,
    }))
}

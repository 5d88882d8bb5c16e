//! The body of Anthropic's `/v1/messages`, translated into a chat request.

use serde_json::{Value, json};

use super::chat::{self, MAX_MESSAGES};
use super::fields::{Field, Object};
use super::form::renamed;
use super::parts::{self, text_of};
use super::reasoning::{EFFORTS, SWITCHES};
use super::responses::{append, chat_tool};
use super::tools::MAX_TOOLS;
use super::unsupported::{self, Table, unless_one_of};
use super::{Served, ValidRequest};
use crate::error::ApiError;
use crate::output::Markup;
use crate::text::TextModel;

const UNSUPPORTED: Table = &[("container", &[]), ("mcp_servers", &["[]"])];
const OWN_NAMES: [(&str, &str); 4] = [
    (".function.parameters", ".input_schema"),
    (".function", ""),
    ("response_format.json_schema", "output_config.format"),
    ("stop", "stop_sequences"),
];

pub fn validate(body: &Object, served: &Served) -> Result<ValidRequest, ApiError> {
    let max_tokens = body.require("max_tokens")?.integer(1..=u32::MAX)?;
    let translated = translate(body, served.text)?;
    let last = translated["messages"].as_array().and_then(|all| all.last());
    if last.is_some_and(|last| last["role"] == "assistant") {
        let complaint = "must not end in the assistant's turn, since that cannot be continued";
        return Err(ApiError::invalid("messages", complaint).with_code("unsupported_parameter"));
    }
    // Agents ask for the same large number however long the conversation has grown.
    let request = chat::validate_up_to(&Object::root(&translated)?, served, Some(max_tokens));
    renamed(request, &OWN_NAMES)
}

pub fn render(body: &Object, served: &Served) -> Result<String, ApiError> {
    let translated = translate(body, served.text)?;
    let rendered = chat::render(&Object::root(&translated)?, served);
    rendered.map(|(text, _)| text).map_err(|error| error.renamed(&OWN_NAMES))
}

fn chat_part(block: &Object) -> Result<Value, ApiError> {
    let kind = unless_one_of(&block.require("type")?, &["text", "image", "document"])?;
    if kind == "text" {
        return Ok(parts::text_part(block.require("text")?.string()?));
    }
    let source = block.require("source")?.object()?;
    let is_link = unless_one_of(&source.require("type")?, &["base64", "url"])? == "url";
    let source = source.require(if is_link { "url" } else { "data" })?.string()?;
    Ok(match kind {
        "image" => parts::image_part(block, source, None),
        _ => parts::file_part(block, source, block.string("title")?, None),
    })
}

/// A user's turn has its results first, each of which is a message for a template.
fn add_turn(turn: &Object, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    let role = turn.require("role")?.one_of(&["user", "assistant", "system"])?;
    let (content, mut message) = (turn.require("content")?, json!({"role": role}));
    if content.value.is_string() {
        messages.push(json!({"role": role, "content": content.string()?}));
        return Ok(());
    }
    let kinds: &[_] = match role {
        "assistant" => &["text", "thinking", "redacted_thinking", "tool_use"],
        _ => &["text", "image", "document", "tool_result"],
    };
    let (mut calls, mut said, mut is_a_turn) = (Vec::new(), Vec::new(), role == "assistant");
    for block in content.list(MAX_MESSAGES)? {
        let block = block.object()?;
        let string = |name| block.require(name)?.string();
        match unless_one_of(&block.require("type")?, kinds)? {
            "text" if string("text")?.is_empty() => is_a_turn = true,
            "text" | "image" | "document" => said.push(chat_part(&block)?),
            "thinking" => append(&mut message["reasoning_content"], string("thinking")?),
            "tool_use" => {
                let arguments = block.require("input")?.object()?.value().to_string();
                let function = json!({"name": string("name")?, "arguments": arguments});
                calls.push(json!({"id": string("id")?, "type": "function", "function": function}));
            }
            "tool_result" => {
                let result = block.get("content").map(|it| parts::translated(&it, chat_part));
                let mut result = result.transpose()?.unwrap_or_default();
                if block.flag("is_error")? == Some(true) {
                    let first =
                        result.extract_if(..result.len().min(1), |it| it["type"] == "text").next();
                    let text =
                        first.as_ref().and_then(|it| it["text"].as_str()).unwrap_or_default();
                    result.insert(0, parts::text_part(&format!("Error: {text}")));
                }
                let id = string("tool_use_id")?;
                messages.push(json!({"role": "tool", "tool_call_id": id, "content": result}));
            }
            _ => {}
        }
    }
    if is_a_turn || !said.is_empty() {
        (message["content"], message["tool_calls"]) = (said.into(), calls.into());
        messages.push(message);
    }
    Ok(())
}

fn add_tool_choice(choice: &Object, chat: &mut Value) -> Result<(), ApiError> {
    chat["tool_choice"] = match choice.require("type")?.one_of(&["auto", "none", "any", "tool"])? {
        "tool" => json!({"function": {"name": choice.require("name")?.string()?}}),
        "any" => "required".into(),
        mode => mode.into(),
    };
    chat["parallel_tool_calls"] =
        choice.flag("disable_parallel_tool_use")?.map(|is_off| !is_off).into();
    Ok(())
}

/// Clients send these whatever the model, so they are wishes, which a template may not read.
fn add_reasoning(body: &Object, model: &TextModel, chat: &mut Value) -> Result<(), ApiError> {
    if let Some(thinking) = body.object("thinking")? {
        let is_on = thinking.require("type")?.string()? != "disabled";
        SWITCHES.iter().for_each(|name| chat["chat_template_kwargs"][name] = is_on.into());
    }
    let Some(config) = body.object("output_config")? else { return Ok(()) };
    if let Some(effort) =
        config.one_of("effort", &EFFORTS[2..])?.filter(|_| model.markup != Markup::None)
    {
        let effort = if ["low", "medium"].contains(&effort) { effort } else { "high" };
        chat["chat_template_kwargs"]["reasoning_effort"] = effort.into();
    }
    Ok(())
}

fn translate(body: &Object, model: &TextModel) -> Result<Value, ApiError> {
    unsupported::refuse(body, UNSUPPORTED)?;
    let system = body.get("system").map(|it| text_of(&it, &["text"])).transpose()?;
    let mut messages = Vec::from_iter(system.map(|it| json!({"role": "system", "content": it})));
    let mut turns = body.require("messages")?.list(MAX_MESSAGES)?;
    turns.try_for_each(|turn| add_turn(&turn.object()?, &mut messages))?;
    let tool = |tool: &Object| {
        tool.get("type").iter().try_for_each(|kind| unless_one_of(kind, &["custom"]).map(drop))?;
        chat_tool(tool, "input_schema")
    };
    let stops = |list: Field| {
        list.list(usize::MAX)?
            .map(|it| it.string().map(String::from))
            .collect::<Result<Vec<_>, _>>()
    };
    let mut chat = json!({
        "messages": messages,
        "tools": body.objects("tools", MAX_TOOLS)?.iter().map(tool).collect::<Result<Vec<_>, _>>()?,
        "stop": body.get("stop_sequences").map(stops).transpose()?,
        "temperature": body.number("temperature", 0.0..=2.0)?,
        "top_p": body.number("top_p", 0.0..=1.0)?,
        "top_k": body.integer("top_k", 0..=u32::MAX)?,
        "seed": body.integer("seed", i64::MIN..=i64::MAX)?,
        "stream": body.flag("stream")?,
    });
    body.object("tool_choice")?.iter().try_for_each(|choice| add_tool_choice(choice, &mut chat))?;
    add_reasoning(body, model, &mut chat)?;
    let newer = body.object("output_config")?.map(|it| it.object("format")).transpose()?.flatten();
    if let Some(format) = newer.or(body.object("output_format")?) {
        format.require("type")?.one_of(&["json_schema"])?;
        let schema = format.require("schema")?.object()?.value();
        chat["response_format"] = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    }
    Ok(chat)
}

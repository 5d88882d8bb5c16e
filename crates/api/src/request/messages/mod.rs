//! The body of Anthropic's `/v1/messages`, translated into a chat request.

mod blocks;
mod tools;

use serde_json::{Value, json};

use super::RequestContext;
use super::chat::{self, Overflow};
use super::fields::{Field, Object};
use super::history::entries;
use super::parts::text_of;
use super::tools::Toolbox;
use super::unsupported::{self, Table};
use super::valid::{ValidRequest, renamed};
use crate::error::ApiError;
use crate::text::{EFFORTS, SWITCHES, TextModel};

const UNSUPPORTED: Table = &[("container", &[]), ("mcp_servers", &["[]"])];
const OWN_NAMES: [(&str, &str); 2] =
    [("response_format.json_schema", "output_config.format"), ("stop", "stop_sequences")];
/// Claude Code opens its system prompt with a line for Anthropic's billing. The line differs in
/// each conversation, so no prefix after it would be found in the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn validate(body: &Object, ctx: &RequestContext) -> Result<ValidRequest, ApiError> {
    let max_tokens = body.require("max_tokens")?.integer(1..=u32::MAX)?;
    let (mut chat, tools) = translate(body, ctx.text)?;
    chat["max_tokens"] = max_tokens.into();
    renamed(chat::validate_with(&Object::root(&chat)?, &tools, Overflow::Refuse, ctx), &OWN_NAMES)
}

pub fn render(body: &Object, ctx: &RequestContext) -> Result<String, ApiError> {
    let (chat, tools) = translate(body, ctx.text)?;
    chat::render(&Object::root(&chat)?, &tools, ctx).map_err(|error| error.renamed(&OWN_NAMES))
}

fn system(body: &Object) -> Result<Option<Value>, ApiError> {
    let text = body.get("system").map(|it| text_of(&it, &["text"])).transpose()?;
    let text = match text.as_deref() {
        Some(text) if text.starts_with(BILLING_LINE) => text.split_once('\n').map(|(_, rest)| rest),
        text => text,
    };
    Ok(text.map(|text| json!({"role": "system", "content": text})))
}

/// Moves the system messages that follow the first question in front of it. Claude Code describes
/// its skills and surroundings there, and in front they are a prefix that the next conversation
/// shares.
fn instructions_first(messages: &mut [Value]) {
    let opening =
        messages.iter().take_while(|it| it["role"] == "system" || it["role"] == "user").count();
    messages[..opening].sort_by_key(|message| message["role"] == "user");
}

/// Returns whether the last message is the start of the answer. An empty one is dropped.
fn is_continued(messages: &mut Vec<Value>) -> bool {
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
    let is_open = |last: &Value| last["role"] == "assistant" && last["tool_calls"].get(0).is_none();
    messages.pop_if(|last| is_open(last) && is_empty(&last["content"])).is_none()
        && messages.last().is_some_and(is_open)
}

/// Translates `thinking` and `effort`. Clients send them whatever the model, so a template that
/// does not read them is no error.
fn add_reasoning(body: &Object, model: &TextModel, chat: &mut Value) -> Result<(), ApiError> {
    let config = body.object("output_config")?;
    let effort = config.map(|it| it.one_of("effort", &EFFORTS[2..])).transpose()?.flatten();
    let mut variables = effort.map(|effort| model.efforts.variables(effort)).unwrap_or_default();
    // An effort alone does not turn reasoning on.
    variables.retain(|name, _| !SWITCHES.contains(&name.as_str()));
    if let Some(thinking) = body.object("thinking")? {
        let is_on = thinking.require("type")?.string()? != "disabled";
        variables.extend(SWITCHES.map(|name| (name.into(), is_on.into())));
    }
    chat["chat_template_kwargs"] = variables.into();
    Ok(())
}

fn translate(body: &Object, model: &TextModel) -> Result<(Value, Toolbox), ApiError> {
    unsupported::refuse(body, UNSUPPORTED)?;
    let (mut tools, mut messages) = (tools::read(body)?, Vec::from_iter(system(body)?));
    for turn in entries(&body.require("messages")?)? {
        blocks::add_turn(&turn, &mut tools, &mut messages)?;
    }
    instructions_first(&mut messages);
    let stops = |list: Field| {
        list.list(usize::MAX)?
            .map(|it| it.string().map(String::from))
            .collect::<Result<Vec<_>, _>>()
    };
    let mut chat = json!({
        "continue_final_message": is_continued(&mut messages),
        "stop": body.get("stop_sequences").map(stops).transpose()?,
        "temperature": body.number("temperature", 0.0..=2.0)?,
        "top_p": body.number("top_p", 0.0..=1.0)?,
        "top_k": body.integer("top_k", 0..=u32::MAX)?,
        "seed": body.integer("seed", i64::MIN..=i64::MAX)?,
        "stream": body.flag("stream")?,
    });
    chat["messages"] = messages.into();
    if let Some(choice) = body.object("tool_choice")? {
        tools::add_choice(&choice, &mut tools, &mut chat)?;
    }
    add_reasoning(body, model, &mut chat)?;
    let newer = body.object("output_config")?.map(|it| it.object("format")).transpose()?.flatten();
    if let Some(format) = newer.or(body.object("output_format")?) {
        format.require("type")?.one_of(&["json_schema"])?;
        let schema = format.require("schema")?.object()?.value();
        chat["response_format"] = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    }
    Ok((chat, tools))
}

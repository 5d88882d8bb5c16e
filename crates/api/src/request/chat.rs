//! The body of `/v1/chat/completions`.

use serde_json::Value;
use trackyard_wire::generation::MAX_TOP_LOGPROBS;

use super::fields::{Field, Object};
use super::options::{Options, RouteOptions};
use super::prompt::Prompt;
use super::{Served, ValidRequest, form, reasoning, tools, unsupported};
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::output::Markup;
use crate::text::{Conversation, Message, TextModel};

pub const MAX_MESSAGES: usize = 4096;
/// What clients call an earlier turn's reasoning. Templates read the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub fn validate(body: &Object, served: &Served) -> Result<ValidRequest, ApiError> {
    validate_up_to(body, served, None)
}

/// `wished_tokens` are generated as far as the context has room for them.
pub fn validate_up_to(
    body: &Object,
    served: &Served,
    wished_tokens: Option<u32>,
) -> Result<ValidRequest, ApiError> {
    let route = RouteOptions {
        echo: false,
        logprobs: logprobs(body)?,
        default_max_tokens: wished_tokens.or(served.text.defaults.max_tokens).unwrap_or(u32::MAX),
        markup: served.text.markup,
    };
    let options = Options::read(body, route, served.text)?;
    let constraint = Constraint { form: form::read(body)?, tools: tools::read(body)? };
    // The template writes the special tokens itself.
    let add_special_tokens = body.flag("add_special_tokens")?.unwrap_or(false);
    let text = render(body, served.text)?;
    let prompt = Prompt::from_text("messages", text.clone(), add_special_tokens, served)?;
    let compiled = constraint.compile(served.text, served.text.markup, &text)?;
    ValidRequest::new([Ok(prompt)], options, compiled, served)
}

/// The conversation as the text that the model reads.
pub fn render(body: &Object, model: &TextModel) -> Result<String, ApiError> {
    unsupported::refuse(body, unsupported::IN_CHAT)?;
    let list = body.require("messages")?;
    let objects = list.list(MAX_MESSAGES)?.map(Field::object).collect::<Result<Vec<_>, _>>()?;
    if objects.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    let messages = objects.iter().map(message).collect::<Result<Vec<_>, _>>()?;
    let mut tools = (!tools::list(body)?.is_empty()).then(|| body.value()["tools"].clone());
    // Its template fails on a tool that has no description.
    if let (Markup::Harmony { .. }, Some(Value::Array(tools))) = (model.markup, &mut tools) {
        let all = tools.iter_mut().map(|tool| &mut tool["function"]["description"]);
        all.filter(|it| it.is_null()).for_each(|description| *description = "".into());
    }
    model.render_chat(Conversation {
        messages,
        tools: tools.as_ref(),
        add_generation_prompt: body.flag("add_generation_prompt")?.unwrap_or(true),
        variables: reasoning::variables(body, model)?,
    })
}

fn logprobs(body: &Object) -> Result<Option<u8>, ApiError> {
    let alternatives = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match body.flag("logprobs")? {
        Some(true) => Ok(Some(alternatives)),
        _ if alternatives == 0 => Ok(None),
        _ => Err(body.require("top_logprobs")?.must_be("0 unless `logprobs` is true")),
    }
}

fn message<'a>(object: &Object<'a>) -> Result<Message<'a>, ApiError> {
    unsupported::refuse(object, unsupported::IN_MESSAGE)?;
    let role = object.require("role")?.one_of(&ROLES)?;
    let content = match object.get("content") {
        None if role == "assistant" => String::new(),
        _ => text_of(&object.require("content")?, &["text"])?,
    };
    let is_empty = content.is_empty();
    let mut message = Message { role, content: Some(content), ..Message::default() };
    for name in ["name", "tool_call_id"].into_iter().chain(REASONING) {
        message.others.extend(object.string(name)?.map(|text| (name, text)));
    }
    for call in object.objects("tool_calls", tools::MAX_TOOLS)? {
        call.string("id")?;
        let (mut written, (_, function)) = (call.value().clone(), tools::function(&call)?);
        if function.get("arguments").is_none_or(|arguments| arguments.value == "") {
            written["function"]["arguments"] = "{}".into();
        }
        message.tool_calls.push(written);
    }
    if let Some(&text) = REASONING.iter().find_map(|name| message.others.get(name)) {
        message.others.entry(REASONING[0]).or_insert(text);
        // Harmony's template takes the content of a call for its thinking, and refuses to have both.
        if message.tool_calls.is_empty() || is_empty {
            message.others.entry(REASONING[1]).or_insert(text);
        }
    }
    Ok(message)
}

/// A string, or parts of these types, which are joined by newlines.
pub fn text_of(field: &Field, types: &[&str]) -> Result<String, ApiError> {
    if field.value.is_string() {
        return field.string().map(String::from);
    }
    let parts = field.list(usize::MAX).map_err(|_| field.must_be("a string or a list of parts"))?;
    Ok(parts.map(|part| text_part(part, types)).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn text_part<'a>(part: Field<'a>, types: &[&str]) -> Result<&'a str, ApiError> {
    let part = part.object()?;
    let kind = part.require("type")?;
    unsupported::unless_one_of(&kind, types)?;
    part.require("text")?.string()
}

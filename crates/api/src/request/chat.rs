//! The body of `/v1/chat/completions`.

use trackyard_wire::generation::MAX_TOP_LOGPROBS;

use super::fields::{Field, Object};
use super::options::{Options, RouteOptions};
use super::prompt::Prompt;
use super::{Served, ValidRequest, reasoning, unsupported};
use crate::error::ApiError;
use crate::text::{Conversation, Message, TextModel};

const MAX_MESSAGES: usize = 4096;
const MAX_TOOLS: usize = 1024;
/// What clients call an earlier turn's reasoning. Templates read the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub fn validate(body: &Object, served: &Served) -> Result<ValidRequest, ApiError> {
    let route = RouteOptions {
        echo: false,
        logprobs: logprobs(body)?,
        default_max_tokens: u32::MAX,
        markup: served.text.markup,
    };
    let options = Options::read(body, route, served.text)?;
    // The model's calls would come back as text, where a client would not look for them.
    if body.get("tool_choice").is_none_or(|choice| choice.value != "none")
        && let Some(tools) = tools(body)?
    {
        return Err(unsupported::error(&tools, r#"[], or with a `tool_choice` of "none""#));
    }
    // The template writes the special tokens itself.
    let add_special_tokens = body.flag("add_special_tokens")?.unwrap_or(false);
    let text = render(body, served.text)?;
    let prompt = Prompt::from_text("messages", text, add_special_tokens, served);
    ValidRequest::new([prompt], options, served)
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
    model.render_chat(Conversation {
        messages,
        tools: tools(body)?.map(|tools| tools.value),
        add_generation_prompt: body.flag("add_generation_prompt")?.unwrap_or(true),
        variables: reasoning::variables(body, model)?,
    })
}

/// A list of tools or of calls, each with a function that has a name.
fn check_functions(list: &Field) -> Result<(), ApiError> {
    list.list(MAX_TOOLS)?.try_for_each(|item| {
        item.object()?.require("function")?.object()?.require("name")?.string().map(drop)
    })
}

/// `None` for an empty list.
fn tools<'a>(body: &Object<'a>) -> Result<Option<Field<'a>>, ApiError> {
    let Some(tools) = body.get("tools") else { return Ok(None) };
    check_functions(&tools)?;
    Ok(tools.value.get(0).map(|_| tools))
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
    let role_field = object.require("role")?;
    let role = role_field.string()?;
    if !ROLES.contains(&role) {
        return Err(role_field.must_be(format!("one of {}", ROLES.join(", "))));
    }
    let content = match object.get("content") {
        None if role == "assistant" => String::new(),
        _ => content(&object.require("content")?)?,
    };
    let is_empty = content.is_empty();
    let mut message = Message { role, content: Some(content), ..Message::default() };
    for name in ["name", "tool_call_id"].into_iter().chain(REASONING) {
        message.others.extend(object.string(name)?.map(|text| (name, text)));
    }
    if let Some(calls) = object.get("tool_calls") {
        check_functions(&calls)?;
        message.tool_calls = calls.value.as_array().cloned().unwrap_or_default();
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

fn content(field: &Field) -> Result<String, ApiError> {
    if let Some(text) = field.value.as_str() {
        return Ok(text.to_owned());
    }
    let parts = field.list(usize::MAX).map_err(|_| field.must_be("a string or a list of parts"))?;
    Ok(parts.map(text_part).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn text_part<'a>(part: Field<'a>) -> Result<&'a str, ApiError> {
    let part = part.object()?;
    let kind = part.require("type")?;
    if kind.string()? != "text" {
        return Err(unsupported::error(&kind, r#""text""#));
    }
    part.require("text")?.string()
}

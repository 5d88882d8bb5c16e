//! The body of `/v1/chat/completions`.

use serde_json::Value;
use trackyard_wire::generation::MAX_TOP_LOGPROBS;

use super::fields::{Field, Object};
use super::options::{Options, RouteOptions};
use super::parts::Parts;
use super::prompt::Prompt;
use super::{Served, ValidRequest, form, reasoning, tools, unsupported};
use crate::attachments::{Attachment, Reading};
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
    let (text, readings) = render(body, served)?;
    let tiles = readings.iter().flat_map(|reading| reading.tiles.clone()).collect();
    let previews = readings.into_iter().flat_map(|reading| reading.previews).collect();
    let prompt = Prompt::from_text("messages", text.clone(), add_special_tokens, served)?;
    let prompt = prompt.with_tiles(tiles, served.text);
    let compiled = constraint.compile(served.text, served.text.markup, &text)?;
    let mut request = ValidRequest::new([Ok(prompt)], options, compiled, served)?;
    request.previews = previews;
    Ok(request)
}

/// The conversation as the text that the model reads, and what its attachments have become.
pub fn render(body: &Object, served: &Served) -> Result<(String, Vec<Reading>), ApiError> {
    let (model, mut attachments) = (served.text, Vec::new());
    unsupported::refuse(body, unsupported::IN_CHAT)?;
    let list = body.require("messages")?;
    let objects = list.list(MAX_MESSAGES)?.map(Field::object).collect::<Result<Vec<_>, _>>()?;
    if objects.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    let messages = objects.iter().map(|object| message(object, model, &mut attachments));
    let (mut messages, parts): (Vec<_>, Vec<_>) = messages.collect::<Result<_, _>>()?;
    let mut tools = (!tools::list(body)?.is_empty()).then(|| body.value()["tools"].clone());
    // Its template fails on a tool that has no description.
    if let (Markup::Harmony { .. }, Some(Value::Array(tools))) = (model.markup, &mut tools) {
        let all = tools.iter_mut().map(|tool| &mut tool["function"]["description"]);
        all.filter(|it| it.is_null()).for_each(|description| *description = "".into());
    }
    let add_generation_prompt = body.flag("add_generation_prompt")?.unwrap_or(true);
    let variables = reasoning::variables(body, model)?;
    let readings = if attachments.is_empty() { Vec::new() } else { (served.read)(&attachments)? };
    let mut unused = readings.iter();
    for (message, parts) in messages.iter_mut().zip(parts) {
        message.content = Some(parts.join(&mut unused, served));
        copy_reasoning(message);
    }
    let conversation =
        Conversation { messages, tools: tools.as_ref(), add_generation_prompt, variables };
    let text = with_pictures(model.render_chat(conversation)?, &readings, model)?;
    Ok((text, readings))
}

/// Puts each picture's tokens where the template has left its placeholder.
fn with_pictures(
    text: String,
    readings: &[Reading],
    model: &TextModel,
) -> Result<String, ApiError> {
    let pictures: Vec<_> =
        readings.iter().flat_map(|it| &it.pictures).map(String::as_str).collect();
    let Some(images) = model.images.as_ref().filter(|_| !pictures.is_empty()) else {
        return Ok(text);
    };
    let (placeholder, count) = (&images.placeholder, pictures.len());
    let found = text.matches(placeholder).count();
    if found != count {
        let cause = if found > count { "a text spells it" } else { "the template drops some" };
        let complaint = format!("has {count} images, but {placeholder} {found} times: {cause}");
        return Err(ApiError::invalid("messages", complaint));
    }
    let pieces = text.split(placeholder).zip(pictures.into_iter().chain([""]));
    Ok(pieces.flat_map(|(before, picture)| [before, picture]).collect())
}

fn logprobs(body: &Object) -> Result<Option<u8>, ApiError> {
    let alternatives = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match body.flag("logprobs")? {
        Some(true) => Ok(Some(alternatives)),
        _ if alternatives == 0 => Ok(None),
        _ => Err(body.require("top_logprobs")?.must_be("0 unless `logprobs` is true")),
    }
}

/// Its content is left for when the attachments have been read.
fn message<'a>(
    object: &Object<'a>,
    model: &TextModel,
    attachments: &mut Vec<Attachment<'a>>,
) -> Result<(Message<'a>, Parts<'a>), ApiError> {
    unsupported::refuse(object, unsupported::IN_MESSAGE)?;
    let role = object.require("role")?.one_of(&ROLES)?;
    let content = match object.get("content") {
        None if role == "assistant" => None,
        _ => Some(object.require("content")?),
    };
    let parts = Parts::read(content, model, attachments)?;
    let mut message = Message { role, ..Message::default() };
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
    Ok((message, parts))
}

fn copy_reasoning(message: &mut Message) {
    if let Some(&text) = REASONING.iter().find_map(|name| message.others.get(name)) {
        message.others.entry(REASONING[0]).or_insert(text);
        // Harmony's template takes the content of a call for its thinking, and refuses to have both.
        if message.tool_calls.is_empty() || message.content.as_deref() == Some("") {
            message.others.entry(REASONING[1]).or_insert(text);
        }
    }
}

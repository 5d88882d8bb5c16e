//! The body of `/v1/chat/completions`, which the other APIs' bodies are translated into.

use trackyard_generation::MAX_TOP_LOGPROBS;

use super::fields::Object;
use super::history::History;
use super::options::{Options, RouteOptions};
use super::prompt::Prompt;
use super::tools::Toolbox;
use super::{Served, ValidRequest, form, truncation};
use crate::attachments::Reading;
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::output::{Markup, Splitter, THINK_TAGS};

/// What becomes of a conversation that is too long for the context.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    Refuse,
    Truncate,
}

pub fn validate(body: &Object, served: &Served) -> Result<ValidRequest, ApiError> {
    validate_with(body, &Toolbox::of_chat(body)?, Overflow::Refuse, served)
}

/// Validates a chat request, with `tools` in place of the body's own.
pub fn validate_with(
    body: &Object,
    tools: &Toolbox,
    overflow: Overflow,
    served: &Served,
) -> Result<ValidRequest, ApiError> {
    let model = served.text;
    let default_max_tokens = model.defaults.max_tokens.unwrap_or(u32::MAX);
    let route = RouteOptions { echo: false, logprobs: logprobs(body)?, default_max_tokens };
    let options = Options::read(body, route, model)?;
    let constraint = Constraint { form: form::read(body)?, tools: tools.choose(body)? };
    // The template writes the special tokens itself.
    let add_special_tokens = body.flag("add_special_tokens")?.unwrap_or(false);
    let mut history = History::read(body, tools, served)?;
    if overflow == Overflow::Truncate {
        history = truncation::fitted(history, options.max_tokens, served)?;
    }
    let resumed = history.continued().map(|text| resumption(text, model.markup));
    if let Some(param) = constraint.binding_param().filter(|_| resumed.is_some()) {
        let complaint = "cannot be enforced on an answer that the last message has begun";
        return Err(ApiError::invalid(param, complaint));
    }
    let (mut prompt, readings) = prompt(history, add_special_tokens, served)?;
    let (markup, lead) = resumed.unwrap_or((model.markup, prompt.text.as_deref().unwrap_or("")));
    let compiled = constraint.compile(model, markup, lead)?;
    prompt.splitter = Splitter::new(markup, lead);
    let mut request = ValidRequest::new([Ok(prompt)], options, compiled, served)?;
    served.metrics.left_out.inc_by(readings.iter().filter(|it| it.is_note).count() as u64);
    request.previews = readings.into_iter().flat_map(|reading| reading.previews).collect();
    Ok(request)
}

pub fn prompt(
    history: History,
    add_special_tokens: bool,
    served: &Served,
) -> Result<(Prompt, Vec<Reading>), ApiError> {
    let (text, readings) = history.render(served.text)?;
    let tiles = readings.iter().flat_map(|reading| reading.tiles.clone()).collect();
    let prompt = Prompt::from_text("messages", text, served, |text| {
        served.encode_chat(text, add_special_tokens)
    })?;
    Ok((prompt.with_tiles(tiles, served.text), readings))
}

/// Returns the conversation as the text that the model reads.
pub fn render(body: &Object, tools: &Toolbox, served: &Served) -> Result<String, ApiError> {
    Ok(History::read(body, tools, served)?.render(served.text)?.0)
}

/// Returns the markup of what follows a message's `text`, and the end of a prompt that would lead
/// to it.
fn resumption(text: &str, markup: Markup) -> (Markup, &'static str) {
    let [open, close] = THINK_TAGS;
    let is_reasoning = text.trim_start().starts_with(open) && !text.contains(close);
    if markup == Markup::Think && is_reasoning { (markup, open) } else { (Markup::None, "") }
}

fn logprobs(body: &Object) -> Result<Option<u8>, ApiError> {
    let alternatives = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match body.flag("logprobs")? {
        Some(true) => Ok(Some(alternatives)),
        _ if alternatives == 0 => Ok(None),
        _ => Err(body.require("top_logprobs")?.must_be("0 unless `logprobs` is true")),
    }
}

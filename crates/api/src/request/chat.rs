//! The body of `/v1/chat/completions`, which the other APIs' bodies are translated into.

use trackyard_generation::MAX_TOP_LOGPROBS;

use super::fields::Object;
use super::history::History;
use super::options::{Options, RouteOptions};
use super::tools::Toolbox;
use super::{RequestContext, ValidRequest, output_format, truncation};
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::output::{ReasoningMarkup, ReasoningSplitter};

/// What becomes of a conversation that is too long for the context.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    Refuse,
    Truncate,
}

pub fn validate(body: &Object, ctx: &RequestContext) -> Result<ValidRequest, ApiError> {
    validate_with(body, &Toolbox::of_chat(body)?, Overflow::Refuse, ctx)
}

/// Validates a chat request, with `tools` in place of the body's own.
pub fn validate_with(
    body: &Object,
    tools: &Toolbox,
    overflow: Overflow,
    ctx: &RequestContext,
) -> Result<ValidRequest, ApiError> {
    let model = ctx.text;
    let default_max_tokens = model.defaults.max_tokens.unwrap_or(u32::MAX);
    let route = RouteOptions { echo: false, logprobs: logprobs(body)?, default_max_tokens };
    let options = Options::read(body, route, model)?;
    let constraint =
        Constraint { output_format: output_format::read(body)?, tools: tools.choose(body)? };
    // The template writes the special tokens itself.
    let add_special_tokens = body.flag("add_special_tokens")?.unwrap_or(false);
    let history = History::read(body, tools, ctx)?;
    let continued = history.continued().map(|text| continuation(text, model.markup));
    if let Some(param) = constraint.binding_param().filter(|_| continued.is_some()) {
        let complaint = "cannot be enforced on an answer that the last message has begun";
        return Err(ApiError::invalid(param, complaint));
    }
    let (mut prompt, decoded_files) = match overflow {
        Overflow::Refuse => history.into_prompt(add_special_tokens, ctx)?,
        Overflow::Truncate => {
            truncation::fitted(history, add_special_tokens, options.max_tokens, ctx)?
        }
    };
    let (markup, lead) = continued.unwrap_or((model.markup, prompt.text.as_deref().unwrap_or("")));
    let compiled = constraint.compile(model, markup, lead)?;
    prompt.splitter = ReasoningSplitter::new(markup, lead);
    let mut request = ValidRequest::new([Ok(prompt)], options, compiled, ctx)?;
    ctx.metrics.left_out.inc_by(decoded_files.iter().filter(|it| it.is_note).count() as u64);
    request.previews =
        decoded_files.into_iter().flat_map(|decoded_file| decoded_file.previews).collect();
    Ok(request)
}

/// Returns the conversation as the text that the model reads.
pub fn render(body: &Object, tools: &Toolbox, ctx: &RequestContext) -> Result<String, ApiError> {
    Ok(History::read(body, tools, ctx)?.render(ctx.text)?.0)
}

/// Returns the markup of what follows a message's `text`, and the end of a prompt that would lead
/// to it.
fn continuation(text: &str, markup: ReasoningMarkup) -> (ReasoningMarkup, &'static str) {
    match markup {
        ReasoningMarkup::Think([open, close])
            if text.trim_start().starts_with(open) && !text.contains(close) =>
        {
            (markup, open)
        }
        _ => (ReasoningMarkup::None, ""),
    }
}

fn logprobs(body: &Object) -> Result<Option<u8>, ApiError> {
    let alternatives = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match body.flag("logprobs")? {
        Some(true) => Ok(Some(alternatives)),
        _ if alternatives == 0 => Ok(None),
        _ => Err(body.require("top_logprobs")?.must_be("0 unless `logprobs` is true")),
    }
}

//! The body of `/v1/completions`.

use serde_json::Value;
use trackyard_generation::MAX_TOP_LOGPROBS;

use super::fields::{Field, Object};
use super::options::{MAX_SEQUENCES_PER_REQUEST, Options, RouteOptions};
use super::prompt::Prompt;
use super::{RequestContext, ValidRequest, output_format, unsupported};
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::output::ReasoningMarkup;
use crate::text::{Infill, TextModel};

const DEFAULT_MAX_TOKENS: u32 = 16;

pub fn validate(body: &Object, ctx: &RequestContext) -> Result<ValidRequest, ApiError> {
    let route = RouteOptions {
        echo: body.flag("echo")?.unwrap_or(false),
        logprobs: body.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?,
        default_max_tokens: ctx.text.defaults.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
    };
    let mut options = Options::read(body, route, ctx.text)?;
    let constraint = Constraint { output_format: output_format::read(body)?, tools: None };
    let add_special_tokens = body.flag("add_special_tokens")?.unwrap_or(true);
    let infill = infill(body, &options, ctx.text)?;
    if let Some((infill, _)) = infill.filter(|_| !options.ignore_eos) {
        options.stop_tokens.extend(&infill.end_tokens);
    }

    let fields = batch(body.require("prompt")?)?;
    let (prompts, choices) = (fields.len(), options.choices);
    if prompts * choices > MAX_SEQUENCES_PER_REQUEST {
        let complaint = format!(
            "times the number of prompts must be at most {MAX_SEQUENCES_PER_REQUEST}, \
             but is {choices} times {prompts}"
        );
        return Err(ApiError::invalid("n", complaint));
    }
    let prompts = fields.iter().map(|field| match field.value {
        Value::String(_) => {
            let given = field.string()?;
            let text = infill.map_or(given.into(), |(infill, suffix)| infill.prompt(given, suffix));
            let encode = |text: &str| ctx.encode(text, add_special_tokens);
            let prompt = Prompt::from_text(&field.path, text, ctx, encode)?;
            Ok(prompt.written_as(given))
        }
        Value::Array(_) if infill.is_some() => Err(field.must_be("a string beside a `suffix`")),
        Value::Array(_) => Prompt::from_ids(field, ctx),
        _ => Err(field.must_be("a string or a list of token ids")),
    });
    ValidRequest::new(
        prompts,
        options,
        constraint.compile(ctx.text, ReasoningMarkup::None, "")?,
        ctx,
    )
}

/// Returns the model's way to fill in a middle, and the suffix, if the request has one.
fn infill<'a>(
    body: &Object<'a>,
    options: &Options,
    model: &'a TextModel,
) -> Result<Option<(&'a Infill, &'a str)>, ApiError> {
    let Some(suffix) = body.string("suffix")?.filter(|suffix| !suffix.is_empty()) else {
        return Ok(None);
    };
    match &model.infill {
        None => Err(unsupported::error(
            &body.require("suffix")?,
            r#""" by a model without fill-in-the-middle tokens"#,
        )),
        Some(_) if options.route.echo => Err(ApiError::invalid("suffix", "cannot go with `echo`")),
        Some(infill) => Ok(Some((infill, suffix))),
    }
}

/// Returns one field for each prompt. A list of numbers is one prompt, not a batch.
fn batch(prompt: Field) -> Result<Vec<Field>, ApiError> {
    match prompt.value.get(0) {
        Some(Value::String(_) | Value::Array(_)) => {
            Ok(prompt.list(MAX_SEQUENCES_PER_REQUEST)?.collect())
        }
        _ => Ok(vec![prompt]),
    }
}

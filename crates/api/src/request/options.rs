//! The fields that chat and text completions share.

use trackyard_generation::Sampling;

use super::fields::{Field, Object};
use super::{sampling, unsupported};
use crate::error::ApiError;
use crate::text::TextModel;

/// The limit on prompts × `n`.
pub const MAX_SEQUENCES_PER_REQUEST: usize = 128;

// These limits together bound the text that is held back, and the search for each token.
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_STOP_TOKENS: usize = 1024;

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
}

/// What a route decides for itself.
pub struct RouteOptions {
    pub echo: bool,
    /// The number of alternatives, if logprobs are wanted at all.
    pub logprobs: Option<u8>,
    pub default_max_tokens: u32,
}

pub struct Options {
    pub route: RouteOptions,
    pub choices: usize,
    /// The most tokens to generate. The context may leave room for fewer.
    pub max_tokens: u32,
    pub min_tokens: u32,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    pub seed: Option<i64>,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub shows_stop: bool,
    pub delivery: Delivery,
}

impl Options {
    pub fn read(body: &Object, route: RouteOptions, model: &TextModel) -> Result<Self, ApiError> {
        unsupported::refuse(body, unsupported::IN_GENERATION)?;
        let choices = body.integer("n", 1..=MAX_SEQUENCES_PER_REQUEST)?.unwrap_or(1);
        if let Some(best_of) = body.get("best_of").filter(|field| *field.value != choices) {
            return Err(unsupported::error(&best_of, &format!("the value of `n`, {choices}")));
        }
        // Generating nothing makes sense only when the prompt comes back.
        let token_range = u32::from(!route.echo)..=u32::MAX;
        let max_tokens = body.integer("max_tokens", token_range.clone())?;
        let max_tokens = body.integer("max_completion_tokens", token_range)?.or(max_tokens);
        let min_tokens =
            body.integer("min_tokens", 0..=max_tokens.unwrap_or(u32::MAX))?.unwrap_or(0);
        let id = |item: Field| item.token_id(item.value.as_u64(), model.vocabulary.size());
        let stop_tokens =
            body.get("stop_token_ids").map(|it| it.list(MAX_STOP_TOKENS)?.map(id).collect());
        Ok(Self {
            max_tokens: max_tokens.unwrap_or(route.default_max_tokens.max(min_tokens)),
            min_tokens,
            route,
            choices,
            stop_tokens: stop_tokens.transpose()?.unwrap_or_default(),
            shows_stop: body.flag("include_stop_str_in_output")?.unwrap_or(false),
            ignore_eos: body.flag("ignore_eos")?.unwrap_or(false),
            sampling: sampling::read(body, &model.defaults, model.vocabulary.size())?,
            seed: body.integer("seed", i64::MIN..=i64::MAX)?,
            stop: stop_strings(body)?,
            delivery: delivery(body)?,
        })
    }
}

fn delivery(body: &Object) -> Result<Delivery, ApiError> {
    let include_usage = match body.object("stream_options")? {
        Some(options) => options.flag("include_usage")?.unwrap_or(false),
        None => false,
    };
    Ok(match body.flag("stream")? {
        Some(true) => Delivery::Stream { include_usage },
        _ => Delivery::Whole,
    })
}

fn stop_strings(body: &Object) -> Result<Vec<String>, ApiError> {
    match body.get("stop") {
        None => Ok(Vec::new()),
        Some(list) if list.value.is_array() => {
            list.list(MAX_STOP_STRINGS)?.map(stop_string).collect()
        }
        Some(single) => Ok(vec![stop_string(single)?]),
    }
}

fn stop_string(field: Field) -> Result<String, ApiError> {
    let stop = field.string()?;
    if !(1..=MAX_STOP_BYTES).contains(&stop.len()) {
        let complaint = format!("must have 1 to {MAX_STOP_BYTES} bytes, but has {}", stop.len());
        return Err(ApiError::invalid(&field.path, complaint));
    }
    Ok(stop.to_owned())
}

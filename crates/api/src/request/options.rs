//! The fields that chat and text completions share.

use trackyard_wire::generation::Sampling;

use super::fields::{Field, Object};
use super::{MAX_SEQUENCES_PER_REQUEST, sampling, unsupported};
use crate::error::ApiError;
use crate::output::Markup;
use crate::text::TextModel;

// Together these bound the text that is held back, and the search for each token.
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;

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
    pub markup: Markup,
}

pub struct Options {
    pub route: RouteOptions,
    pub choices: usize,
    pub max_tokens: Option<u32>,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    pub seed: Option<i64>,
    pub stop: Vec<String>,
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
        Ok(Self {
            route,
            choices,
            max_tokens: body.integer("max_completion_tokens", token_range)?.or(max_tokens),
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

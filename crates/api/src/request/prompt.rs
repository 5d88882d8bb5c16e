//! A prompt as tokens, and whether it fits the context.

use axum::http::StatusCode;
use trackyard_wire::generation::Tile;

use super::Served;
use super::fields::Field;
use crate::error::ApiError;
use crate::text::{Encoded, TextModel};

/// A text of up to this size, or of up to `PLAUSIBLE_BYTES_PER_TOKEN` times the context, is
/// tokenized outright. A longer one is first counted in slices of this size.
const SLICE_BYTES: usize = 128 << 10;
const PLAUSIBLE_BYTES_PER_TOKEN: usize = 8;

pub struct Prompt {
    /// The parameter to blame in errors.
    param: String,
    pub tokens: Vec<u32>,
    /// Each after its first position.
    pub tiles: Vec<(u32, Tile)>,
    /// Absent if the client sent token ids.
    pub text: Option<String>,
    /// How many of the first tokens the tokenizer put before the text.
    pub added_tokens: usize,
}

impl Prompt {
    pub fn from_ids(field: &Field, served: &Served) -> Result<Self, ApiError> {
        let tokens = field.token_ids(served.text.vocabulary.size())?;
        if tokens.is_empty() {
            return Err(empty(&field.path));
        }
        Ok(Self {
            param: field.path.clone(),
            tokens,
            tiles: Vec::new(),
            text: None,
            added_tokens: 0,
        })
    }

    pub fn from_text(
        param: &str,
        text: String,
        add_special_tokens: bool,
        served: &Served,
    ) -> Result<Self, ApiError> {
        refuse_if_far_too_long(param, &text, served)?;
        let Encoded { ids: tokens, added_tokens } = served.encode(&text, add_special_tokens)?;
        if text.is_empty() || tokens.is_empty() {
            return Err(empty(param));
        }
        let vocab_size = served.text.vocabulary.size();
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab_size) {
            let complaint = format!("has token id {id}, but the model has {vocab_size} tokens");
            return Err(ApiError::invalid(param, complaint));
        }
        Ok(Self {
            param: param.to_owned(),
            tokens,
            tiles: Vec::new(),
            text: Some(text),
            added_tokens,
        })
    }

    /// They take the places of its placeholders, in order.
    pub fn with_tiles(self, tiles: Vec<Tile>, model: &TextModel) -> Self {
        let Some(shape) = model.images.as_ref().map(|it| it.shape) else { return self };
        let places = (0..).zip(&self.tokens).filter(|(_, token)| **token == shape.placeholder);
        let starts = places.map(|(position, _)| position).step_by(shape.tile_tokens);
        Self { tiles: starts.zip(tiles).collect(), ..self }
    }

    /// How many tokens to generate: all that were `asked` for, or else as many of `default` as fit.
    pub fn max_tokens(
        &self,
        asked: Option<u32>,
        default: u32,
        context: usize,
    ) -> Result<u32, ApiError> {
        let length = self.tokens.len();
        let Some(room) = context.checked_sub(length) else {
            return Err(too_long(&self.param, format!("{length} tokens"), context));
        };
        let room = u32::try_from(room).unwrap_or(u32::MAX);
        let wanted = asked.unwrap_or(default.min(room).max(1));
        if wanted > room {
            let total = length as u64 + u64::from(wanted);
            let size = format!("{length} tokens, and with {wanted} to generate needs {total}");
            return Err(too_long(&self.param, size, context));
        }
        Ok(wanted)
    }
}

/// Keeps the cost of refusing a text in proportion to the context, not to the text.
fn refuse_if_far_too_long(param: &str, text: &str, served: &Served) -> Result<(), ApiError> {
    let context = served.context_tokens;
    if text.len() <= context.saturating_mul(PLAUSIBLE_BYTES_PER_TOKEN) {
        return Ok(());
    }
    let (mut rest, mut counted) = (text, 0);
    while rest.len() > SLICE_BYTES {
        let (slice, after) = rest.split_at(rest.floor_char_boundary(SLICE_BYTES));
        counted += served.encode(slice, false)?.ids.len();
        // A cut can split a token, so only a wide margin is proof.
        if counted / 2 > context {
            return Err(too_long(param, format!("at least {counted} tokens"), context));
        }
        rest = after;
    }
    Ok(())
}

fn empty(param: &str) -> ApiError {
    ApiError::invalid(param, "must not be empty")
}

fn too_long(param: &str, size: String, context: usize) -> ApiError {
    let message =
        format!("the maximum context length is {context} tokens, but the prompt has {size}");
    ApiError::new(StatusCode::BAD_REQUEST, message)
        .with_param(param)
        .with_code("context_length_exceeded")
}

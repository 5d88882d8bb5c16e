//! A prompt as tokens, and whether it fits the context.

use trackyard_generation::Tile;

use super::RequestContext;
use super::fields::Field;
use crate::error::ApiError;
use crate::output::ReasoningSplitter;
use crate::text::{Encoded, TextModel};

/// The size of the slices of a long text. A text of up to this size, or of up to
/// `PLAUSIBLE_BYTES_PER_TOKEN` times the context, is tokenized outright. A longer one is first
/// counted in slices of this size.
const SLICE_BYTES: usize = 128 << 10;
const PLAUSIBLE_BYTES_PER_TOKEN: usize = 8;

pub struct Prompt {
    /// The parameter to blame in errors.
    param: String,
    pub tokens: Vec<u32>,
    /// The image tiles, each with the position of its first token.
    pub tiles: Vec<(u32, Tile)>,
    /// The prompt's text, or `None` if the client sent token ids.
    pub text: Option<String>,
    /// How many of the first tokens the tokenizer put before the text.
    pub added_tokens: usize,
    /// The splitter for the answer, which knows whether the answer starts as reasoning.
    pub splitter: ReasoningSplitter,
}

impl Prompt {
    pub fn from_ids(field: &Field, ctx: &RequestContext) -> Result<Self, ApiError> {
        let tokens = field.token_ids(ctx.text.vocabulary.size())?;
        if tokens.is_empty() {
            return Err(empty(&field.path));
        }
        Ok(Self {
            param: field.path.clone(),
            tokens,
            tiles: Vec::new(),
            text: None,
            added_tokens: 0,
            splitter: ReasoningSplitter::default(),
        })
    }

    pub fn from_text(
        param: &str,
        text: String,
        ctx: &RequestContext,
        encode: impl FnOnce(&str) -> Result<Encoded, ApiError>,
    ) -> Result<Self, ApiError> {
        refuse_if_far_too_long(param, &text, ctx)?;
        let Encoded { ids: tokens, added_tokens } = encode(&text)?;
        if text.is_empty() || tokens.is_empty() {
            return Err(empty(param));
        }
        let vocab_size = ctx.text.vocabulary.size();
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
            splitter: ReasoningSplitter::default(),
        })
    }

    /// Sets the text that offsets count from, whatever else the model reads.
    pub fn written_as(self, text: &str) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Adds image tiles, which take the places of the prompt's placeholders in order.
    pub fn with_tiles(self, tiles: Vec<Tile>, model: &TextModel) -> Self {
        let Some(shape) = model.images.as_ref().map(|it| it.shape) else { return self };
        let places = (0..).zip(&self.tokens).filter(|(_, token)| **token == shape.placeholder);
        let starts = places.map(|(position, _)| position).step_by(shape.tile_tokens);
        Self { tiles: starts.zip(tiles).collect(), ..self }
    }

    /// Returns how many of the `wanted` tokens the context has room for. Agents ask for the same
    /// large number however long the conversation has grown.
    pub fn max_tokens(&self, wanted: u32, context: usize) -> Result<u32, ApiError> {
        let length = self.tokens.len();
        match context.checked_sub(length) {
            Some(room) if room > 0 || wanted == 0 => {
                Ok(wanted.min(room.try_into().unwrap_or(wanted)))
            }
            _ => Err(ApiError::too_long(&self.param, length, "", context)),
        }
    }
}

/// Keeps the cost of refusing a text in proportion to the context, not to the text.
fn refuse_if_far_too_long(param: &str, text: &str, ctx: &RequestContext) -> Result<(), ApiError> {
    let context = ctx.context_tokens;
    if text.len() <= context.saturating_mul(PLAUSIBLE_BYTES_PER_TOKEN) {
        return Ok(());
    }
    let (mut rest, mut counted) = (text, 0);
    while rest.len() > SLICE_BYTES {
        let (slice, after) = rest.split_at(rest.floor_char_boundary(SLICE_BYTES));
        counted += ctx.encode(slice, false)?.ids.len();
        // A cut can split a token, so only a wide margin is proof.
        if counted / 2 > context {
            return Err(ApiError::too_long(param, counted, " in its first part alone", context));
        }
        rest = after;
    }
    Ok(())
}

fn empty(param: &str) -> ApiError {
    ApiError::invalid(param, "must not be empty")
}

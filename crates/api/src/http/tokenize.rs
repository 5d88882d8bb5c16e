//! `/tokenize` and `/detokenize` in vLLM's shapes, and Anthropic's `count_tokens`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use axum::{Extension, Json};
use serde::Serialize;
use serde_json::json;
use trackyard_service::Account;

use super::state::Api;
use crate::buffer::{LazyList, json_response};
use crate::error::ApiError;
use crate::request::{Object, RequestContext, Toolbox, chat, messages};
use crate::text::Decoder;

pub type Answer = fn(&Object, &RequestContext) -> Result<Response, ApiError>;

#[derive(Serialize)]
struct Tokenized<'a, S> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<S>,
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

pub fn route(answer: Answer) -> MethodRouter<Arc<Api>> {
    post(
        async move |State(api): State<Arc<Api>>,
                    Extension(account): Extension<Account>,
                    body: Body| {
            api.process(body, &account, move |body, ctx, _| answer(body, ctx)).await
        },
    )
}

pub fn tokenize(body: &Object, ctx: &RequestContext) -> Result<Response, ApiError> {
    let add_special = body.flag("add_special_tokens")?;
    let spell = body.flag("return_token_strs")?.unwrap_or(false);
    let model = ctx.text;
    let encoding = match (body.string("prompt")?, body.get("messages")) {
        (Some(prompt), None) => ctx.encode(prompt, add_special.unwrap_or(true))?,
        (None, Some(_)) => {
            let text = chat::render(body, &Toolbox::of_chat(body)?, ctx)?;
            ctx.encode_chat(&text, add_special.unwrap_or(false))?
        }
        _ => return Err(ApiError::invalid("prompt", "or `messages` is required, not both")),
    };
    let tokens = &encoding.ids;
    let tokenized = Tokenized {
        count: tokens.len(),
        max_model_len: ctx.context_tokens,
        tokens,
        token_strs: spell.then(|| LazyList(tokens.iter().map(|&id| model.encoder.spelling(id)))),
    };
    Ok(json_response(&tokenized, ctx.allowance.account().nothing()))
}

pub fn detokenize(body: &Object, ctx: &RequestContext) -> Result<Response, ApiError> {
    let vocabulary = &ctx.text.vocabulary;
    let (mut decoder, mut text) = (Decoder::default(), String::new());
    let ids = body.require("tokens")?.token_ids(vocabulary.size())?;
    // A byte that is part of no character becomes the three of U+FFFD.
    ctx.allowance.take(ids.iter().map(|&id| 3 * vocabulary.bytes(id).len()).sum())?;
    for id in ids {
        decoder.push(vocabulary, id, &mut text);
    }
    decoder.flush(&mut text);
    Ok(json_response(&Detokenized { prompt: text }, ctx.allowance.account().nothing()))
}

pub fn count_tokens(body: &Object, ctx: &RequestContext) -> Result<Response, ApiError> {
    let count = ctx.encode_chat(&messages::render(body, ctx)?, false)?.ids.len();
    Ok(Json(json!({"input_tokens": count})).into_response())
}

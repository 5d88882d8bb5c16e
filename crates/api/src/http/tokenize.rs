//! `/tokenize` and `/detokenize` in vLLM's shapes, and Anthropic's `count_tokens`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use serde::Serialize;
use serde_json::json;

use super::Api;
use crate::error::ApiError;
use crate::request::{Object, Served, chat, messages};
use crate::text::Decoder;

pub type Answer = fn(&Object, &Served) -> Result<Response, ApiError>;

#[derive(Serialize)]
struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<Option<String>>>,
}

pub fn route(answer: Answer) -> MethodRouter<Arc<Api>> {
    post(async move |State(api): State<Arc<Api>>, body: Body| api.process(body, answer).await)
}

pub fn tokenize(body: &Object, served: &Served) -> Result<Response, ApiError> {
    let add_special = body.flag("add_special_tokens")?;
    let spell = body.flag("return_token_strs")?.unwrap_or(false);
    let model = served.text;
    let encoding = match (body.string("prompt")?, body.get("messages")) {
        (Some(prompt), None) => model.encode(prompt, add_special.unwrap_or(true))?,
        (None, Some(_)) => {
            model.encode(&chat::render(body, served)?.0, add_special.unwrap_or(false))?
        }
        _ => return Err(ApiError::invalid("prompt", "or `messages` is required, not both")),
    };
    let tokens = encoding.get_ids();
    let tokenized = Tokenized {
        count: tokens.len(),
        max_model_len: served.context_tokens,
        tokens,
        token_strs: spell.then(|| tokens.iter().map(|&id| model.spelling(id)).collect()),
    };
    Ok(Json(tokenized).into_response())
}

pub fn detokenize(body: &Object, served: &Served) -> Result<Response, ApiError> {
    let vocabulary = &served.text.vocabulary;
    let (mut decoder, mut text) = (Decoder::default(), String::new());
    for id in body.require("tokens")?.token_ids(vocabulary.size())? {
        decoder.push(vocabulary, id, &mut text);
    }
    decoder.flush(&mut text);
    Ok(Json(json!({"prompt": text})).into_response())
}

pub fn count_tokens(body: &Object, served: &Served) -> Result<Response, ApiError> {
    let count = served.text.encode(&messages::render(body, served)?, false)?.len();
    Ok(Json(json!({"input_tokens": count})).into_response())
}

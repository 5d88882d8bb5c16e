//! The routes that take a body. Both the router and the OpenAPI description are made from this.

use std::sync::Arc;

use axum::routing::MethodRouter;

use super::generate::{self, Validate};
use super::state::Api;
use super::tokenize::{self, Answer};
use crate::error::ApiError;
use crate::request::{Object, RequestContext, chat, completion, messages, responses};
use crate::response::{AnswerWriter, Chat, Completion, Messages, Responses};

type Read = Box<dyn Fn(&Object, &RequestContext) -> Result<(), ApiError>>;

pub struct Route {
    pub path: &'static str,
    pub summary: &'static str,
    pub handler: MethodRouter<Arc<Api>>,
    /// Validates a body as the handler does.
    pub read: Read,
    pub can_stream: bool,
}

fn generating<D: AnswerWriter>(
    path: &'static str,
    summary: &'static str,
    validate: Validate,
) -> Route {
    let read = Box::new(move |body: &Object, ctx: &RequestContext| {
        generate::read(body, ctx, &[], validate).map(drop)
    });
    Route { path, summary, handler: generate::route::<D>(validate), read, can_stream: true }
}

fn answering(path: &'static str, summary: &'static str, answer: Answer) -> Route {
    let read = Box::new(move |body: &Object, ctx: &RequestContext| answer(body, ctx).map(drop));
    Route { path, summary, handler: tokenize::route(answer), read, can_stream: false }
}

pub fn all() -> [Route; 7] {
    [
        generating::<Chat>("/v1/chat/completions", "Answer a conversation", chat::validate),
        generating::<Completion>(
            "/v1/completions",
            "Continue or score prompts",
            completion::validate,
        ),
        generating::<Responses>(
            "/v1/responses",
            "Answer in OpenAI's newer shapes",
            responses::validate,
        ),
        generating::<Messages>("/v1/messages", "Answer in Anthropic's shapes", messages::validate),
        answering("/v1/messages/count_tokens", "Count a prompt's tokens", tokenize::count_tokens),
        answering("/tokenize", "Turn text or messages into tokens", tokenize::tokenize),
        answering("/detokenize", "Turn tokens into text", tokenize::detokenize),
    ]
}

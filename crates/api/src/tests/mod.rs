//! The API as a client sees it, over a scripted backend and small tokenizers.

mod agents;
mod calls;
mod chat;
mod checkpoint;
mod clients;
mod completions;
mod delimited;
mod fixtures;
mod harness;
mod http;
mod inputs;
mod lifecycle;
mod logprobs;
mod makers;
mod reasoning;
mod stops;
mod templates;
mod text;
mod validation;

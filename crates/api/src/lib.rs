//! The OpenAI front end, over a [`Backend`] that sees only token ids.
//!
//! A request passes through `http` (key, body), `request` (validation, prompt), the backend,
//! `output` (text, stop strings) and `response` (OpenAI's shapes).

mod backend;
mod error;
mod http;
mod metrics;
mod output;
mod request;
mod response;
#[cfg(test)]
mod tests;
mod text;

pub use backend::{Backend, EventStream};
pub use http::{ApiConfig, routes};
pub use metrics::RequestMetrics;
pub use request::MAX_SEQUENCES_PER_REQUEST;
pub use text::{LoadError, TextModel};

//! The OpenAI front end, over a [`Backend`] that sees only token ids and tiles.
//!
//! A request passes through `http` (key, body), `request` (validation, prompt), `constraint` (its
//! grammar), the backend, `output` (text, calls, stop strings) and `response` (each API's shapes).

mod attachments;
mod backend;
mod buffer;
mod calls;
mod constraint;
mod error;
mod guard;
mod http;
mod json;
mod metrics;
mod names;
mod output;
mod request;
mod response;
#[cfg(test)]
mod tests;
mod text;

pub use attachments::Fetcher;
pub use backend::{AdapterName, Backend, EventStream};
pub use buffer::Buffer;
pub use error::ApiError;
pub use guard::{Guard, GuardConfig};
pub use http::{ApiConfig, NewAdapter, behind_admin_key, read_body, routes};
pub use metrics::RequestMetrics;
pub use names::ModelNames;
pub use request::MAX_SEQUENCES_PER_REQUEST;
pub use text::{EncoderShape, LoadError, TextModel};

//! The HTTP front end: OpenAI's chat, completions and responses APIs, and Anthropic's messages API.
//!
//! [`routes`] builds the API from a [`TextModel`] (tokenizer, chat template, image processor) and a
//! [`Backend`], which sees only token ids and image tiles. The router and the proxy each supply a
//! backend. Every failure is an [`ApiError`].
//!
//! Start reading at `http/generate.rs`, which takes a request through these modules:
//!
//! 1. `http` checks the key and reads the body.
//! 2. `request` validates the body and makes the prompt, with `text` and `attachments`.
//! 3. `constraint` writes the grammar for structured output and tool calls.
//! 4. `output` runs the request on the backend, and turns its tokens into text, reasoning and tool
//!    calls. It resumes a generation whose track is lost, and consults the `guard`.
//! 5. `response` writes the answer in the API's own shape, whole or as a stream.

mod attachments;
mod backend;
mod buffer;
mod calls;
mod constraint;
mod error;
mod guard;
mod http;
mod json;
mod keys;
mod metrics;
mod names;
mod output;
mod request;
mod request_log;
mod response;
#[cfg(test)]
mod tests;
mod text;

pub use attachments::Fetcher;
pub use backend::{AdapterName, Backend, EventStream};
pub use buffer::Buffer;
pub use error::ApiError;
pub use guard::{Guard, GuardConfig};
pub use http::{ApiConfig, NewAdapter, Origin, behind_admin_key, read_body, routes};
pub use keys::ApiKeys;
pub use metrics::RequestMetrics;
pub use names::ModelNames;
pub use request::MAX_SEQUENCES_PER_REQUEST;
pub use text::{EncoderShape, LoadError, TextModel};

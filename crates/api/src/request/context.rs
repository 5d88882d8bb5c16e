//! What validation knows besides the body: the model, its context length, and the memory left.

use trackyard_generation::Failure;

use super::allowance::Allowance;
use crate::attachments::{Attachment, DecodedFile};
use crate::backend::AdapterName;
use crate::error::ApiError;
use crate::metrics::RequestMetrics;
use crate::text::{Encoded, TextModel};

/// Fetches and decodes a request's attachments, and blocks the thread meanwhile.
pub type ReadFiles<'a> = &'a dyn Fn(&[Attachment]) -> Result<Vec<DecodedFile>, ApiError>;

/// The model and the limits that one request is validated against.
pub struct RequestContext<'a> {
    pub text: &'a TextModel,
    pub context_tokens: usize,
    /// The LoRA adapter that the request names.
    pub adapter: Option<AdapterName>,
    pub read_files: ReadFiles<'a>,
    pub allowance: &'a Allowance,
    pub metrics: &'a RequestMetrics,
}

impl RequestContext<'_> {
    /// Tokenizes `text`. This charges for the text, which a template may have made larger than the
    /// body, and the work.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Encoded, ApiError> {
        let reserve = |bytes| self.allowance.take_scratch(2 * text.len() + bytes);
        self.text.encoder.encode(text, add_special, &reserve)
    }

    /// Tokenizes what a chat template has written, and charges as [`Self::encode`] does.
    pub fn encode_chat(&self, text: &str, add_special: bool) -> Result<Encoded, ApiError> {
        let reserve = |bytes| self.allowance.take_scratch(2 * text.len() + bytes);
        self.text.encoder.encode_chat(text, add_special, &reserve)
    }

    /// Fails with a 503 while the backend has no capacity. It then has no context, which is no
    /// fault of the prompt.
    pub fn check_capacity(&self) -> Result<(), ApiError> {
        match self.context_tokens {
            0 => Err(Failure::Unavailable("the model is not ready".into()).into()),
            _ => Ok(()),
        }
    }
}

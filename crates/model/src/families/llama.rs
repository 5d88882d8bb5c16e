//! Llama, and the dense models that share its architecture.

use serde_json::json;

use super::decoder::Decoder;
use super::input::FamilyInput;
use crate::ModelSpec;

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    Decoder::new(input, json!({}))?
        .spec(|layer| Ok((layer.attention(false)?.into(), layer.dense()?)))
}

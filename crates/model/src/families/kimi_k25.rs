//! The text model of Kimi K2.5, which has DeepSeek V3's architecture.

use serde_json::json;

use super::deepseek_v3;
use super::input::FamilyInput;
use crate::ModelSpec;
use crate::config::only;
use crate::stored::Spelling;

/// Moonshot's files have `layers`, and those that transformers saves have `blocks`.
const SPELLING: Spelling = Spelling(&[
    ("^language_model.model.blocks.", "^model.layers."),
    ("^language_model.model.", "^model."),
    ("^language_model.lm_head.", "^lm_head."),
]);

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    only(&input.config["text_config"], "model_type", &[json!("kimi_k2"), json!("deepseek_v3")])?;
    Ok(input.text_model(deepseek_v3::spec)?.spelled(SPELLING))
}

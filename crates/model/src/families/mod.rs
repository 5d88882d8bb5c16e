//! One small file per family maps its `config.json` and tensor names onto a [`ModelSpec`].

mod afm_pt_moe;
mod afm_text_v7;
mod decoder;
mod deepseek_v3;
mod glm4_moe;
mod gpt_oss;
mod granitemoe;
mod idefics3;
mod input;
mod layer;
mod llama;
mod mixtral;
mod olmoe;
mod qwen3;
mod qwen3_next;
mod rope;
mod stack;
mod tamm;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub(crate) use self::input::HasTensor;
use self::input::{Family, FamilyInput, Formats};
use crate::gguf::architectures::GgufLayout;
use crate::{Compression, ModelSpec, Weights};

const FAMILIES: [(&str, Family); 16] = [
    ("deepseek_v3", deepseek_v3::spec),
    ("glm4_moe", glm4_moe::spec),
    ("gpt_oss", gpt_oss::spec),
    ("granitemoe", granitemoe::spec),
    ("idefics3", idefics3::spec),
    ("kimi_k2", deepseek_v3::spec),
    ("llama", llama::spec),
    ("mixtral", mixtral::spec),
    ("olmoe", olmoe::spec),
    ("qwen3", qwen3::dense),
    ("qwen3_5_moe", qwen3_next::multimodal_3_5),
    ("qwen3_5_moe_text", qwen3_next::text_3_5),
    ("qwen3_moe", qwen3::sparse),
    ("qwen3_next", qwen3_next::spec),
    ("AFMParallelTrackMoEConfig", afm_pt_moe::spec),
    ("AFMTextV7Config", afm_text_v7::spec),
];

fn family_of(config: &Value) -> Result<Family, String> {
    config.as_object().ok_or("expected a JSON object")?;
    let model_type = config["model_type"].as_str().or(config[tamm::TYPE_KEY].as_str());
    let model_type =
        model_type.ok_or("it has no model_type")?.trim_start_matches("module_configs:");
    let found = FAMILIES.iter().find(|(name, _)| *name == model_type);
    found.map(|(_, family)| *family).ok_or_else(|| {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        format!("unsupported architecture {model_type:?}; supported are {known}")
    })
}

/// Builds the spec that a config describes. Unless a format is `asked` for, the spec has the format
/// of its compression, keeps a GGUF file's quantized values, or else has the default format.
///
/// Asking for [`Weights::Stored`] is the same as not asking, so every checkpoint accepts it.
pub(crate) fn spec(
    config: &Value,
    asked: Option<Weights>,
    has: HasTensor,
) -> Result<ModelSpec, String> {
    let family = family_of(config)?;
    let compression = Compression::of(config)?;
    let asked = asked.filter(|asked| *asked != Weights::Stored);
    let chosen = compression.as_ref().map(|it| it.format).or(asked);
    let kept = GgufLayout::of(config)?.filter(|it| chosen.is_none() && it.has_quantized_tensors());
    let weights = if kept.is_some() { Weights::Stored } else { chosen.unwrap_or_default() };
    if let Some(asked) = asked.filter(|asked| *asked != weights) {
        return Err(format!("it is compressed to {weights}, not {asked}; leave --weights out"));
    }
    let config = &Compression::removed_from(config);
    let input =
        FamilyInput { config, formats: Formats::new(weights), has, root: "model", family_of };
    let mut spec = ModelSpec { weights, ..family(input)? };
    kept.iter().try_for_each(|layout| layout.keep_formats(&mut spec))?;
    compression.iter().try_for_each(|compression| compression.apply(&mut spec)).map(|()| spec)
}

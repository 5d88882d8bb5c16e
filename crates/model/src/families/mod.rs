//! One small file per family maps its `config.json` and tensor names onto a [`ModelSpec`].

mod afm_pt_moe;
mod afm_text_v7;
mod decoder;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm5_next;
mod gpt_oss;
mod granitemoe;
mod hyper_connections;
mod idefics3;
mod indexer;
mod input;
mod kimi_k25;
mod latent;
mod layer;
mod llama;
mod minimax_m2;
mod mixtral;
mod ngram;
mod olmoe;
mod prediction;
#[cfg(test)]
mod published_tests;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen4;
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

const FAMILIES: &[(&str, Family)] = &[
    ("deepseek_v3", deepseek_v3::spec),
    ("deepseek_v32", deepseek_v32::spec),
    ("deepseek_v4", deepseek_v4::spec),
    ("gemma4", |input| input.text_model(gemma4::text)),
    ("gemma4_text", gemma4::text),
    ("glm4_moe", glm4_moe::spec),
    ("glm4_moe_lite", glm4_moe_lite::spec),
    ("glm5_next", glm5_next::multimodal),
    ("glm5_next_text", glm5_next::text),
    ("glm_moe_dsa", deepseek_v32::glm),
    ("gpt_oss", gpt_oss::spec),
    ("granitemoe", granitemoe::spec),
    ("idefics3", idefics3::spec),
    ("kimi_k2", deepseek_v3::spec),
    ("kimi_k25", kimi_k25::spec),
    ("llama", llama::spec),
    ("minimax_m2", minimax_m2::spec),
    ("mixtral", mixtral::spec),
    ("olmoe", olmoe::spec),
    ("qwen3", qwen3::dense),
    ("qwen3_5", |input| input.text_model(qwen3_5::dense)),
    ("qwen3_5_moe", |input| input.text_model(qwen3_5::sparse)),
    ("qwen3_5_moe_text", qwen3_5::sparse),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_moe", qwen3::sparse),
    ("qwen3_next", qwen3_next::spec),
    ("qwen4", |input| input.text_model(qwen4::dense)),
    ("qwen4_exp", |input| input.text_model(qwen4::experimental)),
    ("qwen4_exp_text", qwen4::experimental),
    ("qwen4_moe", |input| input.text_model(qwen4::sparse)),
    ("qwen4_moe_text", qwen4::sparse),
    ("qwen4_text", qwen4::dense),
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
        let known = FAMILIES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        format!("unsupported architecture {model_type:?}; supported are {known}")
    })
}

/// Builds the spec that a config describes. Unless a format is `asked` for, the spec has the format
/// of its compression, keeps the checkpoint's quantized values, or else has the default format.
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
    let (gguf, weights) = (GgufLayout::of(config)?, chosen.unwrap_or_default());
    if let Some(asked) = asked.filter(|asked| *asked != weights) {
        return Err(format!("it is compressed to {weights}, not {asked}; leave --weights out"));
    }
    let config = &Compression::removed_from(config);
    let input =
        FamilyInput { config, formats: Formats::new(weights), has, root: "model", family_of };
    let mut spec = ModelSpec { weights, ..family(input)? };
    if weights == Weights::Q4Mix {
        spec.mix_formats();
    }
    let gguf = gguf.filter(GgufLayout::has_quantized_tensors);
    let stored = spec.stored_formats.clone();
    if chosen.is_none() && (gguf.is_some() || stored.has_exact_formats()) {
        let keep_formats = |spec: &mut ModelSpec| match &gguf {
            Some(layout) => layout.keep_formats(spec),
            None => stored.keep_formats(spec, has),
        };
        spec.weights = Weights::Stored;
        keep_formats(&mut spec)?;
        // A layer that only drafts may be rounded again where its values cannot be kept.
        if let Some(prediction) = &mut spec.prediction {
            let mut kept = prediction.clone();
            if keep_formats(&mut kept).is_ok() {
                *prediction = kept;
            }
        }
    }
    compression.iter().try_for_each(|compression| compression.apply(&mut spec)).map(|()| spec)
}

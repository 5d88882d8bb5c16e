//! One small file per family maps its `config.json` and tensor names onto a [`ModelSpec`].

mod afm_pt_moe;
mod afm_text_v7;
mod decoder;
mod granitemoe;
mod llama;
mod tamm;
mod unserved;

use serde::de::DeserializeOwned;
use serde_json::Value;
use trackyard_kernels::WeightFormat;

pub(crate) use self::unserved::outline as unserved_outline;
use crate::ModelSpec;

type Family = fn(&Value, Formats) -> Result<ModelSpec, String>;

const FAMILIES: [(&str, Family); 4] = [
    ("granitemoe", granitemoe::spec),
    ("llama", llama::spec),
    ("AFMParallelTrackMoEConfig", afm_pt_moe::spec),
    ("AFMTextV7Config", afm_text_v7::spec),
];

/// The format that `--weights` gives each kind of tensor.
#[derive(Clone, Copy)]
struct Formats {
    feed_forward: WeightFormat,
    attention: WeightFormat,
    /// The embedding and the output matrix.
    vocabulary: WeightFormat,
    gate: WeightFormat,
}

impl Formats {
    fn new(weights: WeightFormat) -> Self {
        // Attention and the vocabulary are a small part of a model's memory and a large part of
        // the error that four bits cause.
        let sensitive = if weights == WeightFormat::Q4 { WeightFormat::Q8 } else { weights };
        // A slightly wrong gate picks another expert altogether.
        let gate = WeightFormat::Bf16;
        Self { feed_forward: weights, attention: sensitive, vocabulary: sensitive, gate }
    }
}

pub(crate) fn spec(mut config: Value, weights: WeightFormat) -> Result<ModelSpec, String> {
    let fields = config.as_object_mut().ok_or("expected a JSON object")?;
    // For tamm, unlike transformers, null is not the default.
    if !fields.contains_key(tamm::TYPE_KEY) {
        fields.retain(|_, value| !value.is_null());
    }
    let model_type = config["model_type"].as_str().or(config[tamm::TYPE_KEY].as_str());
    let model_type =
        model_type.ok_or("it has no model_type")?.trim_start_matches("module_configs:");
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(format!("unsupported architecture {model_type:?}; supported are {known}"));
    };
    family(&config, Formats::new(weights))
}

fn parse<T: DeserializeOwned>(config: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(config).map_err(|error| error.to_string())
}

/// The upper limits are far beyond any real model, and keep a damaged config from exhausting memory.
fn check_size(name: &str, value: usize, most: usize) -> Result<(), String> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    Err(format!("{name} must be from 1 to {most}, but is {value}"))
}

fn positive(name: &str, value: f32) -> Result<f32, String> {
    let cause = format!("{name} must be positive, but is {value}");
    (value.is_normal() && value > 0.0).then_some(value).ok_or(cause)
}

fn check_divides(part: (&str, usize), whole: (&str, usize)) -> Result<(), String> {
    let cause = format!("{} ({}) does not divide {} ({})", part.0, part.1, whole.0, whole.1);
    whole.1.is_multiple_of(part.1).then_some(()).ok_or(cause)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn granite(changes: Value) -> Result<ModelSpec, String> {
        let mut config = json!({
            "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024,
            "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 16,
            "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
            "tie_word_embeddings": true, "rope_scaling": null,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        spec(config, WeightFormat::Q8)
    }

    #[test]
    fn sizes_follow_the_format() {
        let spec = granite(json!({})).unwrap();
        assert_eq!(spec.shards().count(), 24 * 32);
        assert_eq!(spec.expert_bytes(0..1), 24 * 32 * 3 * 512 * 1024 * 34 / 32);
        assert_eq!(spec.track_bytes(0..1) / 1_000_000, 135);
    }

    #[test]
    fn rope_is_read_in_both_spellings() {
        let new = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}});
        for config in [json!({"rope_theta": 5}), new] {
            assert_eq!(
                granite(config).unwrap().attentions(0).next().unwrap().rope.unwrap().theta,
                5.0
            );
        }
    }

    #[test]
    fn what_cannot_run_is_refused_by_name() {
        for (changes, named) in [
            (json!({"model_type": "gpt2"}), "unsupported architecture \"gpt2\""),
            (json!({"hidden_act": "gelu"}), "hidden_act"),
            (json!({"attention_bias": true}), "attention_bias"),
            (json!({"rope_scaling": {"type": "linear", "factor": 2}}), "\"linear\""),
            (json!({"rope_parameters": {"rope_type": "yarn"}}), "\"yarn\""),
            (json!({"quantization_config": {}}), "quantization_config"),
            (json!({"num_key_value_heads": 5}), "num_key_value_heads"),
            (json!({"num_experts_per_tok": 33}), "num_experts_per_tok"),
            (json!({"num_hidden_layers": 1_u64 << 40}), "num_hidden_layers"),
            (json!({"hidden_size": "wide"}), "hidden_size"),
            (json!({"hidden_size": 0}), "hidden_size"),
            (json!({"logits_scaling": 0}), "logits_scaling"),
        ] {
            let error = granite(changes).unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}

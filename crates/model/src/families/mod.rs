//! One small file per family maps its `config.json` and tensor names onto a [`ModelSpec`].

mod afm_pt_moe;
mod afm_text_v7;
mod decoder;
mod deepseek_v3;
mod glm4_moe;
mod gpt_oss;
mod granitemoe;
mod idefics3;
mod layer;
mod llama;
mod mixtral;
mod olmoe;
mod quantization;
mod qwen3;
mod qwen3_next;
mod rope;
mod tamm;
#[cfg(test)]
mod tests;

use serde::de::DeserializeOwned;
use serde_json::Value;
use trackyard_kernels::WeightFormat;

use crate::{Compression, ModelSpec, Weights};

type Family = fn(Source) -> Result<ModelSpec, String>;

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

pub(crate) type HasTensor<'a> = &'a dyn Fn(&str) -> bool;

/// What a family makes its spec from.
#[derive(Clone, Copy)]
struct Source<'a> {
    config: &'a Value,
    formats: Formats,
    /// Only for choosing among spellings: routers and `plan` have no tensors, and need the sizes.
    has: HasTensor<'a>,
    /// What the names of a hub decoder's tensors start with.
    root: &'static str,
}

/// The format that `--weights` gives each kind of tensor.
#[derive(Clone, Copy)]
struct Formats {
    feed_forward: WeightFormat,
    /// Recurrent layers, shared experts and an image encoder too.
    attention: WeightFormat,
    /// The embedding and the output matrix.
    vocabulary: WeightFormat,
    gate: WeightFormat,
}

impl Formats {
    fn new(weights: Weights) -> Self {
        let (feed_forward, sensitive) = (weights.feed_forward(), weights.sensitive());
        // A slightly wrong gate picks another expert altogether.
        Self { feed_forward, attention: sensitive, vocabulary: sensitive, gate: WeightFormat::Bf16 }
    }
}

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

/// Without a format that was asked for, it has that of its compression, or the default one.
pub(crate) fn spec(
    config: &Value,
    asked: Option<Weights>,
    has: HasTensor,
) -> Result<ModelSpec, String> {
    let family = family_of(config)?;
    let compression = Compression::of(config)?;
    let weights = compression.as_ref().map(|it| it.format).or(asked).unwrap_or_default();
    if let Some(asked) = asked.filter(|asked| *asked != weights) {
        return Err(format!("it is compressed to {weights}, not {asked}; leave --weights out"));
    }
    let config = &Compression::taken_from(config);
    let source = Source { config, formats: Formats::new(weights), has, root: "model" };
    let mut spec = ModelSpec { weights, ..family(source)? };
    compression.iter().try_for_each(|compression| compression.apply(&mut spec)).map(|()| spec)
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

//! PEFT's `adapter_config.json`.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::hub::is_hub_id;

/// The options that we read, that only training reads, or that show in the tensors anyway. Any
/// other option must be off, so that a variant of LoRA that PEFT adds later is refused too.
const KNOWN: &str = "peft_type peft_version base_model_name_or_path r lora_alpha use_rslora \
    rank_pattern alpha_pattern init_lora_weights bias task_type auto_mapping revision \
    inference_mode lora_dropout target_modules target_parameters exclude_modules \
    layers_to_transform layers_pattern megatron_core qalora_group_size eva_config \
    ensure_weight_tying runtime_config unsloth_fixed";
/// The values of `init_lora_weights` that leave the base weights unchanged. Others change them.
const PLAIN_INITS: [&str; 4] = ["gaussian", "eva", "orthogonal", "nora"];
/// Suffixes that mark a copy of a model in another number format.
const FORMAT_SUFFIXES: [&str; 6] = ["-4bit", "-bnb", "-unsloth", "-dynamic", "-fp8", "-bf16"];

#[derive(Deserialize)]
pub(super) struct Config {
    base_model_name_or_path: Option<String>,
    peft_version: Option<String>,
    r: usize,
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    rank_pattern: Patterns,
    #[serde(default)]
    alpha_pattern: Patterns,
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

/// Numbers for the modules whose names end in these patterns.
#[derive(Default, Deserialize)]
#[serde(try_from = "Option<Map<String, Value>>")]
struct Patterns(Vec<(Regex, f64)>);

impl TryFrom<Option<Map<String, Value>>> for Patterns {
    type Error = String;

    fn try_from(patterns: Option<Map<String, Value>>) -> Result<Self, String> {
        let compile = |(pattern, value): (String, Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|e| e.to_string())?;
            Ok((regex, value.as_f64().ok_or(format!("{pattern:?} has no number"))?))
        };
        patterns.into_iter().flatten().map(compile).collect::<Result<_, _>>().map(Self)
    }
}

impl Patterns {
    fn first(&self, names: &[&str]) -> Option<f64> {
        let fits = |regex: &Regex| names.iter().any(|name| regex.is_match(name).unwrap_or(false));
        self.0.iter().find(|(regex, _)| fits(regex)).map(|(_, number)| *number)
    }
}

impl Config {
    pub fn read(config: &Value) -> Result<Self, String> {
        let is_supported = |name: &str, value: &Value| match name {
            "peft_type" => value == "LORA",
            "bias" => value == "none",
            "init_lora_weights" => value.as_str().is_none_or(|way| PLAIN_INITS.contains(&way)),
            _ => KNOWN.split(' ').any(|known| known == name) || is_off(value),
        };
        let mut options = config.as_object().into_iter().flatten();
        if let Some((name, value)) = options.find(|(name, value)| !is_supported(name, value)) {
            return Err(format!("{name} is {value}, which is not supported"));
        }
        serde_path_to_error::deserialize(config).map_err(|cause| cause.to_string())
    }

    /// Refuses an adapter for another base model. Only hub ids count: a folder's name says nothing.
    pub fn check_base(&self, served: &str) -> Result<(), String> {
        let name = |id: &str| {
            let name = id.split_once('/').filter(|_| is_hub_id(id))?.1.to_lowercase();
            let trim = |name: String, suffix: &&str| name.trim_end_matches(suffix).to_owned();
            Some(FORMAT_SUFFIXES.iter().fold(name, trim))
        };
        let base = self.base_model_name_or_path.as_deref().unwrap_or_default();
        match name(base).zip(name(served)) {
            Some((own, other)) if own != other => {
                Err(format!("its base_model_name_or_path is {base}, but the model is {served}"))
            }
            _ => Ok(()),
        }
    }

    /// Returns whether PEFT took fused expert tensors to have inputs first, as it did before 0.19.
    pub fn has_inputs_first(&self) -> bool {
        let version = self.peft_version.as_deref().unwrap_or("0.0");
        let minor = version.strip_prefix("0.").and_then(|rest| rest.split('.').next());
        minor.and_then(|minor| minor.parse::<u32>().ok()).is_some_and(|minor| minor < 19)
    }

    /// Returns the scale of a module that goes by any of these names, and checks its rank.
    pub fn scale(&self, names: &[&str], rank: usize) -> Result<f32, String> {
        let expected = self.rank_pattern.first(names).map_or(self.r, |rank| rank as usize);
        if rank != expected {
            return Err(format!("{} has rank {rank}, but the config says {expected}", names[0]));
        }
        let alpha = self.alpha_pattern.first(names).map_or(self.lora_alpha, |it| it as f32);
        Ok(alpha / if self.use_rslora { (rank as f32).sqrt() } else { rank as f32 })
    }
}

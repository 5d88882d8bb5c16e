//! The config of the `compressed-tensors` package, which llm-compressor writes.

use serde_json::{Value, json};
use trackyard_kernels::Dtype;

use super::MAX_RULES;
use crate::config::{check_size, only, parse};
use crate::stored::format::Rule;
use crate::stored::fp8::{Fp8, MAX_BLOCK_SIDE};
use crate::stored::integers::Integers;
use crate::stored::modules::Pattern;
use crate::stored::nvfp4::Nvfp4;
use crate::stored::packing::Packing;

fn patterns(settings: &Value, name: &str) -> Result<Vec<Pattern>, String> {
    let texts: Option<Vec<String>> =
        parse(&settings[name]).map_err(|it| format!("{name}: {it}"))?;
    let pattern = |text: String| match text.strip_prefix("re:") {
        Some(regex) => Pattern::Regex(regex.into()),
        None if text == "Linear" => Pattern::any(),
        None => Pattern::Exact(text),
    };
    Ok(texts.into_iter().flatten().map(pattern).collect())
}

fn unknown_strategy(weights: &Value) -> String {
    format!("strategy {} is not supported", weights["strategy"])
}

fn fp8(weights: &Value) -> Result<Fp8, String> {
    only(weights, "type", &[json!("float")])?;
    only(weights, "symmetric", &[json!(true)])?;
    let sides = match weights["strategy"].as_str() {
        Some("tensor") => None,
        Some("channel") => Some([1, MAX_BLOCK_SIDE]),
        Some("block") => Some(parse(&weights["block_structure"])?),
        _ => return Err(unknown_strategy(weights)),
    };
    Fp8::new("_scale", sides)
}

/// Scales have the model's own type, which decides the smallest format that holds them.
fn integers(weights: &Value, config: &Value) -> Result<Integers, String> {
    only(weights, "type", &[json!("int")])?;
    only(weights, "actorder", &[json!(false), json!("weight"), json!("static")])?;
    let number = |name: &str| parse(&weights[name]).map_err(|cause| format!("{name}: {cause}"));
    let group = match weights["strategy"].as_str() {
        Some("group") => Some(number("group_size")?),
        Some("channel") => None,
        _ => return Err(unknown_strategy(weights)),
    };
    let is_symmetric = weights["symmetric"] != false;
    let scale_type = match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
        Some("bfloat16") => Some(Dtype::Bf16),
        Some("float16") => Some(Dtype::F16),
        _ => None,
    };
    Integers::new(Packing::Rows { scale_type }, number("num_bits")?, group, is_symmetric)
}

fn rule(group: &Value, settings: &Value, config: &Value) -> Result<Rule, String> {
    let (weights, targets) = (&group["weights"], patterns(group, "targets")?);
    let format = if group["format"].is_null() { &settings["format"] } else { &group["format"] };
    match format.as_str() {
        None | Some("float-quantized" | "naive-quantized") => Rule::new(targets, fp8(weights)?),
        Some("pack-quantized") => Rule::new(targets, integers(weights, config)?),
        Some("nvfp4-pack-quantized") => {
            only(weights, "group_size", &[json!(16)])?;
            Rule::new(targets, Nvfp4::COMPRESSED_TENSORS)
        }
        Some(_) => Err(format!("format is {format}, which is not supported")),
    }
}

pub(super) fn rules(settings: &Value, config: &Value) -> Result<Vec<Rule>, String> {
    only(settings, "transform_config", &[json!({})])?;
    only(&settings["sparsity_config"], "format", &[json!("dense")])?;
    let groups = settings["config_groups"].as_object().into_iter().flat_map(|all| all.values());
    let mut groups: Vec<_> = groups.filter(|group| !group["weights"].is_null()).collect();
    if groups.is_empty() {
        return Err("config_groups is empty".into());
    }
    check_size("the number of config_groups", groups.len(), MAX_RULES)?;
    // A group that names its modules wins over one that takes every linear module.
    let is_general = |targets: &Vec<Value>| targets.contains(&json!("Linear"));
    groups.sort_by_key(|group| group["targets"].as_array().is_some_and(is_general));
    let rules = groups.into_iter().map(|group| rule(group, settings, config));
    [Rule::sparing(patterns(settings, "ignore")?)].into_iter().chain(rules).collect()
}

//! Reads a `quantization_config`, in the dialect of the tool that wrote it.

mod awq;
mod compressed_tensors;
mod gptq;
mod modelopt;

use serde_json::{Value, json};

use super::format::Rule;
use super::fp8::Fp8;
use super::modules::Pattern;
use super::mxfp4::{Fp4AmongFp8, Mxfp4};
use crate::config::{check_size, only, parse};

/// Every module is looked up in each rule.
const MAX_RULES: usize = 64;

/// Returns the rules of a model's config, of which the first that names a module counts.
pub(super) fn rules(config: &Value) -> Result<Vec<Rule>, String> {
    let settings = &config["quantization_config"];
    match settings["quant_method"].as_str() {
        _ if settings.is_null() => Ok(Vec::new()),
        Some("awq") => awq::rules(settings),
        Some("compressed-tensors") => compressed_tensors::rules(settings, config),
        Some("fp8") => fp8(settings),
        Some("gptq") => gptq::rules(settings),
        Some("modelopt") => modelopt::rules(settings),
        None if !settings["quant_algo"].is_null() => modelopt::rules(settings),
        Some("mxfp4") => Ok(vec![Rule::for_all(Mxfp4)?]),
        _ => Err(format!("quant_method {} is not supported", settings["quant_method"])),
    }
}

/// Scales for blocks are called `weight_scale_inv`. One scale for a matrix has that name or, from
/// other tools, `weight_scale`.
fn fp8(settings: &Value) -> Result<Vec<Rule>, String> {
    only(settings, "fmt", &[json!("e4m3"), json!("float8_e4m3fn")])?;
    only(settings, "expert_dtype", &[json!("fp8"), json!("fp4")])?;
    let sides = settings.get("weight_block_size").map_or(Ok(Some([128, 128])), parse);
    let sides = sides.map_err(|cause| format!("weight_block_size: {cause}"))?;
    let format = Fp8::new("_scale", None)?.or(Fp8::new("_scale_inv", sides)?);
    // Model Optimizer adds its own settings to those of an FP8 model whose experts it quantizes.
    let mut rules =
        if settings["quant_algo"].is_null() { Vec::new() } else { modelopt::rules(settings)? };
    rules.extend([Rule::for_all(format)?, Rule::for_all(Fp4AmongFp8)?]);
    Ok(rules)
}

/// Gathers the modules that have equal settings, in the order in which those first occur.
fn by_settings<'a>(
    entries: impl Iterator<Item = (&'a Value, Pattern)>,
) -> Result<Vec<(&'a Value, Vec<Pattern>)>, String> {
    let mut all: Vec<(_, Vec<_>)> = Vec::new();
    for (settings, module) in entries {
        match all.iter_mut().find(|(known, _)| *known == settings) {
            Some((_, modules)) => modules.push(module),
            None => all.push((settings, vec![module])),
        }
        check_size("the number of different settings", all.len(), MAX_RULES)?;
    }
    Ok(all)
}

/// Reads a group's size, where -1 stands for a whole row.
fn group_size(size: i64) -> Option<usize> {
    (size != -1).then(|| size.try_into().unwrap_or(0))
}

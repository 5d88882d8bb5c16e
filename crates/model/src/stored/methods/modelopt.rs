//! The config of NVIDIA's Model Optimizer, from `config.json` or from `hf_quant_config.json`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::by_settings;
use crate::config::{only, parse};
use crate::stored::format::{Rule, StoredFormat, Unsupported};
use crate::stored::fp8::Fp8;
use crate::stored::modules::{Modules, Pattern};
use crate::stored::nvfp4::Nvfp4;

#[derive(Deserialize)]
struct Settings {
    ignore: Option<Vec<String>>,
    exclude_modules: Option<Vec<String>>,
    /// The settings of each module, where the algorithm is `MIXED_PRECISION`.
    quantized_layers: Option<BTreeMap<String, Value>>,
}

fn format(settings: &Value) -> Result<Box<dyn StoredFormat>, String> {
    match settings["quant_algo"].as_str() {
        Some("FP8") => Ok(Box::new(Fp8::new("_scale", None)?)),
        Some("NVFP4" | "W4A16_NVFP4") => {
            only(settings, "group_size", &[json!(16)])?;
            Ok(Box::new(Nvfp4::MODELOPT))
        }
        _ => Err(format!("quant_algo {} is not supported", settings["quant_algo"])),
    }
}

pub(super) fn rules(settings: &Value) -> Result<Vec<Rule>, String> {
    let settings = settings.get("quantization").unwrap_or(settings);
    let Settings { ignore, exclude_modules, quantized_layers } = parse(settings)?;
    let spared = ignore.iter().chain(&exclude_modules).flatten();
    let mut rules = vec![Rule::sparing(spared.map(|glob| Pattern::glob(glob)))?];
    if settings["quant_algo"] != "MIXED_PRECISION" {
        rules.push(Rule {
            modules: Modules::new([Pattern::any()])?,
            format: Some(format(settings)?),
        });
        return Ok(rules);
    }
    let entries = quantized_layers.iter().flatten().map(|(module, own)| {
        // One entry may stand for all of a layer's experts.
        let is_parent = module.ends_with("experts");
        (own, if is_parent { Pattern::components(module) } else { Pattern::glob(module) })
    });
    for (own, modules) in by_settings(entries)? {
        let format = format(own).unwrap_or_else(|cause| Box::new(Unsupported(cause)));
        rules.push(Rule { modules: Modules::new(modules)?, format: Some(format) });
    }
    Ok(rules)
}

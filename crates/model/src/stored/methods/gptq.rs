//! The config of AutoGPTQ and GPTQModel.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{by_settings, group_size};
use crate::config::{only, parse};
use crate::stored::format::{Rule, Unsupported};
use crate::stored::integers::Integers;
use crate::stored::modules::Pattern;
use crate::stored::packing::Packing;

#[derive(Deserialize)]
struct Settings {
    bits: usize,
    group_size: Option<i64>,
    sym: Option<bool>,
    desc_act: Option<bool>,
    static_groups: Option<bool>,
}

fn format(settings: &Value) -> Result<Integers, String> {
    let versions = ["checkpoint_format", "format"];
    for name in versions {
        only(settings, name, &[json!("gptq"), json!("gptq_v2")])?;
    }
    only(settings, "is_marlin_format", &[json!(false)])?;
    only(settings, "pack_dtype", &[json!("int32")])?;
    let Settings { bits, group_size: size, sym, desc_act, static_groups } = parse(settings)?;
    let group = group_size(size.unwrap_or(128));
    if desc_act == Some(true) && static_groups != Some(true) && group.is_some() {
        return Err("desc_act is true, and activation order is not supported".into());
    }
    let has_lowered_zeros = !versions.iter().any(|name| settings[name] == "gptq_v2");
    Integers::new(Packing::Gptq { has_lowered_zeros }, bits, group, sym.unwrap_or(true))
}

/// Returns the rule for entries of `dynamic` with these settings, which are null for floats.
fn exception(
    common: &Map<String, Value>,
    own: &Value,
    modules: Vec<Pattern>,
) -> Result<Rule, String> {
    if own.is_null() || own["bits"] == 16 {
        return Rule::sparing(modules);
    }
    let mut settings = common.clone();
    settings.extend(own.as_object().cloned().unwrap_or_default());
    match format(&settings.into()) {
        Ok(format) => Rule::new(modules, format),
        Err(cause) => Rule::new(modules, Unsupported(cause)),
    }
}

pub(super) fn rules(settings: &Value) -> Result<Vec<Rule>, String> {
    let mut common = settings.as_object().cloned().unwrap_or_default();
    let entries = common.remove("dynamic").unwrap_or_default();
    let entries = entries.as_object().into_iter().flatten().map(|(pattern, own)| {
        match pattern.strip_prefix("-:") {
            Some(regex) => (&Value::Null, Pattern::Regex(regex.into())),
            None => (own, Pattern::Regex(pattern.trim_start_matches("+:").into())),
        }
    });
    let rules =
        by_settings(entries)?.into_iter().map(|(own, modules)| exception(&common, own, modules));
    let mut rules = rules.collect::<Result<Vec<_>, _>>()?;
    if settings["lm_head"] != true {
        rules.push(Rule::sparing([Pattern::components("lm_head")])?);
    }
    rules.push(Rule::for_all(format(settings)?)?);
    Ok(rules)
}

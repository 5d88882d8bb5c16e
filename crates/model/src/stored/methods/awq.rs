//! The config of AutoAWQ.

use serde::Deserialize;
use serde_json::{Value, json};

use super::group_size;
use crate::config::{only, parse};
use crate::stored::format::Rule;
use crate::stored::integers::Integers;
use crate::stored::modules::Pattern;
use crate::stored::packing::Packing;

#[derive(Deserialize)]
struct Settings {
    group_size: Option<i64>,
    modules_to_not_convert: Option<Vec<String>>,
}

pub(super) fn rules(settings: &Value) -> Result<Vec<Rule>, String> {
    for name in ["version", "format"] {
        only(settings, name, &[json!("gemm"), json!("GEMM")])?;
    }
    only(settings, "bits", &[json!(4)])?;
    only(settings, "zero_point", &[json!(true)])?;
    let Settings { group_size: size, modules_to_not_convert: spared } = parse(settings)?;
    let spared = spared.iter().flatten().map(String::as_str).chain(["lm_head"]);
    let format = Integers::new(Packing::Awq, 4, group_size(size.unwrap_or(128)), false)?;
    Ok(vec![Rule::sparing(spared.map(Pattern::components))?, Rule::for_all(format)?])
}

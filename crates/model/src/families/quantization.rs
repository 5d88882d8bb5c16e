//! A config's `quantization_config`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::decoder::only;
use super::{check_size, parse};
use crate::storage::Quantization;

pub(super) fn quantization(settings: &Value) -> Result<Quantization, String> {
    #[derive(Deserialize)]
    struct Fp8 {
        #[serde(default = "usual_block")]
        weight_block_size: Option<[usize; 2]>,
    }
    fn usual_block() -> Option<[usize; 2]> {
        Some([128, 128])
    }
    const MAX_BLOCK_SIDE: usize = 1 << 20;
    let fp8 = |block: Option<[usize; 2]>, suffix| {
        let mut sides = block.into_iter().flatten();
        sides.try_for_each(|side| check_size("weight_block_size", side, MAX_BLOCK_SIDE))?;
        Ok(Quantization::Fp8(block, suffix))
    };
    match (settings.is_null(), settings["quant_method"].as_str()) {
        (true, _) => Ok(Quantization::None),
        (_, Some("mxfp4")) => Ok(Quantization::Mxfp4),
        (_, Some("fp8")) => {
            only(settings, "fmt", &[json!("e4m3")])?;
            only(settings, "expert_dtype", &[json!("fp8")])?;
            fp8(parse::<Fp8>(settings)?.weight_block_size, "_scale_inv")
        }
        (_, Some("compressed-tensors")) => {
            only(settings, "format", &[json!("float-quantized"), json!("naive-quantized")])?;
            only(settings, "transform_config", &[json!({})])?;
            only(&settings["sparsity_config"], "format", &[json!("dense")])?;
            // A group that differs from the first is found out by the shape of its scales.
            let group = settings["config_groups"].as_object().and_then(|all| all.values().next());
            let weights = &group.ok_or("config_groups is empty")?["weights"];
            only(weights, "type", &[json!("float")])?;
            only(weights, "symmetric", &[json!(true)])?;
            let block = match weights["strategy"].as_str() {
                Some("tensor") => None,
                Some("channel") => Some([1, MAX_BLOCK_SIDE]),
                Some("block") => Some(parse(&weights["block_structure"])?),
                _ => return Err(format!("strategy {} is not supported", weights["strategy"])),
            };
            fp8(block, "_scale")
        }
        _ => Err(format!("quant_method {} is not supported", settings["quant_method"])),
    }
}

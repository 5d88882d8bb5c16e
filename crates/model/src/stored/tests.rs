//! Holds the quantized formats to their own tools, through `tests/fixtures/make_quantized.py`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use half::bf16;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use trackyard_kernels::WeightFormat;

use super::StoredFormats;
use crate::config::read_json;
use crate::digest::HashingReader;
use crate::files::index_folder;
use crate::sources::{PlainSource, read_slices};
use crate::{ModelSpec, Slice, Weights};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/quantized").join(name)
}

fn read(source: &PlainSource, slice: &Slice) -> Vec<f32> {
    read_slices(source, &[slice], &mut HashingReader::default()).unwrap()[0].to_floats().unwrap()
}

#[test]
fn values_are_those_of_each_tool_and_the_config_alone_gives_their_formats() {
    let mut seen = BTreeSet::new();
    for name in ["int4", "int4-f16", "int4-asymmetric", "nvfp4", "nvfp4-modelopt", "awq", "gptq"] {
        let spec = ModelSpec::read(&fixture(name), None).unwrap();
        let index = index_folder(&fixture(name)).unwrap();
        let source = PlainSource { index, formats: spec.stored_formats.clone() };
        let expected: Value = read_json(&fixture(&format!("{name}.json"))).unwrap();
        let mut digests = BTreeMap::new();
        for (slice, format) in spec.slices().filter_map(|(it, _)| Some((it, it.kept_format?))) {
            let values = read(&source, slice);
            let mut as_floats = slice.clone();
            as_floats.kept_format = None;
            assert!(read(&source, &as_floats) == values, "{name}: {}", slice.tensor);
            let (rows, columns) = (read(&source, &slice.with_outputs(5..43)), slice.inputs());
            assert!(rows == values[5 * columns..43 * columns], "{name}: {}", slice.tensor);

            let round = |it: f32| if name == "nvfp4" { bf16::from_f32(it).to_f32() } else { it };
            let bytes = values.iter().flat_map(|&value| (round(value) + 0.0).to_le_bytes());
            let digest = hex::encode(Sha256::digest(bytes.collect::<Vec<_>>()));
            digests.insert(slice.tensor.clone(), digest[..16].to_owned());
            seen.insert(format.name());
        }
        assert_eq!(json!(digests), expected["digests"], "{name}");
    }
    let all = "int4_bf16 int4_g128 int4_g32 int4_g64 int8_g128 int8_g32 int8_g64 nvfp4 q4";
    assert_eq!(seen, all.split(' ').collect());
}

fn compressed(weights: Value, ignore: &[&str]) -> Value {
    let groups = json!({"group_0": {"targets": ["Linear"], "weights": weights}});
    json!({"quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": groups, "ignore": ignore})
}

fn int4(group: usize) -> Value {
    json!({"type": "int", "num_bits": 4, "strategy": "group", "group_size": group})
}

fn deepseek(settings: Value, weights: Option<Weights>) -> crate::Result<ModelSpec> {
    let config = json!({"model_type": "deepseek_v3", "num_hidden_layers": 4,
        "torch_dtype": "bfloat16", "quantization_config": settings});
    ModelSpec::from_config(config, weights)
}

#[test]
fn experts_take_at_most_5_percent_more_memory_than_in_the_files() {
    let channel = json!({"type": "int", "num_bits": 4, "strategy": "channel"});
    let gptq = |bits| json!({"quant_method": "gptq", "bits": bits, "group_size": 128});
    for (settings, file_bits) in [
        (compressed(int4(32), &[]), 4.5),
        (compressed(int4(64), &[]), 4.25),
        (compressed(int4(128), &[]), 4.125),
        (compressed(channel, &[]), 4.0),
        (json!({"quant_method": "awq", "group_size": 32}), 4.625),
        (gptq(4), 4.156),
        (gptq(8), 8.187),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), 4.5),
    ] {
        let bytes = deepseek(settings.clone(), None).unwrap().expert_bytes(0..1);
        let bits = 8.0 * bytes as f64 / f64::from(256 * 3 * 7168 * 256) / 8.0;
        assert!((file_bits..=1.05 * file_bits).contains(&bits), "{settings}: {bits}");
    }
}

#[test]
fn kimi_k2_thinking_keeps_its_experts_and_rounds_its_floats() {
    let ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"];
    let ignore = [&ignore[..], &[r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]].concat();
    let spec = deepseek(compressed(int4(32), &ignore), None).unwrap();
    for (slice, format) in spec.slices() {
        let is_kept = format.map(WeightFormat::name) == Some("int4_bf16");
        assert_eq!(is_kept, slice.tensor.contains(".experts."), "{}", slice.tensor);
    }
    let rounded = deepseek(compressed(int4(32), &ignore), Some(Weights::Q4)).unwrap();
    assert!(rounded.slices().all(|(slice, _)| slice.kept_format.is_none()));
}

#[test]
fn mixed_precision_gives_each_module_its_own_format() {
    let layers = json!({
        "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"},
        "model.language_model.layers.3.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
        "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
    });
    let settings = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    for (slice, _) in deepseek(settings, None).unwrap().slices() {
        let is_named = ["0.mlp.up_proj", "mlp.experts"].iter().any(|it| slice.tensor.contains(it));
        assert_eq!(slice.kept_format.is_some(), is_named, "{}", slice.tensor);
    }
}

#[test]
fn gptq_may_have_settings_for_every_expert_and_for_modules_that_are_not_used() {
    let entry =
        |at| (format!(r"+:model\.layers\.3\.mlp\.experts\.{at}\."), json!({"bits": 4 << (at % 2)}));
    let mut entries: serde_json::Map<_, _> = (0..256).map(entry).collect();
    entries.insert("-:(?!.*experts).*".into(), json!({}));
    entries.insert("+:mtp".into(), json!({"bits": 3}));
    let settings = |entries| json!({"quant_method": "gptq", "bits": 4, "dynamic": entries});
    let spec = deepseek(settings(json!(entries)), None).unwrap();
    for (_, expert, mlp) in spec.shards() {
        assert_eq!(
            mlp.formats.map(WeightFormat::name),
            [["int4_g128", "int8_g128"][expert % 2]; 3]
        );
    }
    assert!(spec.slices().all(|(it, _)| it.kept_format.is_none() || it.tensor.contains("experts")));
    let refusal = deepseek(settings(json!({".*o_proj": {"bits": 3}})), None).err().unwrap();
    assert!(refusal.to_string().contains("o_proj.weight: weights of 3 bits"), "{refusal}");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    let with = |mut settings: Value, name: &str, value: Value| {
        settings[name] = value;
        settings
    };
    let gptq = || json!({"quant_method": "gptq", "bits": 4});
    for (settings, named) in [
        (with(gptq(), "desc_act", json!(true)), "desc_act"),
        (with(gptq(), "bits", json!(3)), "3 bits"),
        (with(gptq(), "group_size", json!(-7)), "group_size"),
        (with(gptq(), "checkpoint_format", json!("marlin")), "marlin"),
        (with(gptq(), "dynamic", json!({"-:(": {}})), "pattern"),
        (compressed(int4(32), &[r"re:(.*)*(.*)*\1\2(?=!)x"]), "pattern"),
        (json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (compressed(with(int4(128), "actorder", json!("group")), &[]), "actorder"),
        (with(compressed(int4(32), &[]), "format", json!("marlin-24")), "marlin-24"),
    ] {
        let config = json!({"quantization_config": settings});
        let refusal = StoredFormats::declared_by(&config).unwrap_err();
        assert!(refusal.contains(named), "{refusal}");
    }
    let asymmetric = with(with(int4(128), "num_bits", json!(8)), "symmetric", json!(false));
    for weights in [asymmetric, int4(16)] {
        let settings = compressed(weights, &[]);
        assert!(deepseek(settings.clone(), None).err().unwrap().to_string().contains("--weights"));
        assert!(deepseek(settings, Some(Weights::Q8)).is_ok());
    }
}

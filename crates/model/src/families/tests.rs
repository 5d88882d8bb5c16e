//! Tests of the specs that configs give, and of the configs that are refused.

use serde_json::json;
use trackyard_kernels::RopeScaling;

use super::*;

fn of(config: Value) -> Result<ModelSpec, String> {
    spec(&config, None, &|_| false)
}

fn granite(changes: Value) -> Result<ModelSpec, String> {
    let mut config = json!({
        "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024,
        "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 16,
        "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
        "tie_word_embeddings": true, "rope_scaling": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    of(config)
}

#[test]
fn sizes_follow_the_format() {
    let spec = granite(json!({})).unwrap();
    assert_eq!(spec.shards().count(), 24 * 32);
    assert_eq!(spec.expert_bytes(0..1), 24 * 32 * 3 * 512 * 1024 * 34 / 32);
    assert_eq!(spec.track_bytes(0..1) / 1_000_000, 135);
}

#[test]
fn mxfp4_experts_keep_their_stored_size() {
    let config = json!({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}});
    let (weights, biases) = (3 * 2880 * 2880 * 17 / 32, 3 * 2880 * 4);
    for format in Weights::PLAIN {
        let spec = spec(&config, Some(format), &|_| false).unwrap();
        assert_eq!(spec.expert_bytes(0..1), 36 * 128 * (weights + biases));
    }
}

#[test]
fn stored_means_the_default_where_there_is_nothing_to_keep() {
    let spec = spec(&json!({"model_type": "llama"}), Some(Weights::Stored), &|_| false).unwrap();
    assert_eq!(spec.weights, Weights::default());
}

#[test]
fn rope_is_read_in_both_spellings() {
    let old = json!({"rope_theta": 5, "rope_scaling": {"type": "linear", "factor": 2}});
    let new = json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5.0}});
    for config in [old, new] {
        let rope = granite(config).unwrap().attentions(0).next().unwrap().rope.unwrap();
        assert_eq!((rope.theta, rope.scaling), (5.0, RopeScaling::Linear { factor: 2.0 }));
    }
}

#[test]
fn yarn_lengthens_the_context() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768});
    let config =
        json!({"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": yarn});
    assert_eq!(of(config).unwrap().context_tokens, 131_072);
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    fn fp8(name: &str, value: Value) -> Value {
        json!({"quantization_config": {"quant_method": "fp8", name: value}})
    }
    for (changes, named) in [
        (json!({"model_type": "gpt2"}), "unsupported architecture \"gpt2\""),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "\"dynamic\""),
        (json!({"rope_scaling": {"type": "linear", "factor": 0}}), "factor"),
        (json!({"rope_parameters": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
        (json!({"rope_parameters": {"full_attention": {}}}), "full_attention"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"per_layer_config": {"1": {}}}), "per_layer_config"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        (json!({"quantization_config": {"quant_method": "mxfp4"}}), "mxfp4"),
        (fp8("fmt", json!("e5m2")), "e5m2"),
        (fp8("expert_dtype", json!("fp4")), "expert_dtype"),
        (fp8("weight_block_size", json!([0, 1])), "weight_block_size"),
        (json!({"num_key_value_heads": 5}), "num_key_value_heads"),
        (json!({"num_experts_per_tok": 33}), "num_experts_per_tok"),
        (json!({"num_hidden_layers": 1_u64 << 40}), "num_hidden_layers"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
        (json!({"hidden_size": 0}), "hidden_size"),
        (json!({"logits_scaling": 0}), "logits_scaling"),
        (json!({"model_type": "olmoe", "clip_qkv": 8}), "clip_qkv"),
        (json!({"model_type": "mixtral", "sliding_window": 0}), "sliding_window"),
        (json!({"model_type": "qwen3", "layer_types": ["full_attention"]}), "layer_types"),
        (json!({"model_type": "qwen3_moe", "decoder_sparse_step": 0}), "decoder_sparse_step"),
        (json!({"model_type": "qwen3_moe", "dual_chunk_attention_config": {}}), "dual_chunk"),
        (json!({"model_type": "deepseek_v3", "scoring_func": "softmax"}), "scoring_func"),
        (json!({"model_type": "deepseek_v3", "topk_method": "greedy"}), "topk_method"),
        (json!({"model_type": "deepseek_v3", "moe_layer_freq": 2}), "moe_layer_freq"),
        (json!({"model_type": "glm4_moe", "n_group": 5}), "n_group"),
        (json!({"model_type": "glm4_moe", "n_group": 8, "topk_group": 1}), "num_experts_per_tok"),
        (json!({"model_type": "qwen3_next", "attn_output_gate": false}), "attn_output_gate"),
        (json!({"model_type": "qwen3_next", "num_hidden_layers": 3}), "full_attention"),
        (json!({"model_type": "qwen3_5_moe"}), "text_config"),
        (json!({"model_type": "minimax_m2", "use_qk_norm": false}), "use_qk_norm"),
        (json!({"model_type": "deepseek_v32", "index_topk": 0}), "index_topk"),
        (json!({"model_type": "glm_moe_dsa", "index_topk_pattern": "S".repeat(24)}), "no indexer"),
        (json!({"model_type": "glm_moe_dsa", "indexer_types": ["full"]}), "indexer_types"),
        (json!({"model_type": "glm5_next", "mhc": false}), "mhc"),
        (json!({"model_type": "glm5_next", "index_kpool": 7}), "index_kpool"),
        (json!({"model_type": "glm5_next", "hc_mult": 99}), "hc_mult"),
        (json!({"model_type": "deepseek_v4"}), "num_key_value_heads"),
        (
            json!({"model_type": "deepseek_v4", "num_key_value_heads": 1, "compress_ratios": [2]}),
            "compress_ratios",
        ),
        (json!({"model_type": "gemma4_text", "num_kv_shared_layers": 24}), "no cache to read"),
        (
            json!({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}),
            "bidirectional",
        ),
        (json!({"model_type": "qwen4_exp_text"}), "indexer_n_heads"),
        (json!({"model_type": "qwen4_moe_text", "ple_layer_ids": [1]}), "eos_token_id"),
        (json!({"model_type": "qwen4_moe_text", "ple_layer_ids": [25]}), "ple_layer_ids"),
    ] {
        let error = granite(changes).map(drop).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

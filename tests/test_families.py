"""Each family against transformers, from the tiny checkpoints that `make_families.py` writes."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from .accuracy import Errors, logprob_errors
from .checkpoints import read_tensors, write_tensors
from .common import answer, copy_of_tiny, edit_config, reference, refusal
from .emulator import emulated
from .harness import FIXTURES, serve

FAMILIES = FIXTURES / "families"
NAMES = sorted(path.stem for path in FAMILIES.glob("*.json"))
MEDIAN_BOUNDS = {"bf16": 0.002, "q8": 0.1, "q4": 0.25}
# A new family needs a row here. `pytest -s` prints the measured errors.
P95_BOUNDS = {
    "deepseek_v3": {"bf16": 0.0019, "q8": 0.28, "q4": 1.2},
    "deepseek_v3-plain": {"bf16": 0.00089, "q8": 0.096, "q4": 0.86},
    "deepseek_v32": {"bf16": 0.0034, "q8": 0.96, "q4": 1.7},
    "deepseek_v4": {"bf16": 0.0023, "q8": 0.35, "q4": 0.63},
    "deepseek_v4-fp4": {"bf16": 0.1, "q8": 0.28, "q4": 0.28},
    "gemma4": {"bf16": 0.0028, "q8": 0.45, "q4": 0.74},
    "gemma4_text": {"bf16": 0.0044, "q8": 0.18, "q4": 0.7},
    "glm4_moe": {"bf16": 0.0018, "q8": 0.37, "q4": 0.82},
    "glm4_moe_lite": {"bf16": 0.0017, "q8": 0.16, "q4": 0.82},
    "glm5_next": {"bf16": 0.0008, "q8": 0.98, "q4": 1.1},
    "glm5_next-unbounded": {"bf16": 0.00035, "q8": 0.29, "q4": 0.59},
    "glm_moe_dsa": {"bf16": 0.0015, "q8": 0.5, "q4": 1.0},
    "gpt_oss": {"bf16": 0.0018, "q8": 0.097, "q4": 0.34},
    "gpt_oss-mxfp4": {"bf16": 0.013, "q8": 0.089, "q4": 0.089},
    "kimi_k25": {"bf16": 0.0018, "q8": 0.21, "q4": 1.1},
    "llama3": {"bf16": 0.00089, "q8": 0.076, "q4": 0.57},
    "minimax_m2": {"bf16": 0.0013, "q8": 0.11, "q4": 0.41},
    "mixtral": {"bf16": 0.0023, "q8": 0.15, "q4": 0.52},
    "mixtral-fused": {"bf16": 0.0019, "q8": 0.13, "q4": 0.41},
    "olmoe": {"bf16": 0.012, "q8": 0.14, "q4": 0.52},
    "qwen3": {"bf16": 0.0015, "q8": 0.12, "q4": 0.67},
    "qwen3_5": {"bf16": 0.0005, "q8": 0.46, "q4": 1.3},
    "qwen3_5_moe": {"bf16": 0.0016, "q8": 0.46, "q4": 0.97},
    "qwen3_5_moe_text": {"bf16": 0.0016, "q8": 0.73, "q4": 0.96},
    "qwen3_moe": {"bf16": 0.0016, "q8": 0.25, "q4": 0.52},
    "qwen3_moe-fp8": {"bf16": 0.0015, "q8": 0.11, "q4": 0.51},
    "qwen3_next": {"bf16": 0.0017, "q8": 0.6, "q4": 1.1},
    "qwen4_exp": {"bf16": 0.00035, "q8": 0.087, "q4": 0.092},
    "qwen4_moe_text": {"bf16": 0.0008, "q8": 0.035, "q4": 0.045},
    "qwen4_text": {"bf16": 0.00035, "q8": 0.13, "q4": 0.25},
}


def bounds(name, weights="bf16"):
    # MXFP4 experts take int8 activations whatever `--weights` is.
    median = 0.02 if name.endswith("fp4") and weights == "bf16" else MEDIAN_BOUNDS[weights]
    return Errors(median, P95_BOUNDS[name][weights])


def errors(name, *flags, model=None):
    with serve(model or FAMILIES / name, *flags, env=emulated()) as node:
        return logprob_errors(node.ready(), reference(f"families/{name}"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chunk", [512, 1], ids=["prefill", "decode"])
def test_logprobs_agree_with_transformers(name, chunk):
    assert errors(name, "--weights=bf16", "--chunk-tokens", chunk).are_within(bounds(name))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("weights", MEDIAN_BOUNDS)
def test_the_same_bits_with_no_expert_nodes_and_with_three(name, weights):
    with serve(FAMILIES / name, "--weights", weights, "--threads=1") as node:
        alone = answer(node.ready())
        assert logprob_errors(node, reference(f"families/{name}")).are_within(bounds(name, weights))
    flags = ("--weights", weights, "--expert-nodes=3", "--chunk-tokens=23", "--lanes=3")
    with serve(FAMILIES / name, *flags) as node:
        assert answer(node.ready()) == alone


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "gpt_oss", "glm4_moe", "qwen3_next"])
def test_split_heads(name):
    assert errors(name, "--weights=bf16", "--tracks=2").are_within(bounds(name))


@pytest.mark.parametrize(
    ("name", "named"),
    [("olmoe", "share a norm"), ("deepseek_v3", "1 KV heads"), ("qwen4_exp", "--tracks")],
)
def test_heads_that_cannot_be_split(name, named):
    assert named in refusal("serve", "--model", FAMILIES / name, "--port=0", "--tracks=2")


NO_SCALING = {"rope_scaling": None, "rope_parameters": {"rope_type": "default"}}
# A checkpoint is refused if it still has these tensors when its config turns them off.
TENSORS_OF_SETTINGS = {
    "mlp_bias": r"mlp\..*\.bias",
    "attention_bias": r"self_attn\..*\.bias",
    "n_shared_experts": "shared_experts",
}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama3", NO_SCALING),
        ("llama3", {"mlp_bias": False}),
        ("qwen3", {"use_sliding_window": False}),
        ("qwen3", "q_norm"),
        ("qwen3_moe", "k_norm"),
        ("qwen3_moe", NO_SCALING),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe-fp8", {"norm_topk_prob": True}),
        ("qwen3_moe-fp8", "experts.*scale_inv"),
        ("mixtral", {"sliding_window": 14}),
        ("olmoe", {"norm_topk_prob": True}),
        ("olmoe", "q_norm"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3}),
        ("gpt_oss", {"swiglu_limit": 7}),
        ("gpt_oss", {"attention_bias": False}),
        ("gpt_oss", NO_SCALING),
        ("gpt_oss", "sinks"),
        ("gpt_oss", "router.bias"),
        ("gpt_oss", "down_proj_bias"),
        ("gpt_oss-mxfp4", "down_proj_scales"),
        ("glm4_moe", {"partial_rotary_factor": 1}),
        ("glm4_moe", {"n_shared_experts": 0}),
        ("glm4_moe", "e_score_correction_bias"),
        ("deepseek_v3", {"topk_group": 4}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"routed_scaling_factor": 1}),
        ("deepseek_v3", NO_SCALING),
        ("deepseek_v3", "kv_a_layernorm"),
        ("qwen3_next", "A_log"),
        ("qwen3_next", "conv1d"),
        ("qwen3_next", "shared_expert_gate"),
        ("qwen3_5_moe", "dt_bias"),
        ("qwen3_5_moe_text", "in_proj_b"),
        ("qwen3_5", "mlp.up_proj"),
        ("minimax_m2", {"rotary_dim": 16}),
        ("minimax_m2", "k_norm"),
        ("minimax_m2", "e_score_correction_bias"),
        ("glm4_moe_lite", {"routed_scaling_factor": 1}),
        ("kimi_k25", "q_a_layernorm"),
        ("deepseek_v32", {"index_topk": 57}),
        ("deepseek_v32", {"model_type": "glm_moe_dsa"}),
        ("deepseek_v32", "indexer.k_norm.bias"),
        ("deepseek_v32", "weights_proj"),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared"]}),
        ("glm5_next", {"index_topk": 36}),
        ("glm5_next", {"swiglu_limit": 10}),
        ("glm5_next", {"hc_sinkhorn_iters": 1}),
        ("glm5_next", {"hc_eps": 0.1}),
        ("glm5_next", "compress_ape"),
        ("glm5_next", "compress_gate"),
        ("glm5_next", "k_conv1d"),
        ("glm5_next-unbounded", "dt_bias"),
        ("glm5_next-unbounded", {"linear_lower_bound": -5}),
        ("deepseek_v4", {"sliding_window": 12}),
        ("deepseek_v4", {"index_topk": 9}),
        ("deepseek_v4", {"swiglu_limit": 10}),
        ("deepseek_v4", "tid2eid"),
        ("deepseek_v4", "sink"),
        ("deepseek_v4", r"layers.2.*compressor.position_bias"),
        ("deepseek_v4", "indexer.position_bias"),
        ("deepseek_v4", "hc_head.*fn"),
        ("deepseek_v4", "attn_hc.scale"),
        ("deepseek_v4-fp4", {"compress_rope_theta": 10}),
        ("deepseek_v4-fp4", r"\.experts.*scale"),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": 12}),
        ("gemma4", {"top_k_experts": 2}),
        ("gemma4", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}),
        ("gemma4", "per_expert_scale"),
        ("gemma4", "router.scale"),
        ("gemma4", "post_feedforward_layernorm_2"),
        ("gemma4_text", "embed_tokens_per_layer"),
        ("gemma4_text", "per_layer_projection_norm"),
        ("qwen4_exp", {"indexer_budget": 36}),
        ("qwen4_exp", {"output_gate_type": "silu"}),
        ("qwen4_exp", {"eos_token_id": 0}),
        ("qwen4_exp", "layer_multipliers"),
        ("qwen4_exp", "shard_1"),
        ("qwen4_exp", "ple.conv1d"),
        ("qwen4_moe_text", "block_inject_weight"),
        ("qwen4_moe_text", "k_layernorm"),
        ("qwen4_text", "hyper_connection_mixer.hc_norm"),
    ],
    ids=str,
)
def test_a_broken_feature_would_be_noticed(name, change, tmp_path):
    """A change is to the config, or names tensors whose values are put in reverse order."""
    model = copy_of_tiny(tmp_path, FAMILIES / name)
    if isinstance(change, dict):
        text = json.loads((model / "config.json").read_text()).get("text_config")
        edit_config(model, **({"text_config": text | change} if text else change))
        if unused := TENSORS_OF_SETTINGS.get(next(iter(change))):
            tensors = read_tensors(model).items()
            write_tensors(model, {n: t for n, t in tensors if not re.search(unused, n)})
    else:
        tensors = read_tensors(model)
        picked = {
            n: t.ravel()[::-1].reshape(t.shape) for n, t in tensors.items() if re.search(change, n)
        }
        write_tensors(model, tensors | picked)
    assert errors(name, "--weights=bf16", model=model).median > 2 * bounds(name).median


def test_a_fault_at_a_minority_of_positions_passes_the_median_but_not_the_p95(tmp_path):
    """This window drops the first tokens from only the last fifth of the positions."""
    name = "mixtral-fused"
    model = copy_of_tiny(tmp_path, FAMILIES / name)
    edit_config(model, sliding_window=120)
    found = errors(name, "--weights=bf16", model=model)
    assert found.median < bounds(name).median and found.p95 > 2 * bounds(name).p95


def test_a_table_in_fp8_shares_one_scale_among_its_shards(tmp_path):
    found = []
    for kind in [ml_dtypes.float8_e4m3fn, np.float32]:
        model = copy_of_tiny(tmp_path / kind.__name__, FAMILIES / "qwen4_exp")
        tensors = read_tensors(model)
        for name in [name for name in tensors if ".shard_" in name]:
            codes = (tensors[name].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
            tensors[name] = codes.astype(np.float32) / 64 if kind is np.float32 else codes
            if kind is not np.float32:
                tensors[f"{name.split('.shard_')[0]}.weight_scale"] = np.float32([1 / 64])
        write_tensors(model, tensors)
        text = json.loads((model / "config.json").read_text())["text_config"]
        edit_config(model, text_config=text | {"ple_embedding_dtype": kind.__name__})
        with serve(model) as node:
            found.append(answer(node.ready()))
    assert found[0] == found[1]


def test_private_mode_refuses_tables_on_disk(machine):
    model = FAMILIES / "qwen4_exp"
    flags = machine.flags(machine.policy(model))
    assert "tables on disk" in refusal("serve", "--model", model, "--port=0", *flags)


def test_latent_attention_caches_only_the_latent():
    config = json.loads((FAMILIES / "deepseek_v3/config.json").read_text())
    token_bytes = (
        2 * config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    )
    with serve(FAMILIES / "deepseek_v3") as node:
        assert node.ready().metric("kv_page_bytes") == 16 * token_bytes


def test_mxfp4_experts_travel_at_their_stored_size(cluster):
    model = FAMILIES / "gpt_oss-mxfp4"
    with serve(model) as node:
        alone = answer(node.ready())
    cluster.etcd()
    router, _, first = cluster.router(model), cluster.node("track"), cluster.node("expert")
    router.ready()
    second = cluster.node("expert")
    router.wait(lambda: router.status()["min_replicas"] == 2, "both had all shards")
    first.stop()
    assert (
        answer(router) == alone and second.metric("shards_loaded_total", **{"from": "peer"}) == 10
    )
    # Biases are held as f32.
    stored = [(n, t.nbytes) for n, t in read_tensors(model).items() if ".experts." in n]
    assert second.metric("shard_bytes") == sum(
        size * (1 + n.endswith("bias")) for n, size in stored
    )

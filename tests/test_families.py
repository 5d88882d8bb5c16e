"""Each family against transformers, from the tiny checkpoints that `make_families.py` writes."""

import json
import re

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
    "glm4_moe": {"bf16": 0.0018, "q8": 0.37, "q4": 0.82},
    "gpt_oss": {"bf16": 0.0018, "q8": 0.097, "q4": 0.34},
    "gpt_oss-mxfp4": {"bf16": 0.013, "q8": 0.089, "q4": 0.089},
    "llama3": {"bf16": 0.00089, "q8": 0.076, "q4": 0.57},
    "mixtral": {"bf16": 0.0023, "q8": 0.15, "q4": 0.52},
    "mixtral-fused": {"bf16": 0.0019, "q8": 0.13, "q4": 0.41},
    "olmoe": {"bf16": 0.012, "q8": 0.14, "q4": 0.52},
    "qwen3": {"bf16": 0.0015, "q8": 0.12, "q4": 0.67},
    "qwen3_5_moe": {"bf16": 0.0016, "q8": 0.46, "q4": 0.97},
    "qwen3_5_moe_text": {"bf16": 0.0016, "q8": 0.73, "q4": 0.96},
    "qwen3_moe": {"bf16": 0.0016, "q8": 0.25, "q4": 0.52},
    "qwen3_moe-fp8": {"bf16": 0.0015, "q8": 0.11, "q4": 0.51},
    "qwen3_next": {"bf16": 0.0017, "q8": 0.6, "q4": 1.1},
}


def bounds(name, weights="bf16"):
    # MXFP4 experts take int8 activations whatever `--weights` is.
    median = 0.02 if (name, weights) == ("gpt_oss-mxfp4", "bf16") else MEDIAN_BOUNDS[weights]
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
    ("name", "named"), [("olmoe", "share a norm"), ("deepseek_v3", "1 KV heads")]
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
    ],
    ids=str,
)
def test_a_broken_feature_would_be_noticed(name, change, tmp_path):
    """A change is to the config, or names tensors whose values are put in reverse order."""
    model = copy_of_tiny(tmp_path, FAMILIES / name)
    if isinstance(change, dict):
        edit_config(model, **change)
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

"""A few layers of the shapes of Qwen3-Next and Qwen4, DeepSeek V3 and V4-Flash, and GLM-5, in GGUF.

Each has fewer experts than its original, and the types of a usual 4-bit file.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from .random_gguf import UPDATE_GAIN, Kind, RandomFile


def add_experts(file: RandomFile, layer: str, count: int, inner: int, types: list[Type]) -> None:
    """`types` are those of the routed experts and of the shared one."""
    file.add(f"{layer}.ffn_gate_inp", Type.F32, count, file.width)
    for kind, suffix, stack in zip(types, ["exps", "shexp"], [[count], []], strict=True):
        file.add(f"{layer}.ffn_gate_{suffix}", kind, *stack, inner, file.width)
        file.add(f"{layer}.ffn_up_{suffix}", kind, *stack, inner, file.width)
        file.add(f"{layer}.ffn_down_{suffix}", kind, *stack, file.width, inner, gain=UPDATE_GAIN)


def add_delta_rule(file: RandomFile, layer: str, heads: int) -> None:
    """Adds what follows the input projections of a DeltaNet layer with so many value heads."""
    file.add(f"{layer}.ssm_conv1d", Type.F32, (2 * 16 + heads) * 128, 4)
    file.add(f"{layer}.ssm_out", Type.Q4_K, file.width, heads * 128, gain=UPDATE_GAIN)
    file.add_vectors(f"{layer}.ssm_", norm=128)
    file.writer.add_tensor(f"{layer}.ssm_dt.bias", np.zeros(heads, np.float32))
    file.writer.add_tensor(f"{layer}.ssm_a", np.full(heads, -0.1, np.float32))


def qwen4(file: RandomFile) -> None:
    width, experts, values, streams = 2560, 128, 48 * 128, 4 * 2560
    file.start("qwen4exp", layers=4, width=width, heads=24, kv_heads=2, head_width=256)
    file.set("expert_", count=experts, used_count=10, feed_forward_length=640)
    file.set("", expert_shared_feed_forward_length=640, embedding_length_per_layer_input=160)
    file.set("rope.", dimension_count=64, dimension_sections=[11, 11, 10, 0])
    file.set("ssm.", conv_kernel=4, inner_size=values, state_size=128, time_step_rank=48)
    file.set("ssm.", group_count=16)
    file.set("hyper_connection.", count=4, low_rank=320)
    file.set("attention.", compress_ratios=[0, 0, 0, 4])
    file.set("attention.indexer.", head_count=4, key_length=128, top_k=2048)
    rows = [100_003 + 2 * head for head in range(16)]
    file.set("ple.", layers=[1], ngram_size=3, heads_per_ngram=8, conv_kernel=4, eos_token_id=0)
    offsets = [sum(rows[:head]) for head in range(16)]
    hashing = {"layer_multipliers": [3**25, 5**17, 7**14], "head_vocab_sizes": rows}
    for key, numbers in (hashing | {"head_offsets": offsets}).items():
        file.writer.add_key_value(f"qwen4exp.ple.{key}", numbers, Kind.ARRAY, Kind.UINT64)
    file.add("per_layer_token_embd", Type.Q4_K, sum(rows), 160)
    file.add("blk.1.ple_key", Type.Q4_K, streams, width)
    file.add("blk.1.ple_value", Type.Q4_K, width, width)
    file.add("blk.1.ple_conv1d", Type.F32, streams, 4)
    file.add_vectors("blk.1.ple_norm_", key=streams, query=streams, conv=streams)

    def connections(name: str, down: str, outputs: int) -> None:
        file.add_vectors(name, _norm=streams)
        file.add(f"{name}_{down}", Type.Q4_K, outputs, streams)
        file.add(f"{name}_up", Type.Q4_K, streams, 320)

    connections("output_hc", "down", 320)
    for layer in file.layers:
        for part in ["attn", "ffn"]:
            connections(f"{layer}.hc_{part}", "down_inject", 324)
        add_experts(file, layer, experts, 640, [Type.Q4_K] * 2)
        file.add_vectors(layer, **{".ffn_gate_inp_shexp": width})
    for layer in file.layers[:3]:
        file.add(f"{layer}.attn_qkv_gate", Type.Q4_K, 2 * (16 * 128 + values), width)
        file.add(f"{layer}.ssm_beta_alpha", Type.Q4_K, 2 * 48, width)
        add_delta_rule(file, layer, 48)
    outputs = {"attn_q": 2 * 24 * 256, "attn_k": 512, "attn_v": 512}
    for name, count in (outputs | {"indexer.q_proj": 512, "indexer.k_proj": 128}).items():
        file.add(f"blk.3.{name}", Type.Q4_K, count, width)
    file.add("blk.3.attn_output", Type.Q4_K, width, 24 * 256, gain=UPDATE_GAIN)
    file.add_vectors("blk.3.attn_", q_norm=256, k_norm=256)
    file.add_vectors("blk.3.indexer.", q_norm=128, k_norm=128)


def qwen3_next(file: RandomFile) -> None:
    width, experts, values = 2048, 128, 32 * 128
    file.start("qwen3next", layers=4, width=width, heads=16, kv_heads=2, head_width=256)
    file.set("expert_", count=experts, used_count=10, feed_forward_length=512)
    file.set("", expert_shared_feed_forward_length=512, full_attention_interval=4)
    file.set("rope.", dimension_count=64)
    file.set("ssm.", conv_kernel=4, inner_size=values, state_size=128, time_step_rank=32)
    file.set("ssm.", group_count=16)
    file.add_vectors("output_", norm=width)
    for layer in file.layers:
        file.add_vectors(f"{layer}.", attn_norm=width, post_attention_norm=width)
        add_experts(file, layer, experts, 512, [Type.Q4_K] * 2)
        file.add_vectors(layer, **{".ffn_gate_inp_shexp": width})
    for layer in file.layers[:3]:
        file.add(f"{layer}.attn_qkv", Type.Q4_K, 2 * 16 * 128 + values, width)
        file.add(f"{layer}.attn_gate", Type.Q4_K, values, width)
        file.add(f"{layer}.ssm_ba", Type.Q4_K, 2 * 32, width)
        add_delta_rule(file, layer, 32)
    for name, count in {"attn_q": 2 * 16 * 256, "attn_k": 512, "attn_v": 512}.items():
        file.add(f"blk.3.{name}", Type.Q4_K, count, width)
    file.add("blk.3.attn_output", Type.Q4_K, width, 16 * 256, gain=UPDATE_GAIN)
    file.add_vectors("blk.3.attn_", q_norm=256, k_norm=256)


def deepseek_v4(file: RandomFile) -> None:
    width, experts, ratios = 4096, 32, [4, 128, 4, 128]
    file.start("deepseek4", layers=4, width=width, heads=64, kv_heads=1, head_width=512)
    file.set("expert_", count=experts, used_count=6, feed_forward_length=2048, shared_count=1)
    file.set("expert_", weights_scale=1.5, weights_norm=True, gating_func=4)
    file.set("", hash_layer_count=0, swiglu_clamp_exp=10.0, swiglu_clamp_shexp=10.0)
    file.set("rope.", dimension_count=64)
    file.set("hyper_connection.", count=4, sinkhorn_iterations=20, epsilon=1e-6)
    file.set("attention.", q_lora_rank=1024, sliding_window=128, compress_ratios=ratios)
    file.set("attention.", output_group_count=8, output_lora_rank=1024)
    file.set("attention.", compress_rope_freq_base=160_000.0)
    file.set("attention.indexer.", head_count=64, key_length=128, top_k=512)

    def connections(name: str, logits: int, scales: int) -> None:
        file.add(f"{name}_fn", Type.F32, logits, 4 * width)
        file.add_vectors(name, _base=logits, _scale=scales)

    def compressor(name: str, head_width: int, ratio: int) -> None:
        outputs = head_width * (2 if ratio == 4 else 1)
        for part in ["kv", "gate"]:
            file.add(f"{name}_compressor_{part}", Type.Q8_0, outputs, width)
        file.add(f"{name}_compressor_ape", Type.F32, ratio, outputs)
        file.add_vectors(name, _compressor_norm=head_width)

    connections("output_hc", 4, 1)
    file.add_vectors("output_", norm=width)
    for layer, ratio in zip(file.layers, ratios, strict=True):
        for part in ["attn", "ffn"]:
            connections(f"{layer}.hc_{part}", 24, 3)
        file.add_vectors(f"{layer}.", attn_norm=width, ffn_norm=width, attn_sinks=64)
        file.add_vectors(f"{layer}.attn_", q_a_norm=1024, kv_a_norm=512)
        file.add(f"{layer}.attn_q_a", Type.Q8_0, 1024, width)
        file.add(f"{layer}.attn_q_b", Type.Q8_0, 64 * 512, 1024)
        file.add(f"{layer}.attn_kv", Type.Q8_0, 512, width)
        file.add(f"{layer}.attn_output_a", Type.Q8_0, 8 * 1024, 8 * 512)
        file.add(f"{layer}.attn_output_b", Type.Q8_0, width, 8 * 1024, gain=UPDATE_GAIN)
        compressor(f"{layer}.attn", 512, ratio)
        if ratio == 4:
            compressor(f"{layer}.indexer", 128, ratio)
            file.add(f"{layer}.indexer.proj", Type.F32, 64, width)
            file.add(f"{layer}.indexer.attn_q_b", Type.Q8_0, 64 * 128, 1024)
        add_experts(file, layer, experts, 2048, [Type.MXFP4, Type.Q8_0])
        file.writer.add_tensor(f"{layer}.exp_probs_b.bias", np.zeros(experts, np.float32))


def glm5(file: RandomFile, layers: int = 3, experts: int = 32) -> None:
    width = 6144
    file.start("glm-dsa", layers, width=width, heads=64, kv_heads=1, head_width=576, values=512)
    file.set("expert_", count=experts, used_count=8, feed_forward_length=2048, shared_count=1)
    file.set("expert_", weights_scale=2.5, weights_norm=True, gating_func=2)
    file.set("rope.", dimension_count=64)
    file.set("attention.", q_lora_rank=2048, kv_lora_rank=512)
    file.set("attention.", key_length_mla=256, value_length_mla=256)
    file.set("attention.indexer.", head_count=32, key_length=128, top_k=2048)
    file.add_vectors("output_", norm=width)
    for layer in file.layers:
        file.add_vectors(f"{layer}.", attn_norm=width, ffn_norm=width)
        file.add_vectors(f"{layer}.attn_", q_a_norm=2048, kv_a_norm=512)
        file.add(f"{layer}.attn_q_a", Type.Q4_K, 2048, width)
        file.add(f"{layer}.attn_q_b", Type.Q4_K, 64 * 256, 2048)
        file.add(f"{layer}.attn_kv_a_mqa", Type.Q4_K, 576, width)
        file.add(f"{layer}.attn_k_b", Type.Q4_K, 64, 512, 192)
        file.add(f"{layer}.attn_v_b", Type.Q4_K, 64, 256, 512)
        file.add(f"{layer}.attn_output", Type.Q4_K, width, 64 * 256, gain=UPDATE_GAIN)
        file.add(f"{layer}.indexer.attn_k", Type.Q4_K, 128, width)
        file.add(f"{layer}.indexer.attn_q_b", Type.Q4_K, 32 * 128, 2048)
        file.add(f"{layer}.indexer.proj", Type.F32, 32, width)
        file.add_vectors(f"{layer}.indexer.", k_norm=128)
        file.writer.add_tensor(f"{layer}.indexer.k_norm.bias", np.zeros(128, np.float32))
        add_experts(file, layer, experts, 2048, [Type.Q4_K] * 2)
        file.writer.add_tensor(f"{layer}.exp_probs_b.bias", np.zeros(experts, np.float32))


def deepseek_v3(file: RandomFile) -> None:
    width, experts, heads = 7168, 16, 128
    file.start(
        "deepseek2", layers=1, width=width, heads=heads, kv_heads=1, head_width=576, values=512
    )
    file.set("expert_", count=experts, used_count=8, feed_forward_length=2048, shared_count=1)
    file.set("expert_", weights_scale=2.5, weights_norm=True, gating_func=2)
    file.set("", leading_dense_block_count=0)
    file.set("rope.", dimension_count=64)
    file.set("attention.", q_lora_rank=1536, kv_lora_rank=512)
    file.set("attention.", key_length_mla=192, value_length_mla=128)
    file.add_vectors("output_", norm=width)
    for layer in file.layers:
        file.add_vectors(f"{layer}.", attn_norm=width, ffn_norm=width)
        file.add_vectors(f"{layer}.attn_", q_a_norm=1536, kv_a_norm=512)
        file.add(f"{layer}.attn_q_a", Type.Q4_K, 1536, width)
        file.add(f"{layer}.attn_q_b", Type.Q4_K, heads * 192, 1536)
        file.add(f"{layer}.attn_kv_a_mqa", Type.Q4_K, 576, width)
        file.add(f"{layer}.attn_k_b", Type.Q8_0, heads, 512, 128)
        file.add(f"{layer}.attn_v_b", Type.Q4_K, heads, 128, 512)
        file.add(f"{layer}.attn_output", Type.Q4_K, width, heads * 128, gain=UPDATE_GAIN)
        add_experts(file, layer, experts, 2048, [Type.Q4_K] * 2)
        file.writer.add_tensor(f"{layer}.exp_probs_b.bias", np.zeros(experts, np.float32))


FAMILIES: dict[str, Callable[[RandomFile], None]] = {
    "qwen3-next": qwen3_next,
    "qwen4": qwen4,
    "deepseek-v3": deepseek_v3,
    "deepseek-v4": deepseek_v4,
    "glm-5": glm5,
    # One layer makes a long prompt affordable.
    "glm-5-layer": partial(glm5, layers=1, experts=8),
}

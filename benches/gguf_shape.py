"""Four layers of Qwen3-30B-A3B's shape, as GGUF files of several types."""

from functools import partial

from gguf import GGMLQuantizationType as Type

from .random_gguf import UPDATE_GAIN, RandomFile

TYPES = ["IQ4_XS", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_XS", "IQ2_XXS", "IQ1_S"]


def qwen3(kind: Type, file: RandomFile) -> None:
    """Every matrix of a layer has one type, which is a harder test of it than published mixes are.
    Only Q4_K_M has Q6_K for the values and the down projections of every other layer."""
    width, experts, inner = 2048, 128, 768
    file.start("qwen3moe", layers=4, width=width, heads=32, kv_heads=4, head_width=128)
    file.set("expert_", count=experts, used_count=8, feed_forward_length=inner)
    file.add_vectors("output_", norm=width)
    for index, layer in enumerate(file.layers):
        finer = Type.Q6_K if kind == Type.Q4_K and index % 2 else kind
        file.add_vectors(f"{layer}.", attn_norm=width, ffn_norm=width)
        file.add_vectors(f"{layer}.attn_", q_norm=128, k_norm=128)
        file.add(f"{layer}.attn_q", kind, 32 * 128, width)
        file.add(f"{layer}.attn_k", kind, 4 * 128, width)
        file.add(f"{layer}.attn_v", finer, 4 * 128, width)
        file.add(f"{layer}.attn_output", kind, width, 32 * 128, gain=UPDATE_GAIN)
        file.add(f"{layer}.ffn_gate_inp", Type.F32, experts, width)
        file.add(f"{layer}.ffn_gate_exps", kind, experts, inner, width)
        file.add(f"{layer}.ffn_up_exps", kind, experts, inner, width)
        file.add(f"{layer}.ffn_down_exps", finer, experts, width, inner, gain=UPDATE_GAIN)


MIXES = {"qwen3-Q4_K_M": partial(qwen3, Type.Q4_K)}
MIXES |= {f"qwen3-{name}": partial(qwen3, Type[name]) for name in TYPES}

"""Checkpoints of any shape, with random weights."""

import json
import math
import random
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .checkpoints import write_files
from .harness import TINY

NARROW = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 16}
ONE = b"\x80\x3f"
# Tensors are pieced together from this many random weights.
POOL = 1 << 22


def write_random(
    folder: Path, shapes: Mapping[str, Sequence[int]], width: int, files: int = 1
) -> None:
    """Vectors are ones. Matrices are such that a product with `width` inputs keeps their size."""
    # Each weight's upper byte gets a random sign and one of two exponents, from `least` up.
    least, generator = 0x3F - round(math.log(width, 16)) - 1, random.Random(0)
    weights = bytearray(generator.randbytes(2 * POOL))
    weights[1::2] = weights[1::2].translate(bytes(least + b % 2 + (b & 0x80) for b in range(256)))

    def content(name: str) -> Iterator[bytes | memoryview]:
        left = 2 * math.prod(shapes[name])
        while left:
            if len(shapes[name]) == 1:
                piece: bytes | memoryview = ONE * (left // 2)
            else:
                piece = memoryview(weights)[2 * generator.randrange(POOL // 2) :][:left]
            left -= len(piece)
            yield piece

    write_files(folder, {name: ("BF16", shape) for name, shape in shapes.items()}, content, files)


def random_moe(folder: Path, layers: int, experts: int, top_k: int = 8, **sizes: float) -> Path:
    """Writes a random MoE checkpoint, which is narrow unless `sizes` overrides its config."""
    shutil.copytree(TINY, folder)
    config = json.loads((folder / "config.json").read_text()) | NARROW | sizes
    config |= {
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
    }
    (folder / "config.json").write_text(json.dumps(config))

    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config["head_dim"] * config[f"num_{k}_heads"] for k in ["attention", "key_value"]
    )
    layer = {
        "block_sparse_moe.input_linear": [experts, 2 * inner, width],
        "block_sparse_moe.output_linear": [experts, width, inner],
        "block_sparse_moe.router.layer": [experts, width],
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
    }
    shapes = {"embed_tokens": [config["vocab_size"], width], "norm": [width]}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    write_random(folder, {f"model.{name}.weight": shape for name, shape in shapes.items()}, width)
    return folder

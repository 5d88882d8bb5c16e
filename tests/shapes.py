"""Checkpoints of any shape, with random weights."""

import json
import math
import random
import shutil
from pathlib import Path

TINY = Path(__file__).parent / "fixtures/granitemoe-bf16"
NARROW = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 16}
ONE = b"\x80\x3f"
# Tensors are pieced together from so many random weights.
POOL = 1 << 22


def random_moe(folder: Path, layers: int, experts: int, top_k: int = 8, **sizes: float) -> Path:
    """Narrow, unless `sizes` has other fields for its config."""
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
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}

    # The upper byte of a bf16 of either sign, so that a product keeps its input's size.
    least = 0x3F - round(math.log(width, 16)) - 1
    generator, text = random.Random(0), json.dumps(header).encode()
    weights = bytearray(generator.randbytes(2 * POOL))
    weights[1::2] = weights[1::2].translate(bytes(least + b % 2 + (b & 0x80) for b in range(256)))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            left = 2 * math.prod(shape) - (file.write(ONE * width) if len(shape) == 1 else 0)
            while left:
                left -= file.write(memoryview(weights)[2 * generator.randrange(POOL // 2) :][:left])
    return folder

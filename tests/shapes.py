"""Checkpoints with any number of layers and experts, narrow and with random weights."""

import json
import math
import random
import shutil
from pathlib import Path

TINY = Path(__file__).parent / "fixtures/granitemoe-bf16"
WIDTH, INNER = 32, 8
# Turns a random byte into the upper one of a bf16 of either sign, from 1/32 to 1/2.
SMALL = bytes(0x3D + byte % 2 + (byte & 0x80) for byte in range(256))


def random_moe(folder: Path, layers: int, experts: int, top_k: int = 8) -> Path:
    shutil.copytree(TINY, folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 2, "num_local_experts": experts, "num_experts_per_tok": top_k}
    config = json.loads((folder / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(config))

    layer = {
        "block_sparse_moe.input_linear": [experts, 2 * INNER, WIDTH],
        "block_sparse_moe.output_linear": [experts, WIDTH, INNER],
        "block_sparse_moe.router.layer": [experts, WIDTH],
        "input_layernorm": [WIDTH],
        "post_attention_layernorm": [WIDTH],
        **{f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"},
    }
    shapes = {"embed_tokens": [config["vocab_size"], WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    data, text = bytearray(random.Random(0).randbytes(end)), json.dumps(header).encode()
    data[1::2] = data[1::2].translate(SMALL)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder

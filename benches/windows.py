"""A layer's time against a tile's pixels, with windows and without: python -m benches.windows

The layers are as wide as SmolVLM's, with random weights. A layer's time is what it adds to a tile.
"""

import json
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from tests.checkpoints import read_tensors
from tests.harness import ROOT, serve
from tests.pictures import REGISTER_WINDOW_MODEL, ask, noise, part
from tests.shapes import write_random

SIDES = [256, 512, 1024, 2048]
WIDTH, INNER, PATCH, MERGED, REGISTERS = 768, 3072, 16, 4, 4
WINDOWS = {"version": 1, "window_size": 16, "num_registers": REGISTERS, "global_layers": []}
KINDS = {"Register-Window, 16×16 patches": WINDOWS, "Full attention": None}


def checkpoint(folder: Path, side: int, layers: int, windows: Any) -> Path:
    """The small PT-MoE of the tests, with a larger encoder."""
    shutil.copytree(REGISTER_WINDOW_MODEL, folder)
    config, processor = (
        json.loads((folder / f"{it}config.json").read_text()) for it in ["", "processor_"]
    )
    config["scale_factor"], wider = MERGED, {36: WIDTH, 53: INNER}
    config["vision_config"] = {
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": 12,
        "num_hidden_layers": layers,
        "image_size": side,
        "patch_size": PATCH,
        "register_window": windows,
    }
    processor["image_processor"]["max_image_size"] = {"longest_edge": side}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    shapes = {
        name: [wider.get(size, size) if "vision_model" in name else size for size in tensor.shape]
        for name, tensor in read_tensors(folder).items()
    }
    embeddings = {
        "patch_embedding": [WIDTH, 3, PATCH, PATCH],
        "position_embedding": [(side // PATCH) ** 2, WIDTH],
        "registers": [REGISTERS, WIDTH],
    }
    shapes |= {f"model.vision_model.embeddings.{k}.weight": v for k, v in embeddings.items()}
    shapes["model.connector.modality_projection.proj.weight"] = [36, WIDTH * MERGED**2]
    write_random(folder, shapes, WIDTH)
    return folder


def tile_seconds(side: int, layers: int, windows: Any) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model = checkpoint(Path(scratch) / "model", side, layers, windows)
        with serve(model) as node:
            totals = [node.ready().metric("encoder_seconds_total")]
            for seed in range(3 if side == SIDES[-1] else 7):
                ask(node, part(noise(64, 64, seed), detail="low"), max_tokens=1)
                totals.append(node.metric("encoder_seconds_total"))
    return float(median(np.diff(totals)))


def main() -> None:
    figure, axes = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
    pixels = [side * side / 1e6 for side in SIDES]
    for name, windows in KINDS.items():
        times = [tile_seconds(side, 2, windows) - tile_seconds(side, 1, windows) for side in SIDES]
        power = np.polyfit(np.log(pixels), np.log(times), 1)[0]
        print(f"| {name} | {' | '.join(f'{1e3 * it:,.0f}' for it in times)} | {power:.2f} |")
        axes.loglog(pixels, times, "o-", label=name)
    axes.set(xlabel="A tile's pixels", ylabel="Seconds for one layer")
    axes.set_xticks(pixels, [f"{side}²" for side in SIDES])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs/windows.png", dpi=110)


if __name__ == "__main__":
    main()

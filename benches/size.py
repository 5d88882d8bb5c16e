"""Qwen3-30B-A3B's shape at `q4` on four expert nodes: python -m benches.size

The random checkpoint takes 1.25 GB of disk for each of its 48 layers and as much besides, and the
cluster 18 GB of memory.
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from tests.harness import TINY, Cluster, Node, run, serve, wait_until, wait_until_settled
from tests.shapes import write_random

from .bandwidth import read_rate
from .growth import peak_megabytes
from .workloads import (
    DECODE,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    THREADS,
    Comparison,
    alternate,
    speed,
)

CONFIG = Path(__file__).parent / "configs/qwen3-30b.json"
FILES = 16
NODES = 4


def write_checkpoint(folder: Path, layers: int) -> None:
    """Writes a random checkpoint with a tensor for each expert's projection, as the hub has it."""
    config = json.loads(CONFIG.read_text()) | {"num_hidden_layers": layers}
    shutil.copytree(TINY, folder)
    (folder / "config.json").write_text(json.dumps(config))
    width, inner, head = (config[n] for n in ["hidden_size", "moe_intermediate_size", "head_dim"])
    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ["attention", "key_value"])
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer["mlp.gate"] = [config["num_experts"], width]
    attention = {"q_proj": [queries, width], "k_proj": [keys, width], "v_proj": [keys, width]}
    attention |= {"o_proj": [width, queries], "q_norm": [head], "k_norm": [head]}
    layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    expert = {"gate_proj": [inner, width], "up_proj": [inner, width], "down_proj": [width, inner]}
    for index in range(config["num_experts"]):
        layer |= {f"mlp.experts.{index}.{name}": shape for name, shape in expert.items()}
    shapes = {"model.embed_tokens": [config["vocab_size"], width]}
    shapes |= {
        f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()
    }
    shapes |= {"model.norm": [width], "lm_head": [config["vocab_size"], width]}
    write_random(folder, {f"{name}.weight": shape for name, shape in shapes.items()}, width, FILES)
    os.sync()


def read_megabytes(node: Node) -> float:
    """Returns the MB that the node has read from files, whether or not the system had them
    cached."""
    return int(Path(f"/proc/{node.process.pid}/io").read_text().split()[1]) / 1e6


def sizes(model: Path, weights: str) -> Any:
    return json.loads(run("plan", "--model", model, "--weights", weights, "--json").stdout)


def report_speeds(node: Node, model: Path, rounds: int) -> None:
    runs: dict[str, Callable[[], float]] = {"memory": partial(read_rate, THREADS)}
    runs |= {each.name: partial(speed, node, each) for each in [DECODE, PREFILL, STREAMS]}
    found = alternate(runs, rounds)
    rates = found.pop("memory")
    for name, speeds in found.items():
        print(f"{name}: {median(speeds):.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})")
    share = (
        Comparison(found[DECODE.name], rates).ratio * sizes(model, "q4")["weight_bytes_per_token"]
    )
    print(f"One stream reads at {share:.0%} of {median(rates) / 1e9:.1f} GB/s", flush=True)


def on_four_nodes(model: Path, rounds: int) -> None:
    with Cluster() as cluster:
        q4, stored = sizes(model, "q4"), sizes(model, "bf16")
        cluster.etcd()
        track = cluster.node("track", *NO_CACHE_OR_DRAFTS)
        experts = [cluster.node("expert", "--threads=1") for _ in range(NODES)]
        for node in experts:
            node.wait_for_log("waiting for a router")
        began = time.monotonic()
        router = cluster.router(model, "--weights=q4", "--replicas=1", "--rebalance=0")
        wait_until(lambda: router.status()["ready"], "all shards", 3600)
        wait_until_settled(router, experts, 1)
        print(f"Ready after {time.monotonic() - began:.0f} s", flush=True)
        loaded = {
            node: (peak_megabytes(node), read_megabytes(node)) for node in [track, *experts, router]
        }

        report_speeds(router, model, rounds)

        print("| Node | Share, MB | Peak when ready | After serving | Own files, MB | Read |")
        longest = max(PREFILL.prompt_tokens, STREAMS.streams * (STREAMS.decoded_tokens + 16))
        shares = {track: q4["track_bytes"] + longest * q4["kv_bytes_per_token"], router: 0}
        own = {track: stored["track_bytes"], router: 0}
        for node in experts:
            shares[node] = node.metric("shard_bytes")
            own[node] = shares[node] / q4["expert_bytes"] * stored["expert_bytes"]
        for node, (peak, read) in loaded.items():
            cells = [shares[node] / 1e6, peak, peak_megabytes(node), own[node] / 1e6, read]
            print(f"| {node.id} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint, for the next run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        model = options.folder or Path(folder) / "model"
        if not model.exists():
            write_checkpoint(model, options.layers)
        on_four_nodes(model, options.rounds)
        # The two take turns only once, since the memory does not hold both.
        with serve(model, "--weights=q4", "--memory=19GB", *NO_CACHE_OR_DRAFTS) as node:
            print("In one process:")
            report_speeds(node.ready(), model, options.rounds)


if __name__ == "__main__":
    main()

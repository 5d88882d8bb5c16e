"""Trackyard beside llama.cpp on Granite, in alternation and with the same threads.

docs/performance.md says how to build the peer and run this.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import (
    GRANITE,
    ROOT,
    Cluster,
    Node,
    Process,
    free_port,
    request,
    serve,
    wait_for_shards,
)

PREFILL_TOKENS = 512
DECODE_TOKENS = 128
SHARDS = 768
KV_PAGE_BYTES = 24 * 2 * 8 * 64 * 16 * 2
MEGABYTE = 1e6

Speeds = dict[str, float]


@dataclass
class Peer:
    programs: Path
    gguf: Path
    threads: int

    def measure(self, *flags: str) -> Speeds:
        """Its best with and without flash attention."""
        command = [self.programs / "llama-bench", "-m", self.gguf, "-t", self.threads, *flags]
        command += ["-p", PREFILL_TOKENS, "-n", DECODE_TOKENS, "-fa", "0,1", "-r", 1, "-o", "json"]
        result = subprocess.run(list(map(str, command)), check=True, capture_output=True)
        speeds: Speeds = {"prefill": 0.0, "decode": 0.0}
        for row in json.loads(result.stdout):
            phase = "prefill" if row["n_prompt"] else "decode"
            speeds[phase] = max(speeds[phase], row["avg_ts"])
        return speeds

    def measure_with_remote_experts(self) -> Speeds:
        port = free_port()
        with Process(self.programs / "ggml-rpc-server", "-p", port, "-t", self.threads) as server:
            time.sleep(1)
            assert server.process.poll() is None, server.log()
            address = f"127.0.0.1:{port}"
            return self.measure("--rpc", address, "-ngl", "0", "-ot", f"exps=RPC0[{address}]")


def measure(node: Node) -> Speeds:
    """Through the HTTP API, so each figure includes the request's own cost."""

    def seconds(prompt: list[int], max_tokens: int) -> float:
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": 1}
        url, start = f"{node.url}/v1/completions", time.perf_counter()
        status, reply = request(url, json.dumps(body).encode())
        assert status == 200 and json.loads(reply)["usage"]["completion_tokens"] == max_tokens
        return time.perf_counter() - start

    text = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
    seconds(text[:PREFILL_TOKENS], 4)
    return {
        "prefill": PREFILL_TOKENS / seconds(text[:PREFILL_TOKENS], 1),
        "decode": DECODE_TOKENS / seconds(text[:1], DECODE_TOKENS),
    }


@contextmanager
def two_expert_nodes(weights: str, threads: int) -> Iterator[tuple[Node, dict[str, float]]]:
    """The router of a running cluster, and what starting it cost."""
    with Cluster() as cluster:
        cluster.etcd()
        start = time.perf_counter()
        router = cluster.router(GRANITE, "--weights", weights, "--replicas", 1)
        track = cluster.node("track", "--threads", threads)
        experts = [cluster.node("expert", "--threads", max(1, threads // 2)) for _ in range(2)]
        router.ready()
        costs = {"cluster ready, s": time.perf_counter() - start}
        wait_for_shards(router, [SHARDS // 2] * 2)
        yield router, costs
        pages = (PREFILL_TOKENS + 4) // 16 + 1
        costs["track less KV pages, MB"] = (
            track.resident_bytes() - pages * KV_PAGE_BYTES
        ) / MEGABYTE
        costs["larger expert node, MB"] = max(e.resident_bytes() for e in experts) / MEGABYTE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its build/bin folder")
    parser.add_argument("--gguf", type=Path, required=True, help="Granite as Q8_0 or Q4_0")
    parser.add_argument("--weights", choices=["q8", "q4"], default="q8")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peer = Peer(options.llama_cpp, options.gguf, options.threads)

    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    costs: dict[str, list[float]] = defaultdict(list)

    def record(layout: str, ours: Speeds, theirs: Speeds) -> None:
        for phase, speed in ours.items():
            pairs[f"{layout}, {phase}"].append((speed, theirs[phase]))
            print(f"{layout}, {phase}: {speed:.1f} against {theirs[phase]:.1f}", flush=True)

    for _ in range(options.rounds):
        start = time.perf_counter()
        with serve(GRANITE, "--weights", options.weights, "--threads", options.threads) as node:
            node.ready()
            costs["one process ready, s"].append(time.perf_counter() - start)
            ours = measure(node)
        record("one process", ours, peer.measure())
        with two_expert_nodes(options.weights, options.threads) as (router, cluster_costs):
            ours = measure(router)
        record("remote experts", ours, peer.measure_with_remote_experts())
        for name, value in cluster_costs.items():
            costs[name].append(value)

    print(f"\n| {options.weights}, tokens/s | Trackyard | llama.cpp | Ratio | Range |")
    print("| --- | --- | --- | --- | --- |")
    for name, speeds in pairs.items():
        ratios = [a / b for a, b in speeds]
        medians = [f"{statistics.median(side):.1f}" for side in zip(*speeds, strict=True)]
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f}"
        print(f"| {name} | {' | '.join(medians)} | {spread} |")
    print("\n| Cost | Median | Worst |\n| --- | --- | --- |")
    for name, values in costs.items():
        print(f"| {name} | {statistics.median(values):.1f} | {max(values):.1f} |")


if __name__ == "__main__":
    main()

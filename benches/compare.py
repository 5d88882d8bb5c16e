"""Trackyard beside llama.cpp on Granite, in alternation and with the same threads.

docs/performance.md says how to build the peer and run this.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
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

# The tokens of a prompt, and those generated.
PHASES = {"prefill": (PREFILL_TOKENS, 0), "decode": (0, DECODE_TOKENS)}

TARGETS = {
    ("one process", "prefill"): 2,
    ("one process", "decode"): 1.1,
    ("remote experts", "decode"): 2,
}


@dataclass
class Peer:
    command: list[object]
    flash_attention: dict[str, str] = field(default_factory=dict)

    def speeds(self, phase: str, settings: str, repeats: int) -> list[float]:
        prompt, generated = PHASES[phase]
        command = [*self.command, "-p", prompt, "-n", generated, "-fa", settings, "-r", repeats]
        words = [*map(str, command), "-o", "json"]
        result = subprocess.run(words, check=True, capture_output=True)
        return [row["avg_ts"] for row in json.loads(result.stdout)]

    def measure(self, phase: str) -> float:
        """With or without flash attention, whichever was faster at the first call."""
        if phase not in self.flash_attention:
            off, on = self.speeds(phase, "0,1", repeats=1)
            self.flash_attention[phase] = "1" if on > off else "0"
        return self.speeds(phase, self.flash_attention[phase], repeats=1)[0]


@contextmanager
def rpc_server(programs: Path, threads: int) -> Iterator[list[object]]:
    """The flags that put the peer's experts on it."""
    port = free_port()
    with Process(programs / "ggml-rpc-server", "-p", port, "-t", threads) as server:
        time.sleep(1)
        assert server.process.poll() is None, server.log()
        address = f"127.0.0.1:{port}"
        yield ["--rpc", address, "-ngl", "0", "-ot", f"exps=RPC0[{address}]"]


def measure(node: Node, phase: str) -> float:
    """Through the HTTP API, so each figure includes the request's own cost."""
    text = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
    prompt, generated = (max(1, tokens) for tokens in PHASES[phase])
    body = {"prompt": text[:prompt], "max_tokens": generated, "ignore_eos": True, "seed": 1}
    url, start = f"{node.url}/v1/completions", time.perf_counter()
    status, reply = request(url, json.dumps(body).encode())
    assert status == 200 and json.loads(reply)["usage"]["completion_tokens"] == generated
    return sum(PHASES[phase]) / (time.perf_counter() - start)


def alternate(layout: str, node: Node, peer: Peer, rounds: int) -> None:
    """Each ratio is of two runs in a row, since a shared machine's speed drifts."""
    for phase in PHASES:
        measure(node, phase)
        pairs = [(peer.measure(phase), measure(node, phase)) for _ in range(rounds)]
        theirs, ours = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [ours / theirs for theirs, ours in pairs]
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f}"
        target = TARGETS.get((layout, phase))
        missed = target and statistics.median(ratios) < target
        verdict = f"{target or ''}{', MISSED' if missed else ''}"
        print(
            f"| {layout}, {phase} | {ours:.1f} | {theirs:.1f} | {spread} | {verdict} |", flush=True
        )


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
        pages = PREFILL_TOKENS // 16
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
    threads, rounds = options.threads, options.rounds
    bench: list[object] = [options.llama_cpp / "llama-bench", "-m", options.gguf, "-t", threads]

    print(f"| {options.weights}, tokens/s | Trackyard | llama.cpp | Ratio | Range | Target |")
    print("| --- | --- | --- | --- | --- | --- |")
    start = time.perf_counter()
    with serve(GRANITE, "--weights", options.weights, "--threads", threads) as node:
        node.ready()
        ready = {"one process ready, s": time.perf_counter() - start}
        alternate("one process", node, Peer(bench), rounds)
    with (
        two_expert_nodes(options.weights, threads) as (router, costs),
        rpc_server(options.llama_cpp, threads) as remote,
    ):
        alternate("remote experts", router, Peer(bench + remote), rounds)
    print("\n| Cost | |\n| --- | --- |")
    for name, value in (ready | costs).items():
        print(f"| {name} | {value:.1f} |")


if __name__ == "__main__":
    main()

"""Trackyard beside llama.cpp on Granite, in alternation and with the same threads.

benches/README.md says how to build the peer and run this. It needs matplotlib.
"""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from tests.harness import GRANITE, Cluster, run, serve

from . import granite
from .bandwidth import read_rate
from .llama_cpp import LlamaCpp
from .workloads import (
    DECODE,
    DEEP,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    Comparison,
    Workload,
    alternate,
    speed,
)

FORMATS = ["q8", "q4"]
# Each target is a ratio of speeds, with one for each of `FORMATS`.
AGAINST_PEER = {DECODE: (1.4, 1.5), PREFILL: (3, 2.5), STREAMS: (3, 2), DEEP: (1.7, 2)}
AGAINST_RPC = (3, 4)
AGAINST_ITSELF = {DECODE: (0.8, 0.7), PREFILL: (0.85, 0.85), STREAMS: (0.85, 0.85)}
# With AVX2, this target holds for all but one stream's decode in one process.
LEAST_TARGET = 1.2


@dataclass
class Row:
    weights: str
    name: str
    # The threads and replicas of Trackyard's processes, and what it is set against.
    layout: str
    speeds: Comparison
    target: float
    bandwidth_share: float | None = None

    def __str__(self) -> str:
        verdict = f"{self.target}{', missed' * (self.speeds.ratio < self.target)}"
        share = f"{self.bandwidth_share:.0%}" if self.bandwidth_share else ""
        cells = [f"`{self.weights}` {self.name}", self.layout, str(self.speeds), verdict, share]
        return f"| {' | '.join(cells)} |"


def bytes_per_token(weights: str, workload: Workload) -> float:
    plan = run("plan", "--model", GRANITE, "--weights", weights, "--memory=8GB", "--json")
    sizes = json.loads(plan.stdout)
    context = workload.prompt_tokens + workload.decoded_tokens / 2
    return float(sizes["weight_bytes_per_token"] + context * sizes["kv_bytes_per_token"])


def split_layout(threads: int) -> str:
    return f"{threads} + 2 × {threads // 2} threads, 2 replicas"


def against_peer(weights: str, options: argparse.Namespace) -> Iterator[Row]:
    column, threads = FORMATS.index(weights), len(os.sched_getaffinity(0))
    peer = LlamaCpp(options.llama_cpp, options.ggufs / f"{weights}.gguf", threads)
    isa, is_avx2 = [f"--isa={options.isa}"] * bool(options.isa), options.isa == "avx2"
    alone, split = f"{threads} threads", split_layout(threads)
    with (
        serve(GRANITE, "--weights", weights, *NO_CACHE_OR_DRAFTS, *isa) as node,
        Cluster() as cluster,
    ):
        router = granite.on_shared_cores(cluster, weights, *isa)
        for each in [node.ready(), router]:
            speed(each, PREFILL)
        for workload, targets in AGAINST_PEER.items():
            with ExitStack() as stack:
                runs: dict[str, Callable[[], float]] = {"peer": peer.best(stack, workload)}
                runs["ours"] = partial(speed, node, workload)
                if workload == DECODE:
                    runs["split"] = partial(speed, router, workload)
                    runs["rpc"] = replace(peer, has_remote_experts=True).best(stack, DECODE)
                if workload in [DECODE, DEEP]:
                    runs["memory"] = partial(read_rate, threads)
                found = alternate(runs, options.rounds)

            target = LEAST_TARGET if is_avx2 and workload != DECODE else targets[column]
            row = Row(
                weights, workload.name, alone, Comparison(found["ours"], found["peer"]), target
            )
            if "memory" in found:
                read = median(found["ours"]) * bytes_per_token(weights, workload)
                row.bandwidth_share = read / median(found["memory"])
            yield row
            if "rpc" in found:
                speeds = Comparison(found["split"], found["rpc"])
                target = LEAST_TARGET if is_avx2 else AGAINST_RPC[column]
                yield Row(weights, "decode, against RPC", split, speeds, target)


def against_itself(weights: str, options: argparse.Namespace) -> Iterator[Row]:
    threads, isa = len(os.sched_getaffinity(0)), [f"--isa={options.isa}"] * bool(options.isa)
    with (
        serve(GRANITE, "--weights", weights, *NO_CACHE_OR_DRAFTS, *isa) as node,
        Cluster() as cluster,
    ):
        servers = {"split": granite.on_shared_cores(cluster, weights, *isa), "one": node.ready()}
        for each in servers.values():
            speed(each, PREFILL)
        for workload, targets in AGAINST_ITSELF.items():
            runs = {name: partial(speed, each, workload) for name, each in servers.items()}
            speeds = Comparison(*alternate(runs, options.rounds).values())
            name, target = f"{workload.name}, against one process", targets[FORMATS.index(weights)]
            yield Row(weights, name, split_layout(threads), speeds, target)


def plot(rows: list[Row], path: Path) -> None:
    figure, panel = plt.subplots(figsize=(8, 0.8 + 0.27 * len(rows)), layout="constrained")
    names = [f"{row.weights} {row.name}" for row in rows]
    colours = ["#b8c4d0" if row.weights == "q8" else "#7f95ab" for row in rows]
    panel.barh(names, [row.speeds.ratio for row in rows], color=colours)
    lows, highs = ([row.speeds.ratios[end] for row in rows] for end in [0, -1])
    panel.hlines(range(len(rows)), lows, highs, color="#33475b")
    targets = [row.target for row in rows]
    panel.plot(targets, names, "|", color="#c2452d", ms=12, mew=2, label="target")
    panel.set(xlabel="times as fast as llama.cpp, or as one process")
    panel.invert_yaxis()
    panel.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its build/bin folder; else it is left out")
    parser.add_argument("--ggufs", type=Path, default=Path(), help="has q8.gguf and q4.gguf")
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--isa", help="for Trackyard; build the peer for the same")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("compare.png"))
    options, rows = parser.parse_args(), []
    print("| Tokens/s | Layout | Trackyard | The other | Ratio | Range | Target | Of bandwidth |")
    print("| --- " * 8 + "|")
    for weights in options.weights:
        beside_peer = against_peer(weights, options) if options.llama_cpp else []
        for row in chain(beside_peer, against_itself(weights, options)):
            print(row, flush=True)
            rows.append(row)
    plot(rows, options.plot)


if __name__ == "__main__":
    main()

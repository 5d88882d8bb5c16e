"""Granite with remote experts, beside one process and beside llama.cpp's RPC on the same cores."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.harness import GRANITE, Cluster, Node, serve, wait_until_settled

from . import granite
from .llama_cpp import LlamaCpp
from .workloads import (
    DECODE,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    THREADS,
    Comparison,
    alternate,
    speed,
    table_row,
)


def with_default_threads(cluster: Cluster, weights: str) -> Node:
    cluster.etcd()
    cluster.node("track", *NO_CACHE_OR_DRAFTS)
    experts = [cluster.node("expert") for _ in range(2)]
    router = cluster.router(GRANITE, "--weights", weights, "--replicas=2")
    wait_until_settled(router, experts, 2)
    return router


LAYOUTS = {"default": with_default_threads, "pinned": granite.on_shared_cores}


def rows(weights: str, layout: str, options: argparse.Namespace) -> Iterator[str]:
    with serve(GRANITE, "--weights", weights, *NO_CACHE_OR_DRAFTS) as node, Cluster() as cluster:
        servers = {"remote": LAYOUTS[layout](cluster, weights), "one": node.ready()}
        for each in servers.values():
            speed(each, PREFILL)
        for workload in [DECODE, PREFILL, STREAMS]:
            runs = {name: partial(speed, each, workload) for name, each in servers.items()}
            speeds = Comparison(*alternate(runs, options.rounds).values())
            yield table_row(weights, layout, workload.name, "one process", speeds)
        if options.llama_cpp:
            peer = LlamaCpp(options.llama_cpp, options.ggufs / f"{weights}.gguf", THREADS, True)
            with ExitStack() as stack:
                ours, theirs = partial(speed, servers["remote"], DECODE), peer.best(stack, DECODE)
                found = alternate({"ours": ours, "theirs": theirs}, options.rounds)
            yield table_row(weights, layout, DECODE.name, "RPC", Comparison(*found.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its build/bin folder; else it is left out")
    parser.add_argument("--ggufs", type=Path, default=Path(), help="has q8.gguf and q4.gguf")
    parser.add_argument("--weights", nargs="+", choices=["q8", "q4"], default=["q8", "q4"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Weights | Threads | Tokens/s | Beside | Remote | The other | Ratio | Range |")
    for weights in options.weights:
        for layout in options.layouts:
            for row in rows(weights, layout, options):
                print(row, flush=True)


if __name__ == "__main__":
    main()

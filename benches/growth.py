"""Granite with long contexts, many streams, a cached prefix, and none: python -m benches.growth"""

import argparse
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.harness import GRANITE, Cluster, Node, Process, serve

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS, Comparison, Workload, alternate, arrivals, passage, speed

MEGABYTE = 1e6
IDLE_SECONDS = 30
DECODED_TOKENS = 32


def peak_megabytes(node: Node) -> float:
    return node.memory_bytes("VmHWM") / MEGABYTE


@contextmanager
def bystander(node: Node) -> Iterator[list[float]]:
    """Sends short requests in turn. Yields their waits for each token, the first included."""
    waits: list[float] = []
    is_over = False

    def ask() -> None:
        while not is_over:
            waits.extend(
                b - a for a, b in itertools.pairwise(arrivals(node, passage(8), 16, logprobs=0))
            )

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield waits
        finally:
            is_over = True
        asking.result()


def contexts(lengths: list[int]) -> None:
    print(
        "| Context | Prefill, s | Longest wait of others, s | Then ms per token | Memory grew, MB |"
    )
    for tokens in lengths:
        with serve(GRANITE, "--draft-tokens=0") as node:
            before, prompt = peak_megabytes(node.ready()), passage(tokens)
            with bystander(node) as waits:
                sent, answered, *_ = arrivals(node, prompt, 1)
            _, first, *_, last = arrivals(node, prompt, DECODED_TOKENS + 1, logprobs=0)
            token_ms = 1e3 * (last - first) / DECODED_TOKENS
            cells = f"{answered - sent:.1f} | {max(waits):.2f} | {token_ms:.1f}"
            print(f"| {tokens:,} | {cells} | {peak_megabytes(node) - before:.0f} |", flush=True)


def streams(counts: list[int]) -> None:
    print("| Streams | Tokens/s | Memory grew, MB |")
    for count in counts:
        with serve(GRANITE, *NO_CACHE_OR_DRAFTS, "--max-running", count) as node:
            before, rate = peak_megabytes(node.ready()), speed(node, Workload("", 4, 60, count))
            print(f"| {count} | {rate:.0f} | {peak_megabytes(node) - before:.0f} |", flush=True)


def prefix(node: Node) -> None:
    prompts: list[list[int]] = []

    def wait(is_new: bool) -> float:
        if is_new:
            prompts.append([len(prompts), *passage(1999)])
        sent, answered, *_ = arrivals(node, prompts[-1] + passage(8), 1)
        return 1e3 * (answered - sent)

    found = alternate({"new": lambda: wait(True), "again": lambda: wait(False)}, 3)
    print(f"| First token, ms: new, again | {Comparison(found['new'], found['again'])} |")


def processor_seconds(process: Process) -> float:
    threads = Path(f"/proc/{process.process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def cluster() -> None:
    with Cluster() as cluster:
        etcd, track = cluster.etcd(), cluster.node("track")
        router, experts = granite.start(cluster, 2, 2)
        prefix(router)
        time.sleep(5)
        processes = [etcd, router, track, *experts]
        before = [processor_seconds(process) for process in processes]
        time.sleep(IDLE_SECONDS)
        shares = [
            (processor_seconds(p) - b) / IDLE_SECONDS
            for p, b in zip(processes, before, strict=True)
        ]
        print(f"Idle: {sum(shares):.2%} of a core, of which etcd takes {shares[0]:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[3000, 32000])
    parser.add_argument("--streams", type=int, nargs="*", default=[16, 160])
    options = parser.parse_args()
    cluster()
    streams(options.streams)
    contexts(options.contexts)


if __name__ == "__main__":
    main()

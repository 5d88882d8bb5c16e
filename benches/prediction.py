"""`trackyard plan` beside a measured cluster of Granite: python -m benches.prediction

The hardware's figures come from `doctor` and from a tiny model's dispatches, never from the
cluster that is predicted.
"""

import argparse
import json
import statistics
from typing import Any

from tests.harness import GRANITE, ROOT, TINY, Cluster, Node, run, serve

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS

CONFIG = ROOT / "benches/configs/granite.json"
STREAMS, DECODE_TOKENS, PROMPT_TOKENS = 16, 32, 512


def output_of(*arguments: object) -> Any:
    result = run(*arguments, "--json")
    result.check_returncode()
    return json.loads(result.stdout)


def hardware() -> dict[str, float]:
    """Measures the speeds of one thread, and of QUIC on loopback."""
    report = output_of("doctor", "--only=speed", "--config", CONFIG, "--threads=1")
    few, many = (speed for speed in report["speeds"] if speed["name"] == "experts q8")
    with Cluster() as cluster:
        cluster.etcd()
        router, track = (
            cluster.router(TINY),
            cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1"),
        )
        expert = granite.start_expert(cluster)

        def network(prompt: object, max_tokens: int) -> tuple[float, float, float]:
            """Returns the network seconds, calls and bytes of one request's dispatches."""
            names = ["seconds_sum", "seconds_count", "sent_bytes_total", "received_bytes_total"]

            def read() -> list[float]:
                busy = expert.metric("expert_busy_seconds_total")
                return [busy, *(track.metric(f"dispatch_{name}") for name in names)]

            before = read()
            granite.complete(router, prompt, max_tokens)
            busy, seconds, calls, *sizes = (b - a for a, b in zip(before, read(), strict=True))
            return seconds - busy, calls, sum(sizes)

        router.ready()
        (seconds, calls, _), large = network([1], 1000), network([[1] * 512] * 32, 1)
    return {
        "bandwidth": few["bytes"] / few["seconds"] / 1e9,
        "gops": many["operations"] / many["seconds"] / 1e9,
        "round-trip": 1e6 * seconds / calls,
        "link": 8 * large[2] / (large[0] - large[1] * seconds / calls) / 1e9,
    }


def measure(node: Node, text: list[int], rounds: int) -> list[float]:
    def speeds() -> list[float]:
        return [
            DECODE_TOKENS / granite.complete(node, text[:1], DECODE_TOKENS),
            STREAMS
            * DECODE_TOKENS
            / granite.complete(node, [[t] for t in text[:STREAMS]], DECODE_TOKENS),
            PROMPT_TOKENS / granite.complete(node, (text * PROMPT_TOKENS)[:PROMPT_TOKENS], 1),
        ]

    return [
        statistics.median(runs) for runs in zip(*(speeds() for _ in range(rounds)), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    text = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
    figures = [f"--{name}={value:.3g}" for name, value in hardware().items()]
    print(*figures)
    print("| Expert nodes | Replicas | Workload | Predicted | Measured | Error |")
    print("| --- | --- | --- | --- | --- | --- |")
    for nodes, replicas in [(0, 1), (1, 1), (2, 1), (2, 2)]:
        shape = [f"--nodes={max(nodes, 1)}", f"--replicas={replicas}", "--memory=2GB"]
        workload = [f"--streams={STREAMS}", f"--context={DECODE_TOKENS // 2}"]
        plan = output_of("plan", "--model", CONFIG, *figures, *shape, *workload)
        with Cluster() as cluster:
            if nodes:
                cluster.etcd()
                cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1")
                node, _ = granite.start(cluster, nodes, replicas, "--rebalance=0")
            else:
                node = cluster.enter_context(
                    serve(GRANITE, *NO_CACHE_OR_DRAFTS, "--threads=1")
                ).ready()
            measured = measure(node, text, rounds)
        for row, speed in zip(plan["predictions"], measured, strict=True):
            predicted = row["tokens_per_second" if nodes else "one_machine_tokens_per_second"]
            cells = (
                f"{row['workload']} | {predicted:.1f} | {speed:.1f} | {predicted / speed - 1:+.0%}"
            )
            print(f"| {nodes} | {replicas} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""Granite with a pod's UDP buffers and MTU, beside a tuned host's: python -m benches.pods

It needs root, for the network namespaces.
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from tests.harness import GRANITE, ROOT, Cluster, Node, wait_until_settled
from tests.network import Network

from . import granite

PROMPT_TOKENS, DECODE_TOKENS = 512, 64
SETTINGS = [("4MiB", 9000), ("208KiB", 1450)]


def start(
    stack: ExitStack, bridge: Network, buffer: str, mtu: int, count: int
) -> tuple[Node, Node]:
    """Returns the router and the track."""
    cluster, flags = (
        stack.enter_context(Cluster(bridge.address)),
        ["--threads=1", f"--udp-buffer={buffer}"],
    )
    cluster.etcd()
    track, *experts = (
        bridge.host(mtu).node(cluster, r, *flags) for r in ["track"] + ["expert"] * count
    )
    router = cluster.router(GRANITE, "--replicas=1", "--rebalance=0")
    wait_until_settled(router, experts, 1)
    return router, track


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--nodes", type=int, default=2)
    options = parser.parse_args()
    text = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
    work = {
        "prefill": ((text * PROMPT_TOKENS)[:PROMPT_TOKENS], 1, PROMPT_TOKENS),
        "decode": (text[:1], DECODE_TOKENS, DECODE_TOKENS),
    }
    with Network() as bridge, ExitStack() as stack:
        routers, tracks = zip(
            *(start(stack, bridge, *s, options.nodes) for s in SETTINGS), strict=True
        )
        for name, (prompt, max_tokens, tokens) in work.items():
            rounds = [
                [tokens / granite.complete(router, prompt, max_tokens) for router in routers]
                for _ in range(options.rounds)
            ]
            tuned, pod = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
            ratios = sorted(pod / tuned for tuned, pod in rounds)
            spread = f"{statistics.median(ratios):.2f} | {ratios[0]:.2f}–{ratios[-1]:.2f}"
            print(f"| {name} | {tuned:.1f} | {pod:.1f} | {spread} |")
        for setting, track in zip(SETTINGS, tracks, strict=True):
            names = [
                "link_sent_packets_total",
                "link_lost_packets_total",
                "udp_dropped_packets_total",
            ]
            print(
                setting, {name: track.metric(name) for name in [*names, "dispatch_retries_total"]}
            )


if __name__ == "__main__":
    main()

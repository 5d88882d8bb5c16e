"""Granite with a pod's UDP buffers and MTU, beside a tuned host's: python -m benches.pods

It needs root, for the network namespaces.
"""

import argparse
from contextlib import ExitStack
from functools import partial

from tests.harness import GRANITE, Cluster, Node, wait_until_settled
from tests.network import Network

from . import granite
from .workloads import DECODE, NO_CACHE_OR_DRAFTS, PREFILL, STREAMS, Comparison, alternate, speed

SETTINGS = [("4MiB", 9000), ("208KiB", 1450)]


def start(stack: ExitStack, bridge: Network, buffer: str, mtu: int) -> tuple[Node, Node]:
    """Returns the router and the track."""
    cluster, flag = stack.enter_context(Cluster(bridge.address)), f"--udp-buffer={buffer}"
    cluster.etcd()
    track = bridge.host(mtu).node(cluster, "track", flag, *NO_CACHE_OR_DRAFTS)
    experts = [
        bridge.host(mtu).node(cluster, "expert", flag, under=half)
        for half in granite.halves_of_the_cores()
    ]
    router = cluster.router(GRANITE, "--replicas=2")
    wait_until_settled(router, experts, 2)
    return router, track


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with Network() as bridge, ExitStack() as stack:
        (tuned, pod), tracks = zip(*(start(stack, bridge, *s) for s in SETTINGS), strict=True)
        for workload in [DECODE, PREFILL, STREAMS]:
            runs = {"pod": partial(speed, pod, workload), "tuned": partial(speed, tuned, workload)}
            print(f"| {workload.name} | {Comparison(*alternate(runs, options.rounds).values())} |")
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

"""What the benchmarks of a cluster share: Granite, its streams, and nodes with one thread."""

import json
import os
import sys
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tests.harness import (
    GRANITE,
    ROOT,
    Cluster,
    Node,
    Process,
    free_port,
    request,
    serve,
    wait_until_settled,
)
from tests.streams import Body, undisturbed

from .workloads import NO_CACHE_OR_DRAFTS

PROMPTS = ["The history of rail", "def parse(line):", "从前有一座山", "Dear Anna,", "A recipe for"]


def cases(max_tokens: int) -> list[tuple[Body, list[Any]]]:
    """Greedy and sampled requests, with what one process without faults answers."""
    bodies = [
        {"prompt": prompt, "max_tokens": max_tokens + 7 * seed, "seed": seed}
        | {"temperature": 0.8 * (seed > 0), "frequency_penalty": 0.2}
        for seed, prompt in enumerate(PROMPTS)
    ]
    with serve(GRANITE) as node:
        return undisturbed(node.ready(), bodies)


def start_expert(cluster: Cluster) -> Node:
    return cluster.node("expert", "--threads=1")


def start(cluster: Cluster, experts: int, replicas: int, *flags: object) -> tuple[Node, list[Node]]:
    """Returns the router and the expert nodes. The caller starts etcd and the tracks."""
    nodes = [start_expert(cluster) for _ in range(experts)]
    for node in nodes:
        node.wait_for_log("waiting for a router")
    router = cluster.router(GRANITE, "--replicas", replicas, *flags)
    wait_until_settled(router, nodes, replicas)
    return router, nodes


def halves_of_the_cores() -> list[list[str]]:
    """Returns commands that pin two nodes to separate cores, as if they were on two hosts."""
    cores = sorted(os.sched_getaffinity(0))
    halves = [cores[: len(cores) // 2], cores[len(cores) // 2 :]]
    return [["taskset", "-c", ",".join(map(str, half))] for half in halves]


def behind_delay(cluster: Cluster, milliseconds: float) -> list[str]:
    """The flags of a node that others reach through a relay, with that delay each way."""
    port, advertised = free_port(), free_port()
    cluster.enter_context(
        Process(sys.executable, ROOT / "benches/delay.py", advertised, port, milliseconds)
    )
    return [f"--listen=127.0.0.1:{port}", f"--advertise=127.0.0.1:{advertised}"]


def on_shared_cores(
    cluster: Cluster,
    weights: str,
    *flags: object,
    track: Sequence[str] | None = NO_CACHE_OR_DRAFTS,
    added_ms: float = 0,
) -> Node:
    """Starts a track with all cores and two expert nodes with half each. Returns the router.

    `track` has the track's own flags, or is `None` if the caller starts the track.
    """
    cluster.etcd()
    if track is not None:
        cluster.node("track", *track, *flags)
    experts = []
    for half in halves_of_the_cores():
        addresses = behind_delay(cluster, added_ms / 2) if added_ms else []
        experts.append(cluster.node("expert", *flags, *addresses, under=half))
    router = cluster.router(GRANITE, "--weights", weights, "--replicas=2")
    wait_until_settled(router, experts, 2)
    return router


def complete(node: Node, prompts: object, max_tokens: int) -> float:
    """Returns the seconds that a completion takes, with nothing cached."""
    body = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True}
    body["cache_salt"] = uuid.uuid4().hex
    began = time.perf_counter()
    status, reply = request(f"{node.url}/v1/completions", json.dumps(body).encode())
    assert status == 200, reply
    return time.perf_counter() - began

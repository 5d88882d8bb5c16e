"""What the benchmarks of a cluster share: Granite, its streams, and nodes with one thread."""

import json
import time
from typing import Any

from tests.harness import GRANITE, Cluster, Node, request, serve, wait_until_settled
from tests.streams import Body, undisturbed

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


def complete(node: Node, prompts: object, max_tokens: int) -> float:
    """Returns the seconds that it took."""
    body = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True}
    began = time.perf_counter()
    status, reply = request(f"{node.url}/v1/completions", json.dumps(body).encode())
    assert status == 200, reply
    return time.perf_counter() - began

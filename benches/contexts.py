"""Granite's long context through a kill, a drain, a busy track and a restart.

Run it as `python -m benches.contexts`. Each answer is compared with that of an undisturbed `serve`.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from tests.harness import GRANITE, Cluster, Node, serve
from tests.streams import Body, Stream

from . import granite
from .workloads import Comparison, alternate, arrivals, passage

ANSWER_TOKENS = 300
TOKENS_BEFORE_THE_FAULT = 20
COPIED_TOKENS, DECODED_TOKENS = 1024, 96


@dataclass
class Answer:
    body: Body
    chunks: list[Any]
    first_token_seconds: float


def ask(node: Node, body: Body) -> Answer:
    sent, stream = time.monotonic(), Stream().read(node.url, body)
    return Answer(body, stream.chunks, stream.times[0] - sent)


def restart(prompt: list[int], flags: list[str]) -> list[Answer]:
    """Returns the answers to three further turns."""
    turns = [
        {"prompt": prompt + passage(30), "max_tokens": tokens, "seed": seed}
        for seed, tokens in enumerate([ANSWER_TOKENS, ANSWER_TOKENS, 8])
    ]
    with TemporaryDirectory() as folder:
        with serve(GRANITE, "--prefix-dir", folder, *flags) as node:
            sent, answered, *_ = arrivals(node.ready(), prompt, 1)
            print(f"Cold, the first token takes {answered - sent:.1f} s.", flush=True)
            node.stop()
        with serve(GRANITE, "--prefix-dir", folder, *flags) as node:
            answers = [ask(node.ready(), body) for body in turns]
    print(f"After a restart, it takes {answers[0].first_token_seconds:.2f} s.", flush=True)
    return answers


class Tracks:
    """A cluster with one expert node. Its tracks have one place each, and so are easily busy."""

    def __init__(self, cluster: Cluster, flags: list[str]) -> None:
        self.cluster, self.flags = cluster, [*flags, "--max-running=1", "--max-waiting=0"]
        cluster.etcd(), cluster.node("expert")
        self.router = cluster.router(GRANITE, "--replicas=1")

    def add(self, count: int, *flags: str) -> Node:
        track = self.cluster.node("track", *self.flags, *flags).ready()
        self.router.ready().wait(lambda: self.router.metric("tracks") == count, "a new track")
        return track

    def disturb(self, answer: Answer, tracks: list[Node], fault: Callable[[Node], None]) -> Node:
        """Ends the track that runs the answer, and returns the other."""
        stream = Stream()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(stream.read, self.router.url, answer.body)
            self.router.wait(lambda: len(stream.times) > TOKENS_BEFORE_THE_FAULT, "tokens", 3600)
            # The other track may be running one of the router's short probes.
            other, own = sorted(tracks, key=lambda track: track.metric("kv_pages_used"))
            before, began = other.metric("recomputed_tokens_total"), time.monotonic()
            fault(own)
            seconds = time.monotonic() - began
            assert reading.result().chunks == answer.chunks
        gap = max(b - a for a, b in itertools.pairwise(stream.times))
        again = other.metric("recomputed_tokens_total") - before
        print(f"{fault.__name__}: gone after {seconds:.1f} s, longest gap {gap:.2f} s,", end=" ")
        print(f"{again:.0f} tokens computed again", flush=True)
        return other


def move(prompt: list[int], answers: list[Answer], flags: list[str]) -> None:
    with Cluster() as cluster:
        tracks = Tracks(cluster, flags)
        both = [tracks.add(1), tracks.add(2)]
        sent, answered, *_ = arrivals(tracks.router, prompt, 1)
        print(f"Cold, the cluster's first token takes {answered - sent:.1f} s.", flush=True)
        left = tracks.disturb(answers[0], both, Node.kill)
        # This track is new, so the drain has to copy the whole context.
        busy = tracks.disturb(answers[1], [left, tracks.add(2)], Node.stop)
        create = tracks.router.client().completions.create
        options: Any = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}}
        with create(model="m", prompt="a", stream=True, **options) as blocker:
            next(blocker)
            other = tracks.add(2)
            found = ask(tracks.router, answers[2].body)
            assert found.chunks == answers[2].chunks and busy.metric("sequences_running") == 1
        fetched = other.metric("fetched_tokens_total")
        print(f"Beside a busy track: {found.first_token_seconds:.2f} s, {fetched:.0f} fetched")
        assert tracks.router.metric("resumptions_total") == 2


def speeds(router: Node, decodes: list[float]) -> float:
    """Returns the speed of a prefill, and appends that of the decoding after it."""
    # A random prompt has no prefix in any cache.
    prompt = random.choices(range(1000, 40_000), k=COPIED_TOKENS)
    sent, first, *_, last = arrivals(router, prompt, DECODED_TOKENS + 1, logprobs=0)
    decodes.append(DECODED_TOKENS / (last - first))
    return COPIED_TOKENS / (first - sent)


def cost(rounds: int, flags: list[str]) -> None:
    """Both tracks share the cores, so the work of taking a copy counts too."""
    with Cluster() as copying, Cluster() as plain:
        routers = {}
        for sharing, cluster in [("ahead", copying), ("never", plain)]:
            cluster.etcd()
            for _ in range(2):
                cluster.node("track", f"--share-prefixes={sharing}", *flags)
            routers[sharing], _ = granite.start(cluster, 1, 1)
        decodes: dict[str, list[float]] = {sharing: [] for sharing in routers}
        runs = {k: partial(speeds, router, decodes[k]) for k, router in routers.items()}
        for name, found in [("Prefill", alternate(runs, rounds)), ("Decode", decodes)]:
            print(f"| {name}: with copies, without | {Comparison(*found.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_000, help="0 measures only the cost")
    parser.add_argument("--rounds", type=int, default=7, help="of the cost of copies")
    parser.add_argument("--kv-format", default="f16")
    options = parser.parse_args()
    flags = ["--draft-tokens=0", f"--kv-format={options.kv_format}"]
    if options.tokens:
        prompt = passage(options.tokens)
        move(prompt, restart(prompt, flags), flags)
    if options.rounds:
        cost(options.rounds, flags)


if __name__ == "__main__":
    main()

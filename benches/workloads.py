"""The workloads that benchmarks time, through HTTP and with a request for each stream."""

import json
import os
import random
import statistics
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.harness import ROOT, Node

TEXT: list[int] = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
THREADS = len(os.sched_getaffinity(0))
# Every vocabulary here has at least so many tokens.
VOCABULARY = 49_000
# With these flags every token is computed, and only once.
NO_CACHE_OR_DRAFTS = ["--prefix-cache=0", "--draft-tokens=0"]


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_tokens: int
    # A workload without decoded tokens times its prefill.
    decoded_tokens: int
    streams: int = 1


DECODE = Workload("decode, one stream", 1, 128)
PREFILL = Workload("prefill, 512 tokens", 512, 0)
LONG_PREFILL = Workload("prefill, 4,096 tokens", 4096, 0)
STREAMS = Workload("decode, 16 streams", 4, 48, streams=16)


def passages(count: int, tokens: int) -> list[list[int]]:
    """Returns prose from different random places of `TEXT`, wrapping around at its end."""
    starts = random.sample(range(len(TEXT)), count)
    return [[TEXT[(start + index) % len(TEXT)] for index in range(tokens)] for start in starts]


def passage(tokens: int) -> list[int]:
    return passages(1, tokens)[0]


def arrivals(node: Node, prompt: object, max_tokens: int, **options: object) -> list[float]:
    """Returns the times of the request and of each chunk of its answer."""
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "stream": True,
    } | options
    url, times = f"{node.url}/v1/completions", [time.perf_counter()]
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=3600) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                assert not line.startswith(b'data: {"error"'), line
    return times


def speed(node: Node, workload: Workload) -> float:
    """Returns tokens per second, from the first request to the last token."""
    prompts, tokens = passages(workload.streams, workload.prompt_tokens), workload.decoded_tokens
    with ThreadPoolExecutor(workload.streams) as pool:
        times = list(pool.map(lambda p: arrivals(node, p, max(1, tokens)), prompts))
    seconds = max(each[-1] for each in times) - min(each[0] for each in times)
    return workload.streams * (tokens or workload.prompt_tokens) / seconds


def alternate(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Calls the runs in turn in each round, since a shared machine's speed drifts."""
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    return {name: [result[name] for result in results] for name in runs}


@dataclass
class Comparison:
    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def ratios(self) -> list[float]:
        return sorted(a / b for a, b in zip(self.ours, self.theirs, strict=True))

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def __str__(self) -> str:
        """Cells of a table: both medians, the median ratio and its range."""
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        spread = f"{self.ratios[0]:.2f}–{self.ratios[-1]:.2f}"
        return f"{ours:.1f} | {theirs:.1f} | {self.ratio:.2f} | {spread}"


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"

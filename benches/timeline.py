"""Four streams of Granite through faults, scaling and rebalancing: python -m benches.timeline

Needs matplotlib beside the tests' packages.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib.pyplot as plt

from tests.harness import ROOT, Cluster, Node, wait_until_settled
from tests.streams import Streams

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS

REPLICAS = 2
CALM_SECONDS = 4
BIN_SECONDS = 2


@dataclass
class Timeline:
    router: Node
    streams: Streams
    # Each phase has its name, its start and end, and the copies of shards that were made in it.
    phases: list[tuple[str, float, float, float]] = field(default_factory=list)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began, before = time.monotonic(), self.router.metric("copies_ordered_total")
        yield
        time.sleep(CALM_SECONDS)
        copies = self.router.metric("copies_ordered_total") - before
        self.phases.append((name, began, time.monotonic(), copies))

    def gaps(self) -> list[tuple[float, float]]:
        """Returns when each token came, and how long after its stream's previous one."""
        pairs = (p for stream in self.streams.streams for p in itertools.pairwise(stream.times))
        return sorted((after, after - before) for before, after in pairs)

    def print(self) -> None:
        print("| Phase | Seconds | Copies made | Tokens/s | Median gap, ms | Longest gap, ms |")
        print("| --- | --- | --- | --- | --- | --- |")
        for name, began, ended, copies in self.phases:
            gaps = sorted(1000 * gap for at, gap in self.gaps() if began <= at < ended)
            figures = [ended - began, copies, len(gaps) / (ended - began), gaps[len(gaps) // 2]]
            print(f"| {name} |", " | ".join(f"{x:.0f}" for x in [*figures, gaps[-1]]), "|")

    def plot(self, path: Path) -> None:
        zero, end = self.phases[0][1], self.phases[-1][2]
        times, gaps = zip(*((at - zero, 1000 * gap) for at, gap in self.gaps()), strict=True)
        figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 5), layout="constrained")
        bins = range(0, int(end - zero), BIN_SECONDS)
        top.hist(times, bins, weights=[1 / BIN_SECONDS] * len(times), color="#b8c4d0")
        top.set(ylabel="tokens/s", xlim=(0, bins[-1]))
        bottom.semilogy(times, gaps, ".", markersize=2, color="#33475b")
        bottom.axhline(250, color="grey", linestyle=":")
        bottom.set(ylabel="ms between tokens", xlabel="seconds")
        for name, began, *_ in self.phases:
            for panel in [top, bottom]:
                panel.axvline(began - zero, color="#c2452d", linewidth=0.8)
            top.text(began - zero + 0.5, 1, name, rotation=90, fontsize=8, va="bottom")
        figure.savefig(path, dpi=100)


def disturb(cluster: Cluster, timeline: Timeline, track: Node, experts: list[Node]) -> float:
    """Returns the seconds from the loss of the track to the first resumption."""
    router = timeline.router
    with timeline.phase("rebalancing"):
        time.sleep(40)
    for _ in range(3):
        with timeline.phase("kill -9 an expert node"):
            experts.pop(0).kill()
        with timeline.phase("replace it"):
            experts.append(granite.start_expert(cluster))
            wait_until_settled(router, experts, REPLICAS)
    with timeline.phase("SIGSTOP, SIGCONT"), experts[0].frozen():
        time.sleep(3)
    with timeline.phase("scale from 3 to 5"):
        experts += [granite.start_expert(cluster) for _ in range(2)]
        wait_until_settled(router, experts, REPLICAS)
    with timeline.phase("scale from 5 to 3"):
        for node in [experts.pop(0), experts.pop(0)]:
            node.stop()
        wait_until_settled(router, experts, REPLICAS)
    with timeline.phase("add a track"):
        cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1").ready()
    with timeline.phase("kill -9 the first track"):
        began = time.monotonic()
        track.kill()
        router.wait(lambda: router.metric("resumptions_total"), "a resumption")
        seconds = time.monotonic() - began
        time.sleep(8)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/timeline.png")
    options = parser.parse_args()
    cases = granite.cases(max_tokens=150)
    with Cluster() as cluster:
        cluster.etcd()
        track = cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1")
        router, experts = granite.start(cluster, 3, REPLICAS)
        with Streams(router.url, cases) as streams:
            timeline = Timeline(router, streams)
            seconds = disturb(cluster, timeline, track, experts)
    timeline.print()
    print(f"{len(streams.streams)} streams, all bit-identical to an undisturbed run")
    print(f"the first resumption began {seconds:.2f} s after the track was killed")
    timeline.plot(options.plot)


if __name__ == "__main__":
    main()

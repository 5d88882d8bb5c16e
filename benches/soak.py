"""Streams of Granite with a fault every 30 s, for an hour: python -m benches.soak

One router, one track and one expert node are never killed, so that their memory can be followed.
"""

import argparse
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable

from tests.harness import GRANITE, Cluster, Node, wait_until_settled
from tests.streams import Streams

from . import granite

PERIOD_SECONDS = 30
REPLICAS = 2
MEGABYTE = 1e6


class Soak:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.random = cluster, random.Random(seed)
        self.etcd, self.data = cluster.etcd(), "etcd"
        self.tracks = [self.start_track(), self.start_track()]
        self.other_router, self.experts = granite.start(cluster, 3, REPLICAS)
        self.router = self.start_router().ready()

    def start_track(self) -> Node:
        return self.cluster.node("track", "--threads=1", "--drain-limit=5")

    def start_router(self) -> Node:
        return self.cluster.router(GRANITE, "--replicas", REPLICAS)

    def mortal_expert(self) -> Node:
        return self.experts.pop(self.random.randrange(1, len(self.experts)))

    def kill_an_expert_node(self) -> None:
        self.mortal_expert().kill()
        time.sleep(self.random.uniform(0, 10))
        self.experts.append(granite.start_expert(self.cluster))

    def scale(self) -> None:
        if len(self.experts) > 3:
            self.mortal_expert().stop()
        else:
            self.experts.append(granite.start_expert(self.cluster))

    def freeze_an_expert_node(self) -> None:
        with self.random.choice(self.experts).frozen():
            time.sleep(self.random.uniform(0.1, 12))

    def kill_a_track(self) -> None:
        self.tracks.pop().kill()
        self.tracks.append(self.start_track())

    def stop_a_track(self) -> None:
        self.tracks.pop().stop()
        self.tracks.append(self.start_track())

    def freeze_a_track(self) -> None:
        with self.random.choice(self.tracks).frozen():
            time.sleep(self.random.uniform(0.1, 8))

    def kill_the_other_router(self) -> None:
        self.other_router.kill()
        self.other_router = self.start_router()

    def restart_etcd(self) -> None:
        self.etcd.kill()
        time.sleep(self.random.uniform(0, 10))
        self.etcd = self.cluster.etcd(self.data)

    def lose_the_data_of_etcd(self) -> None:
        self.data += "+"
        self.restart_etcd()

    def faults(self) -> list[Callable[[], None]]:
        experts = [self.kill_an_expert_node, self.scale, self.freeze_an_expert_node]
        tracks = [self.kill_a_track, self.stop_a_track, self.freeze_a_track]
        others = [self.kill_the_other_router, self.restart_etcd, self.lose_the_data_of_etcd]
        return 2 * experts + tracks + others

    def megabytes(self) -> dict[str, float]:
        expert = self.experts[0]
        resident = {
            "router": self.router.resident_bytes(),
            "track": self.tracks[0].resident_bytes(),
        }
        beyond = expert.resident_bytes() - expert.metric("shard_bytes")
        sizes = {**resident, "expert node, less its shards": beyond}
        return {name: size / MEGABYTE for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases, done, samples = granite.cases(max_tokens=60), Counter[str](), []
    with Cluster() as cluster:
        soak, began = Soak(cluster, options.seed), time.monotonic()
        with Streams(soak.router.url, cases) as streams:
            while time.monotonic() < began + 60 * options.minutes:
                fault = soak.random.choice(soak.faults())
                done[fault.__name__.replace("_", " ")] += 1
                fault()
                wait_until_settled(soak.router, soak.experts, REPLICAS)
                time.sleep(max(0, began + PERIOD_SECONDS * done.total() - time.monotonic()))
                samples.append(soak.megabytes())
                sizes = [round(size) for size in samples[-1].values()]
                print(done.total(), fault.__name__, sizes, streams.errors, flush=True)
                assert not streams.errors
        resumptions = soak.router.metric("resumptions_total")
    tokens = sum(len(stream.times) for stream in streams.streams)
    print(f"{done.total()} faults: {dict(done)}")
    print(f"{len(streams.streams)} streams of {tokens} tokens, {resumptions:.0f} resumptions")
    quarter = len(samples) // 4
    for name in samples[0]:
        sizes = [round(sample[name]) for sample in samples]
        medians = [statistics.median(sizes[i * quarter :][:quarter]) for i in range(4)]
        print(f"median MB of the {name}, by quarter: {medians}")


if __name__ == "__main__":
    main()

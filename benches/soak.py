"""Streams of Granite with a fault every 30 s, for an hour: python -m benches.soak

The nodes are unequal in memory. With `--replicas 1` their source is a slow hub on loopback, so that
a lost node takes longer to replace than any wait allows without progress. One router, one track and
one expert node are never killed, so that their memory can be followed.
"""

import argparse
import itertools
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.harness import GRANITE, Cluster, Node, serve, wait_until_settled
from tests.hub import REPOSITORY, Hub
from tests.slowing import hung, throttled
from tests.stalling import Stalling
from tests.streams import Stream, Streams, undisturbed

from . import granite
from .workloads import passage

PERIOD_SECONDS = 30
MEGABYTE = 1e6
EXPERT_MEMORIES = ["700MiB", "1GiB", "2GiB"]
# The smallest KV cache holds 160 tokens, and so hardly two streams.
KV_CACHES = ["8MiB", "32MiB", "1GiB"]
LONG_TOKENS = 2000
SLOW_BYTES_PER_SECOND = 5e6
UNREAD = {"prompt": "A", "n": 2, "logprobs": 20, "max_tokens": 60, "stream": True}


class Soak:
    def __init__(self, cluster: Cluster, seed: int, replicas: int) -> None:
        self.cluster, self.random, self.replicas = cluster, random.Random(seed), replicas
        with serve(GRANITE) as node:
            body = {"prompt": passage(LONG_TOKENS), "max_tokens": 120, "seed": seed}
            [self.long_case] = undisturbed(node.ready(), [body])
        self.etcd, self.data = cluster.etcd(), "etcd"
        self.hub = (
            cluster.enter_context(Hub(Path(snapshot_download(GRANITE)))) if replicas == 1 else None
        )
        self.disk_numbers = itertools.count()
        self.disks: dict[Node, Path] = {}
        self.tracks = [self.start_track("1GiB"), self.start_track()]
        self.experts = [self.start_expert("2GiB"), self.start_expert(), self.start_expert()]
        for node in self.experts:
            node.wait_for_log("waiting for a router")
        self.other_router = self.start_router().ready()
        self.router = self.start_router().ready()
        self.settle()
        if self.hub:
            self.hub.bytes_per_second = SLOW_BYTES_PER_SECOND

    def environment(self, disk: Path) -> dict[str, str]:
        homes = {"HF_HUB_CACHE": str(disk / "hub"), "XDG_CACHE_HOME": str(disk / "cache")}
        return {"HF_ENDPOINT": self.hub.url, "HF_TOKEN": "", **homes} if self.hub else {}

    def start_track(self, kv_cache: str | None = None) -> Node:
        size = kv_cache or self.random.choice(KV_CACHES)
        flags = ("--threads=1", "--drain-limit=5", f"--kv-cache={size}")
        return self.cluster.node("track", *flags, env=self.environment(self.cluster.folder))

    def start_expert(self, memory: str | None = None) -> Node:
        """Starts an expert node on an empty disk of its own."""
        flags = ("--threads=1", f"--memory={memory or self.random.choice(EXPERT_MEMORIES)}")
        disk = self.cluster.folder / f"disk-{next(self.disk_numbers)}"
        node = self.cluster.node("expert", *flags, env=self.environment(disk))
        self.disks[node] = disk
        return node

    def start_router(self) -> Node:
        model, env = REPOSITORY if self.hub else GRANITE, self.environment(self.cluster.folder)
        return self.cluster.router(model, "--replicas", self.replicas, env=env)

    def settle(self) -> None:
        wait_until_settled(self.router, self.experts, self.replicas)
        for node in self.disks.keys() - set(self.experts):
            shutil.rmtree(self.disks.pop(node), ignore_errors=True)

    def take_expendable_expert(self) -> Node:
        return self.experts.pop(self.random.randrange(1, len(self.experts)))

    def kill_an_expert_node(self) -> None:
        self.take_expendable_expert().kill()
        time.sleep(self.random.uniform(0, 10))
        self.experts.append(self.start_expert())

    def scale(self) -> None:
        if len(self.experts) > 3:
            self.take_expendable_expert().stop()
        else:
            self.experts.append(self.start_expert())

    def freeze_an_expert_node(self) -> None:
        with self.random.choice(self.experts).frozen():
            time.sleep(self.random.uniform(0.1, 12))

    def throttle_an_expert_node(self) -> None:
        with throttled(self.random.choice(self.experts), 3, 30):
            time.sleep(15)

    def throttle_a_track(self) -> None:
        with throttled(self.random.choice(self.tracks), 4, 200):
            time.sleep(15)

    def hang_an_engine(self) -> None:
        with hung(self.random.choice(self.tracks).ready(), "track"):
            time.sleep(15)

    def stall_clients(self) -> None:
        with Stalling(self.router.url) as clients:
            clients.never_read(UNREAD, 2)
            clients.partial_bodies(1000)
            clients.partial_headers(500)
            paused = clients.post("/v1/completions", UNREAD)
            time.sleep(15)
            status, answer = paused.finish()
            assert status == 200 and answer.endswith(b"data: [DONE]\n\n")

    def kill_a_track(self) -> None:
        self.tracks.pop().kill()
        self.tracks.append(self.start_track())

    def stop_a_track(self) -> None:
        self.tracks.pop().stop()
        self.tracks.append(self.start_track())

    def under_a_long_context(self, fault: Callable[[Node], None]) -> None:
        """Ends a track while it runs a long context, which the lasting track then takes over."""
        (body, expected), stream = self.long_case, Stream()
        self.tracks.pop().stop()
        self.tracks.append(track := self.start_track("1GiB").ready())
        self.router.wait(lambda: self.router.metric("tracks") == 2, "the new track")
        with ThreadPoolExecutor(1) as pool:
            # The stream starts on the new track, since the other does not answer meanwhile.
            with self.tracks[0].frozen():
                self.router.wait(lambda: self.router.metric("tracks") == 1, "one track was left")
                reading = pool.submit(stream.read, self.router.url, body)
                track.wait(lambda: track.metric("kv_pages_used") > LONG_TOKENS / 16, "its start")
            track.wait(lambda: len(stream.times) > 20 or reading.done(), "its tokens", 300)
            fault(self.tracks.pop())
            self.tracks.append(self.start_track())
            assert reading.result().chunks == expected

    def kill_a_track_under_a_long_context(self) -> None:
        self.under_a_long_context(Node.kill)

    def stop_a_track_under_a_long_context(self) -> None:
        self.under_a_long_context(Node.stop)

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
        tracks += [self.kill_a_track_under_a_long_context, self.stop_a_track_under_a_long_context]
        others = [self.kill_the_other_router, self.restart_etcd, self.lose_the_data_of_etcd]
        slowness = [self.throttle_an_expert_node, self.throttle_a_track, self.hang_an_engine]
        return 2 * [*experts, self.stall_clients] + tracks + others + slowness

    def megabytes(self) -> dict[str, float]:
        expert = self.experts[0]
        resident = {
            "router": self.router.memory_bytes(),
            "track": self.tracks[0].memory_bytes(),
        }
        beyond = expert.memory_bytes() - expert.metric("shard_bytes")
        sizes = {**resident, "expert node, less its shards": beyond}
        return {name: size / MEGABYTE for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicas", type=int, choices=[1, 2], default=2)
    options = parser.parse_args()
    cases, done, samples = granite.cases(max_tokens=60), Counter[str](), []
    with Cluster() as cluster:
        soak, began = Soak(cluster, options.seed, options.replicas), time.monotonic()
        with Streams(soak.router.url, cases) as streams:
            # The faults come in shuffled rounds, so that a short run has every kind too.
            rounds = (
                soak.random.sample(soak.faults(), len(soak.faults())) for _ in itertools.count()
            )
            for fault in itertools.chain.from_iterable(rounds):
                if time.monotonic() >= began + 60 * options.minutes:
                    break
                done[fault.__name__.replace("_", " ")] += 1
                fault()
                soak.settle()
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

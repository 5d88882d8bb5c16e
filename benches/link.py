"""Prefill at Qwen3-235B's layer shape, on a capped link: python -m benches.link

It needs root for the network namespaces, 5 GB of disk for each layer, and 3 GB of memory.
"""

import argparse
import random
import statistics

from tests.harness import Cluster, Node, wait_until_settled
from tests.network import Host, Network
from tests.shapes import random_moe

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS

SHAPE = {"hidden_size": 4096, "intermediate_size": 1536, "head_dim": 128}
SHAPE |= {"num_attention_heads": 64, "num_key_value_heads": 4, "max_position_embeddings": 4096}
# A token's own embedding must outweigh attention's average, or all would choose the same experts.
SCALES = {"embedding_multiplier": 100, "residual_multiplier": 1, "attention_multiplier": 128**-0.5}
PROMPT_TOKENS = 1024
# This pause limit lets a whole chunk into a step, however slow the link.
PATIENT_MS = 20_000


def prefill(router: Node, host: Host) -> tuple[float, float, float]:
    """Returns tokens per second, and the bytes per token out of the track and into it."""
    prompt, before = random.choices(range(256), k=PROMPT_TOKENS), host.bytes_so_far()
    seconds = granite.complete(router, prompt, 1)
    sent, received = (
        (b - a) / PROMPT_TOKENS for a, b in zip(before, host.bytes_so_far(), strict=True)
    )
    return PROMPT_TOKENS / seconds, sent, received


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--mbits", type=float, default=50, help="the cap, each way")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with Network() as bridge, Cluster(bridge.address) as cluster:
        model = random_moe(cluster.folder / "model", options.layers, 128, 8, **SHAPE, **SCALES)
        cluster.etcd()
        flags = ("--threads=1", "--memory=8GB", "--udp-buffer=208KiB")
        experts = [bridge.host(1450).node(cluster, "expert", *flags) for _ in range(options.nodes)]
        for node in experts:
            node.wait_for_log("waiting for a router")
        router = cluster.router(model, "--weights=q4", "--replicas=2", "--rebalance=0")
        print("| Link | Replicas by | Pause, ms | Tokens/s | kB/token, out | In | Busy, out | In |")
        print("| --- " * 8 + "|")
        for mbits, choice, pause_ms in [
            (0, "time", PATIENT_MS),
            (options.mbits, "load", PATIENT_MS),
            (options.mbits, "time", PATIENT_MS),
            (options.mbits, "time", 1000),
        ]:
            host = bridge.host(1450)
            if mbits:
                host.cap(mbits * 1e6)
            settings = [f"--replica-choice={choice}", f"--pause-limit-ms={pause_ms}"]
            track = host.node(cluster, "track", *NO_CACHE_OR_DRAFTS, flags[2], *settings)
            router.ready()
            wait_until_settled(router, experts, 2)
            runs = [prefill(router, host) for _ in range(options.rounds)]
            speed, *sizes = map(statistics.median, zip(*runs, strict=True))
            cells = [f"{mbits:g} Mbit/s" if mbits else "Uncapped", choice, str(pause_ms)]
            cells.append(f"{speed:.0f}")
            cells += [f"{size / 1e3:.1f}" for size in sizes]
            cells += [f"{8 * size * speed / mbits / 1e6:.0%}" if mbits else "" for size in sizes]
            print(f"| {' | '.join(cells)} |", flush=True)
            track.stop()


if __name__ == "__main__":
    main()

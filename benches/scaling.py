"""Granite's prefill on expert nodes with a quarter of a core each: python -m benches.scaling

It needs root, for the control groups.
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from tests.harness import ROOT, Cluster
from tests.quota import cap

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS

PROMPT_TOKENS = 512
# In the kernel's default period of 100 ms, a node could finish a whole call at full speed.
PERIOD_US = 10_000
CORES = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--period-us", type=int, default=PERIOD_US)
    options = parser.parse_args()
    text = json.loads((ROOT / "tests/fixtures/granite.json").read_text())["tokens"]
    prompt, routers = (text * PROMPT_TOKENS)[:PROMPT_TOKENS], []
    with ExitStack() as stack:
        for count in [1, 4]:
            cluster = stack.enter_context(Cluster())
            cluster.etcd()
            cluster.node("track", *NO_CACHE_OR_DRAFTS)
            router, experts = granite.start(cluster, count, 1)
            # These requests let the placement follow the text before the nodes are slowed.
            for _ in range(12 if count > 1 else 1):
                granite.complete(router, prompt, 1)
            for node in experts:
                cap(stack, node, CORES, options.period_us)
            routers.append(router)
        rounds = [
            [PROMPT_TOKENS / granite.complete(router, prompt, 1) for router in routers]
            for _ in range(options.rounds)
        ]
    one, four = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
    ratios = sorted(four / one for one, four in rounds)
    print(f"1 node: {one:.1f} tokens/s; 4 nodes: {four:.1f}")
    print(f"ratio: {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")


if __name__ == "__main__":
    main()

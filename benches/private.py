"""What private mode costs on Granite: python -m benches.private"""

import argparse
from contextlib import ExitStack
from functools import partial

from tests.harness import GRANITE, serve
from tests.private import Machine
from tests.streams import Stream

from .workloads import (
    DECODE,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    Comparison,
    alternate,
    passage,
    speed,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with Machine() as machine:
        policy = machine.policy(GRANITE)
        for expert_nodes in [0, 2]:
            flags = (*NO_CACHE_OR_DRAFTS, f"--expert-nodes={expert_nodes}")
            with ExitStack() as stack:
                _, private = stack.enter_context(machine.serving(GRANITE, policy, *flags))
                nodes = {"private": private, "plain": stack.enter_context(serve(GRANITE, *flags))}
                body = {"prompt": passage(100), "max_tokens": 100, "seed": 1}
                sealed, plain = (
                    Stream().read(it.ready().url, body).chunks for it in nodes.values()
                )
                assert sealed == plain, "the answers differ"
                for workload in [DECODE, STREAMS, PREFILL]:
                    runs = {name: partial(speed, it, workload) for name, it in nodes.items()}
                    comparison = Comparison(*alternate(runs, rounds).values())
                    print(f"| {workload.name} | {expert_nodes} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()

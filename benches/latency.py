"""Granite with 1 ms more in each round trip, and what speculative decoding gains: python -m
benches.latency"""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial

from tests.harness import GRANITE, ROOT, Cluster, Node, serve

from . import granite
from .workloads import DECODE, NO_CACHE_OR_DRAFTS, Comparison, alternate, speed

TEXT = " ".join((ROOT / "LICENSE").read_text().split("4. Redistribution.")[1].split()[:130])
PROMPTS = {
    "Editing a text": f'Repeat this text exactly, but write "licensee" for "You":\n\n{TEXT}',
    "Writing a story": "Write a long story about a lighthouse keeper and a storm.",
}
ANSWER_TOKENS = 160


def answer(node: Node, prompt: str, answers: set[str]) -> float:
    """Returns tokens per second after the first token. All `answers` to a prompt must be equal."""
    stream = node.client().chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    chunks = [(time.perf_counter(), chunk.choices[0].delta.content or "") for chunk in stream]
    answers.add("".join(text for _, text in chunks))
    assert len(answers) == 1, answers
    # The first chunk only names the role.
    return (ANSWER_TOKENS - 1) / (chunks[-1][0] - chunks[1][0])


def time_speculation(where: str, plain: Node, speculating: Node, rounds: int) -> None:
    for name, prompt in PROMPTS.items():
        run = partial(answer, prompt=prompt, answers=set())
        found = alternate({"on": partial(run, speculating), "off": partial(run, plain)}, rounds)
        print(f"| {name}, {where} | {Comparison(found['on'], found['off'])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        near, far, speculating = (
            granite.on_shared_cores(
                stack.enter_context(Cluster()), "q8", track=flags, added_ms=added
            )
            for flags, added in [(NO_CACHE_OR_DRAFTS, 0), (NO_CACHE_OR_DRAFTS, 1), ([], 1)]
        )
        found = alternate(
            {"near": partial(speed, near, DECODE), "far": partial(speed, far, DECODE)}, rounds
        )
        more = sorted(1e3 / b - 1e3 / a for a, b in zip(found["near"], found["far"], strict=True))
        print(
            f"A step takes {statistics.median(more):.1f} ms more ({more[0]:.1f}–{more[-1]:.1f}).\n"
        )
        print("| Tokens/s | With draft tokens | Without | Ratio | Range |\n" + "| --- " * 5 + "|")
        time_speculation("1 ms links", far, speculating, rounds)
    with serve(GRANITE, *NO_CACHE_OR_DRAFTS) as plain, serve(GRANITE) as speculating:
        time_speculation("one process", plain.ready(), speculating.ready(), rounds)


if __name__ == "__main__":
    main()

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
STORY = "Write a long story about a lighthouse keeper and a storm."
PROMPTS = {
    "Editing a text": (f'Repeat this text exactly, but write "licensee" for "You":\n\n{TEXT}', 0),
    "Writing a story": (STORY, 0),
    "Writing a story at temperature 0.7": (STORY, 0.7),
}
DRAFTERS = {"Lookup": [], "Draft model": ["--draft-model", GRANITE, "--draft-weights=q4"]}
ANSWER_TOKENS = 160


def answer(node: Node, prompt: str, temperature: float, answers: set[str]) -> float:
    """Returns tokens per second after the first token. All `answers` to a prompt must be equal."""
    stream = node.client().chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=ANSWER_TOKENS,
        temperature=temperature,
        seed=1,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    chunks = [(time.perf_counter(), chunk.choices[0].delta.content or "") for chunk in stream]
    answers.add("".join(text for _, text in chunks))
    assert len(answers) == 1, answers
    # The first chunk only names the role.
    return (ANSWER_TOKENS - 1) / (chunks[-1][0] - chunks[1][0])


def time_speculation(where: str, plain: Node, track: Node, served: Node, rounds: int) -> None:
    """Requests go to `served`, and `track` has their metrics."""

    def counts() -> list[float]:
        return [track.metric(f"spec_decode_num_{it}_tokens_total") for it in ["accepted", "draft"]]

    for name, (prompt, temperature) in PROMPTS.items():
        run, before = (
            partial(answer, prompt=prompt, temperature=temperature, answers=set()),
            counts(),
        )
        found = alternate({"on": partial(run, served), "off": partial(run, plain)}, rounds)
        accepted, drafted = (now - then for now, then in zip(counts(), before, strict=True))
        speeds = Comparison(found["on"], found["off"])
        print(f"| {where} | {name} | {speeds} | {accepted:.0f} of {drafted:.0f} |", flush=True)


def behind_links(stack: ExitStack, added_ms: float, flags: list[str]) -> tuple[Node, Node]:
    """Returns the track and the router of a new cluster."""
    cluster = stack.enter_context(Cluster())
    track = cluster.node("track", *flags)
    return track, granite.on_shared_cores(cluster, "q8", track=None, added_ms=added_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        (_, near), (_, far) = (behind_links(stack, added, NO_CACHE_OR_DRAFTS) for added in [0, 1])
        found = alternate(
            {"near": partial(speed, near, DECODE), "far": partial(speed, far, DECODE)}, rounds
        )
        more = sorted(1e3 / b - 1e3 / a for a, b in zip(found["near"], found["far"], strict=True))
        print(
            f"A step takes {statistics.median(more):.1f} ms more ({more[0]:.1f}–{more[-1]:.1f}).\n"
        )
        print("| Drafter | Tokens/s | With draft tokens | Without | Ratio | Range | Accepted |")
        for drafter, flags in DRAFTERS.items():
            with ExitStack() as own:
                time_speculation(
                    f"{drafter}, 1 ms links", far, *behind_links(own, 1, flags), rounds
                )
    with serve(GRANITE, *NO_CACHE_OR_DRAFTS) as plain:
        for drafter, flags in DRAFTERS.items():
            with serve(GRANITE, *flags) as node:
                time_speculation(
                    f"{drafter}, one process", plain.ready(), node, node.ready(), rounds
                )


if __name__ == "__main__":
    main()

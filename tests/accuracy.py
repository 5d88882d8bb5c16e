"""Measures how far a node's logprobs are from a reference, at the median and in the tail.

A bound on the median alone would let half of the positions be wrong, so tests also bound the 95th
percentile. The maximum has no useful bound: where two experts nearly tie, rounding tips the gate to
the other one, and that position's logprob then moves as far as it would for a real fault.

The bounds on the 95th percentile are about 1.5 times the largest measured one that they cover.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .harness import Node


@dataclass(frozen=True)
class Errors:
    """Quantiles of the absolute errors of logprobs, or the bounds on them."""

    median: float
    p95: float

    @classmethod
    def between(cls, got: Sequence[float], expected: Sequence[float]) -> Self:
        errors = [abs(a - b) for a, b in zip(got, expected, strict=True)]
        p95 = statistics.quantiles(errors, n=20, method="inclusive")[-1]
        found = cls(statistics.median(errors), p95)
        print(f"errors: median {found.median:.4f}, p95 {p95:.4f}, max {max(errors):.4f}")
        return found

    def are_within(self, bounds: Self) -> bool:
        return self.median < bounds.median and self.p95 < bounds.p95


def prompt_logprobs(
    node: Node, tokens: list[int], model: str = "m", api_key: str = "none"
) -> list[float]:
    """Returns the logprob of each token but the first, which has none."""
    create = node.client(api_key).completions.create
    reply = create(model=model, prompt=tokens, max_tokens=0, echo=True, logprobs=0)
    [choice] = reply.choices
    assert choice.logprobs and choice.logprobs.token_logprobs
    first, *rest = choice.logprobs.token_logprobs
    assert first is None
    return rest


def logprob_errors(
    node: Node, expected: Mapping[str, Any], model: str = "m", api_key: str = "none"
) -> Errors:
    """Scores a stored reference's tokens, and compares the logprobs with the reference's own."""
    got = prompt_logprobs(node, expected["tokens"], model, api_key)
    return Errors.between(got, expected["logprobs"])

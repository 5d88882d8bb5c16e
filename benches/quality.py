"""KL from bf16, of Trackyard's weight formats beside llama.cpp's: python -m benches.quality

The API gives a position's 20 likeliest tokens. So both sides are measured alike: over the tokens
that both distributions list, and the rest as one. That is a little less than the full KL.
"""

import argparse
import math
import subprocess
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np

from tests.harness import GRANITE, serve

CHUNK_TOKENS, TOP = 512, 20
# A position's likeliest tokens, with their logprobs.
Top = dict[object, float]


def of_peer(
    programs: Path, model: Path, text: Path, chunks: int
) -> tuple[list[list[int]], list[Top]]:
    """The chunks' tokens, and the predictions for their second halves."""
    with tempfile.NamedTemporaryFile() as file:
        flags = ["-m", model, "-f", text, "-c", CHUNK_TOKENS, "--chunks", chunks]
        command = [programs / "llama-perplexity", *flags, "--kl-divergence-base", file.name]
        subprocess.run([str(word) for word in command], check=True, capture_output=True)
        data = file.read()
    vocabulary = int(np.frombuffer(data, np.int32, 1, 12)[0])
    tokens = np.frombuffer(data, np.int32, chunks * CHUNK_TOKENS, 20)
    # Each row has two floats, a scale and an offset, and then 16 bits for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes).reshape(
        -1, vocabulary + vocabulary % 2 + 4
    )
    tops: list[Top] = []
    for row in rows:
        (scale, offset), levels = row[:4].view(np.float32), row[4:]
        tops.append(
            {
                int(t): float(offset + scale * levels[t])
                for t in np.argpartition(levels, -TOP)[-TOP:]
            }
        )
    return tokens.reshape(chunks, -1).tolist(), tops


def of_trackyard(weights: str, chunks: list[list[int]]) -> list[Top]:
    with serve(GRANITE, "--weights", weights) as node:
        create = node.ready().client().completions.create
        reply = create(model="m", prompt=chunks, max_tokens=0, echo=True, logprobs=TOP)
    halves = [c.logprobs.top_logprobs or [] for c in reply.choices if c.logprobs]
    # Besides the likeliest, the API lists the token that did follow.
    return [
        dict(sorted(top.items(), key=lambda item: -item[1])[:TOP])
        for half in halves
        for top in half[CHUNK_TOKENS // 2 + 1 :]
    ]


def divergence(exact: Top, rounded: Top) -> float:
    pairs = [
        (math.exp(exact[token]), math.exp(rounded[token]))
        for token in exact.keys() & rounded.keys()
    ]
    p, q = (max(1 - sum(pair[side] for pair in pairs), 1e-6) for side in range(2))
    return sum(p * math.log(p / q) for p, q in [*pairs, (p, q)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its build/bin folder")
    parser.add_argument("--ggufs", type=Path, required=True, help="has bf16, q8 and q4.gguf")
    parser.add_argument("--text", type=Path, required=True, help="wikitext-2's test split")
    parser.add_argument("--chunks", type=int, default=8)
    options, theirs, ours = parser.parse_args(), {}, {}
    for weights in ["bf16", "q8", "q4"]:
        model = options.ggufs / f"{weights}.gguf"
        chunks, theirs[weights] = of_peer(options.llama_cpp, model, options.text, options.chunks)
        ours[weights] = of_trackyard(weights, chunks)
    print("| Mean KL, and its standard error | Trackyard | llama.cpp |\n| --- | --- | --- |")
    for weights in ["q8", "q4"]:
        sides = [
            [divergence(*pair) for pair in zip(s["bf16"], s[weights], strict=True)]
            for s in [ours, theirs]
        ]
        cells = [f"{mean(side):.4f} ± {stdev(side) / len(side) ** 0.5:.4f}" for side in sides]
        print(f"| `{weights}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""Scores the held-out text on a running cluster. Fails unless it is within 1% of the trainer."""

import argparse
import json
import math
import statistics
import sys
import urllib.request
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    held_out = json.loads((options.model / "held-out.json").read_text())
    body = {"prompt": held_out["sequences"], "max_tokens": 0, "echo": True, "logprobs": 0}
    with urllib.request.urlopen(
        f"{options.url}/v1/completions", json.dumps(body).encode()
    ) as reply:
        choices = json.load(reply)["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:]]
    served, trained = math.exp(-statistics.mean(scores)), held_out["perplexity"]
    print(f"perplexity {served:.3f} served, {trained:.3f} trained: {served / trained - 1:+.3%}")
    sys.exit(abs(served / trained - 1) > 0.01)


if __name__ == "__main__":
    main()

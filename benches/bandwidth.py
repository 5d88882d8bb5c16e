"""The speed of this machine's memory."""

import json

from tests.harness import run


def read_rate(threads: int) -> float:
    """Returns the bytes per second of the fastest loop that `doctor` has."""
    report = json.loads(run("doctor", "--only=memory", "--json", "--threads", threads).stdout)
    return float(report["speeds"][0]["bytes"] / report["speeds"][0]["seconds"])

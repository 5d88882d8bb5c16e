"""Trackyard beside llama.cpp and ik_llama.cpp on the same GGUF files, and the time to load them.

benches/README.md says how to build the peers and run this.
"""

import argparse
import json
import mmap
import os
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from tests.harness import Node, run, serve

from .bandwidth import read_rate
from .gguf_models import add_model_flags, models
from .workloads import (
    DECODE,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    Comparison,
    Workload,
    alternate,
    arrivals,
)

# Each peer is timed with each of its settings, and then takes part with its best.
SETTINGS = {
    "llama.cpp": ["-fa on", "-fa off"],
    "ik_llama.cpp": [
        "-fa 1 -rtr 1 -thp 1",
        "-fa 1 -rtr 1 -muge 1 -mqkv 1 -ctk q8_0 -ctv q8_0",
        "-fa 1 -rtr 0 -thp 1 -muge 1 -mqkv 1",
    ],
}
THREADS = len(os.sched_getaffinity(0))
# Every vocabulary here has at least so many tokens.
VOCABULARY = 49_000


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    flags: str

    def speeds(self, model: Path, workloads: list[Workload]) -> list[float]:
        """Times a prefill, a decode, or both in that order."""
        prompt = sum(it.prompt_tokens for it in workloads if not it.decoded_tokens)
        sizes = f"-p {prompt} -n {sum(it.decoded_tokens for it in workloads)} -t {THREADS} -r 1"
        command: list[Path | str] = [self.programs / "llama-bench", "-m", model]
        command += f"{sizes} {self.flags} -o json".split()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        # ik_llama.cpp prints more than its JSON.
        return [float(speed) for speed in re.findall(r'"avg_ts": ([\d.]+)', output)]

    def speed(self, model: Path, workload: Workload) -> float:
        return self.speeds(model, [workload])[0]


def own_speed(node: Node, workload: Workload) -> float:
    """The prompt is random tokens, as the peers' is."""
    prompt = random.choices(range(VOCABULARY), k=workload.prompt_tokens)
    times = arrivals(node, prompt, max(1, workload.decoded_tokens), temperature=0)
    return (workload.decoded_tokens or workload.prompt_tokens) / (times[-1] - times[0])


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def seconds_to_read(model: Path) -> float:
    """Returns how long all cores take to do no more than read the file into new memory."""
    buffer = mmap.mmap(-1, model.stat().st_size, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    with model.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        start, view, piece = time.perf_counter(), memoryview(buffer), 16 << 20
        places = range(0, len(view), piece)
        list(pool.map(lambda at: os.preadv(file.fileno(), [view[at : at + piece]], at), places))
        return time.perf_counter() - start


def load_row(model: Path, rounds: int) -> str:
    peaks = []

    def seconds_to_serve() -> float:
        start = time.perf_counter()
        with serve(model) as node:
            while not re.search(r"router-\w+ is ready", node.log()):
                assert node.process.poll() is None, node.log()
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            peaks.append(node.memory_bytes("VmHWM") / node.memory_bytes())
        return seconds

    # The first read warms the page cache.
    seconds_to_read(model)
    found = alternate({"serve": seconds_to_serve, "read": partial(seconds_to_read, model)}, rounds)
    size = model.stat().st_size / 1e9
    rates = [size / median(seconds) / THREADS for seconds in found.values()]
    return table_row(model.stem, *(f"{it:.2f}" for it in [size, *rates, max(peaks)]))


def bytes_per_step(model: Path) -> float:
    plan = json.loads(run("plan", "--model", model, "--memory=64GB", "--json").stdout)
    context = DECODE.decoded_tokens / 2
    return float(plan["weight_bytes_per_token"] + context * plan["kv_bytes_per_token"])


def speed_rows(model: Path, peers: list[Peer], rounds: int) -> Iterator[str]:
    with serve(model, *NO_CACHE_OR_DRAFTS) as node:
        own_speed(node.ready(), PREFILL)
        trials = {peer: peer.speeds(model, [PREFILL, DECODE]) for peer in peers}
        for index, workload in enumerate([PREFILL, DECODE]):
            best, share = max(peers, key=lambda peer: trials[peer][index]), ""
            runs: dict[str, Callable[[], float]] = {
                "ours": partial(own_speed, node, workload),
                "peer": partial(best.speed, model, workload),
            }
            if workload == DECODE:
                runs["memory"] = partial(read_rate, THREADS)
            found = alternate(runs, rounds)
            if "memory" in found:
                read = median(found["ours"]) * bytes_per_step(model)
                share = f"{read / median(found['memory']):.0%}"
            speeds = Comparison(found["ours"], found["peer"])
            yield table_row(model.stem, workload.name, speeds, share, f"{best.name} {best.flags}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--ik-llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    folders = {"llama.cpp": options.llama_cpp, "ik_llama.cpp": options.ik_llama_cpp}
    peers = [
        Peer(name, at, flags) for name, at in folders.items() if at for flags in SETTINGS[name]
    ]
    if not peers:
        parser.error("give --llama-cpp, --ik-llama-cpp or both")
    loads = []
    print("| File | Tokens/s | Trackyard | The faster peer | Ratio | Range | Of bandwidth | Peer |")
    for model in models(options):
        loads.append(load_row(model, options.rounds))
        for row in speed_rows(model, peers, options.rounds):
            print(row, flush=True)
    print(
        "\n| File | GB | GB/s for each core | A bare read | Peak memory over held |",
        *loads,
        sep="\n",
    )


if __name__ == "__main__":
    main()

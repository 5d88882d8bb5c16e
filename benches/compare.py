"""Trackyard beside the faster of llama.cpp and ik_llama.cpp, all on the same GGUF files.

benches/README.md says how to build the peers and run this.
"""

import argparse
import json
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median

from tests.harness import Node, request, run, serve

from .bandwidth import read_rate
from .gguf_models import add_model_flags, models
from .workloads import (
    DECODE,
    LONG_PREFILL,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    THREADS,
    VOCABULARY,
    Comparison,
    Workload,
    alternate,
    table_row,
)

WORKLOADS = {"decode": DECODE, "prefill": PREFILL, "long": LONG_PREFILL, "streams": STREAMS}
Q8_CACHE = "-ctk q8_0 -ctv q8_0"
# Each setting is written for llama-bench, and then for llama-batched-bench.
SETTINGS = {
    "llama.cpp": [(flags, flags) for flags in ["-fa on", f"-fa on {Q8_CACHE}", "-fa off"]],
    "ik_llama.cpp": [
        ("-fa 1 -rtr 1 -thp 1", "-rtr -thp"),
        (f"-fa 1 -rtr 1 -muge 1 -mqkv 1 {Q8_CACHE}", f"-rtr -muge -mqkv {Q8_CACHE}"),
        ("-fa 1 -rtr 0 -thp 1 -muge 1 -mqkv 1", "-thp -muge -mqkv"),
    ],
}
NO_WARM_UP = {"llama.cpp": "--no-warmup", "ik_llama.cpp": "-w 0"}
# A setting's trial is a shorter run of the same kind.
TRIALS = {
    DECODE: Workload("", 1, 32),
    PREFILL: PREFILL,
    LONG_PREFILL: PREFILL,
    STREAMS: Workload("", 4, 12, streams=16),
}
# Noise or a longer run can change the order of settings whose trials reach this share of the best.
CONTENDING = 0.7


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    flags: str
    batched_flags: str

    def output(self, program: str, model: Path, flags: str) -> str:
        command: list[Path | str] = [self.programs / program, "-m", model]
        # ik_llama.cpp leaves a log in the folder that it runs in.
        done = subprocess.run(
            [*command, *f"-t {THREADS} {flags}".split()], capture_output=True, cwd=self.programs
        )
        return (done.stdout + done.stderr).decode(errors="replace")

    def speed(self, model: Path, workload: Workload) -> float:
        """Returns 0 if the peer cannot run the model with these flags."""
        prompt, decoded, streams = workload.prompt_tokens, workload.decoded_tokens, workload.streams
        if streams > 1:
            sizes = f"-c 4096 -npp {prompt} -ntg {decoded} -npl {streams} {self.batched_flags}"
            rows = self.output("llama-batched-bench", model, sizes).replace(" ", "").splitlines()
            found = [row.split("|")[8] for row in rows if row.startswith(f"|{prompt}|")]
        else:
            sizes = f"-p 0 -n {decoded}" if decoded else f"-p {prompt} -n 0"
            if workload == LONG_PREFILL:
                sizes += f" -ub 2048 {NO_WARM_UP[self.name]}"
            output = self.output("llama-bench", model, f"{sizes} {self.flags} -r 1 -o json")
            found = re.findall(r'"avg_ts": ([\d.]+)', output)
        return float(found[0]) if found else 0


def own_speed(node: Node, workload: Workload) -> float:
    """The prompts are random tokens, as the peers' are. Nothing is streamed, since a client that
    reads each token would take time from the cores that compute."""
    decoded, streams = workload.decoded_tokens, workload.streams

    def seconds(tokens: int) -> float:
        prompts = [
            random.choices(range(VOCABULARY), k=workload.prompt_tokens) for _ in range(streams)
        ]
        body = {"prompt": prompts, "max_tokens": tokens, "temperature": 1, "ignore_eos": True}
        start = time.perf_counter()
        status, text = request(f"{node.url}/v1/completions", json.dumps(body).encode(), 3600)
        assert status == 200, text
        return time.perf_counter() - start

    prefill = seconds(1)
    if decoded:
        return streams * decoded / (seconds(decoded + 1) - prefill)
    return streams * workload.prompt_tokens / prefill


def bytes_per_step(model: Path) -> float:
    plan = json.loads(run("plan", "--model", model, "--memory=64GB", "--json").stdout)
    context = DECODE.decoded_tokens / 2
    return float(plan["weight_bytes_per_token"] + context * plan["kv_bytes_per_token"])


def rows(model: Path, peers: list[Peer], options: argparse.Namespace) -> Iterator[str]:
    flags = [*NO_CACHE_OR_DRAFTS, *[f"--isa={options.isa}"] * bool(options.isa)]
    trial_speed = cache(lambda peer, trial: peer.speed(model, trial))
    with ExitStack() as stack:
        nodes = {
            kv_format: stack.enter_context(serve(model, *flags, "--kv-format", kv_format)).ready()
            for kv_format in options.kv_formats
        }
        for node in nodes.values():
            own_speed(node, PREFILL)
        for workload in (WORKLOADS[name] for name in options.workloads):
            trials = {peer: trial_speed(peer, TRIALS[workload]) for peer in peers}
            least = max(trials.values()) * CONTENDING
            rivals = {f"{it.name} {it.flags}": it for it in peers if trials[it] >= least > 0}
            assert rivals, f"no peer runs {model}"
            runs: dict[str, Callable[[], float]] = {
                name: partial(own_speed, node, workload) for name, node in nodes.items()
            }
            runs |= {name: partial(peer.speed, model, workload) for name, peer in rivals.items()}
            if workload == DECODE:
                runs["memory"] = partial(read_rate, THREADS)
            found = alternate(runs, 1 if workload == LONG_PREFILL else options.rounds)
            rival = max(rivals, key=lambda name: median(found[name]))
            assert all(found[rival]), f"{rival} does not run {model}"
            for kv_format in nodes:
                share = ""
                if "memory" in found:
                    steps_per_byte = Comparison(found[kv_format], found["memory"]).ratio
                    share = f"{steps_per_byte * bytes_per_step(model):.0%}"
                speeds = Comparison(found[kv_format], found[rival])
                yield table_row(model.stem, f"{workload.name}, {kv_format}", speeds, share, rival)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--ik-llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kv-formats", nargs="+", default=["f16"], help="for Trackyard")
    parser.add_argument("--isa", help="for Trackyard; build the peers for the same")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folders = {"llama.cpp": options.llama_cpp, "ik_llama.cpp": options.ik_llama_cpp}
    peers = [
        Peer(name, at.resolve(), *flags)
        for name, at in folders.items()
        if at
        for flags in SETTINGS[name]
    ]
    if not peers:
        parser.error("give --llama-cpp, --ik-llama-cpp or both")
    print("| File | Tokens/s | Trackyard | The faster peer | Ratio | Range | Of bandwidth | Peer |")
    for model in models(options):
        for row in rows(model.resolve(), peers, options):
            print(row, flush=True)


if __name__ == "__main__":
    main()

"""`serve --invite` and two `join`s beside llama.cpp's split by layers, on the same capped links.

It needs root. The three machines are network namespaces, which share this machine's cores.
"""

import argparse
import json
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gguf import GGUFReader

from tests.harness import Node, Process, serve
from tests.streams import Stream
from tests.team import Team, memory_flags

from .gguf_models import add_model_flags, models
from .llama_cpp import SHARING
from .workloads import (
    DECODE,
    NO_CACHE_OR_DRAFTS,
    PREFILL,
    STREAMS,
    THREADS,
    Comparison,
    Workload,
    alternate,
    passage,
    speed,
)

RPC_PORT = 50052
SAMPLED = {"prompt": passage(100), "max_tokens": 32, "seed": 1}


def split_by_layers(
    team: Team, programs: Path, model: Path, attention: str, workload: Workload
) -> float:
    """Returns llama.cpp's tokens per second, with a third of the layers on each machine."""
    fields = GGUFReader(model).fields
    [layers] = (it.contents() for name, it in fields.items() if name.endswith(".block_count"))
    with ExitStack() as stack:
        for machine in [team.second, team.third]:
            server = (programs / "ggml-rpc-server", "-H", machine.host.address, "-p", RPC_PORT)
            stack.enter_context(Process(*machine.host.enter, *server, "-t", THREADS, env=SHARING))
        time.sleep(0.5)
        servers = ",".join(f"{it.host.address}:{RPC_PORT}" for it in [team.second, team.third])
        flags = f"--rpc {servers} -ngl {layers * 2 // 3} -t {THREADS} -fa {attention} -c 4096"
        flags += f" -npp {workload.prompt_tokens} -ntg {workload.decoded_tokens or 1}"
        flags += f" -npl {workload.streams} --output-format jsonl"
        variables = [f"{name}={value}" for name, value in SHARING.items()]
        command = [*team.first.host.enter, "env", *variables, f"{programs}/llama-batched-bench"]
        command += ["-m", str(model), *flags.split()]
        output = subprocess.run(command, check=True, capture_output=True).stdout
    return float(json.loads(output)["speed_tg" if workload.decoded_tokens else "speed_pp"])


def start(team: Team, model: Path) -> Node:
    """Prints how full the first machine's link is until the cluster serves."""
    own, share = memory_flags(model, STREAMS.streams, 1024)
    first = team.first.serve(model, *own, *NO_CACHE_OR_DRAFTS)
    first.wait_for_log("the expert nodes lack")
    for machine in [team.second, team.third]:
        machine.start("join", team.first.token, share)
    first.wait(lambda: first.metric("seeded_bytes_total"), "the first shard")
    began, before = time.monotonic(), first.metric("seeded_bytes_total")
    while "is ready" not in first.log().rpartition("router-")[2]:
        time.sleep(0.05)
    seconds = time.monotonic() - began
    seeded, sent = (first.metric(f"{it}_bytes_total") for it in ["seeded", "transfer_sent"])
    rate = (seeded + sent - before) * 8 / seconds / 1e9
    print(f"{model.stem}: ready after {seconds:.1f} s of shards at {rate:.2f} Gbit/s", flush=True)
    first.wait(lambda: not first.status()["pending_copies"], "all copies", 600)
    return first


def compare(model: Path, options: argparse.Namespace) -> None:
    with serve(model) as alone:
        expected = Stream().read(alone.ready().url, SAMPLED).chunks
    with Team() as team:
        first, host = start(team, model), team.first.host
        assert Stream().read(first.url, SAMPLED).chunks == expected
        before = host.bytes_so_far()
        speed(first, PREFILL)
        out, back = (b - a for a, b in zip(before, host.bytes_so_far(), strict=True))
        print(f"A prompt's token sends {out / 512e3:.1f} kB and receives {back / 512e3:.1f} kB.")
        for workload in [DECODE, STREAMS, PREFILL] if options.llama_cpp else []:
            peer = partial(split_by_layers, team, options.llama_cpp, model)
            attention = max(["on", "off"], key=lambda it: peer(it, workload))
            runs = {"ours": partial(speed, first, workload), "": partial(peer, attention, workload)}
            for gigabits in options.gbits:
                for machine in [team.first, team.second, team.third]:
                    machine.host.cap(gigabits * 1e9)
                found = Comparison(*alternate(runs, options.rounds).values())
                print(f"| {model.stem} | {gigabits:g} | {workload.name} | {found} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--gbits", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Gbit/s | Workload | Trackyard | llama.cpp | Ratio | Range |")
    for model in models(options):
        compare(model, options)


if __name__ == "__main__":
    main()

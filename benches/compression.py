"""Granite's size against its KL, beside llama.cpp's: python -m benches.compression

benches/README.md says how to run this. Each row is kept in `--folder`, and is not made again.
"""

import argparse
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tests.harness import BINARY, GRANITE, ROOT, serve

from .workloads import DECODE, NO_CACHE_OR_DRAFTS, PREFILL, Comparison, alternate, speed

Row = dict[str, Any]
# The flags of `compress`, and whether it gets the text.
OURS = {
    "q8": ("--format=q8", False),
    "q4": ("--format=q4", True),
    "palette 3.7": ("--format=palette --bits=3.7", True),
    "palette 3.05": ("--format=palette --bits=3.05", True),
    "astc, rank 5": ("--format=astc --recovery-rank=5", True),
}
THEIRS = ["Q4_K_M", "Q3_K_S"]
# Each format must decode as fast as the one that it maps to.
RACES = {"palette 3.7": "q4", "astc, rank 5": "q8"}


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def place(folder: Path, name: str) -> Path:
    return folder / re.sub(r"\W+", "-", name)


def ours(name: str, options: argparse.Namespace) -> Row:
    (flags, calibrates), model = OURS[name], place(options.folder, name)
    command: list[str | Path] = [
        BINARY,
        "compress",
        "--model",
        GRANITE,
        "--out",
        model,
        "--json",
        *flags.split(),
    ]
    command += ["--calibration", options.wikitext / "valid.txt"] * calibrates
    began, process = time.monotonic(), subprocess.Popen(command, stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and process.stdout
    row = {"seconds": time.monotonic() - began, "peak": usage.ru_maxrss * 1024}
    report, text = json.load(process.stdout), options.wikitext / "test.txt"
    found = output(
        BINARY, "eval", "--model", model, "--reference", GRANITE, "--text", text, "--json"
    )
    figures = {it["measure"]: it for it in json.loads(found)["figures"]}
    return row | {
        "bytes": report["whole"]["bytes"],
        "bits": report["feed_forward"]["bits_per_weight"],
        "kl": figures["KL"]["value"],
        "interval": figures["KL"]["interval"],
        "same": figures["same top token"]["value"],
    }


def theirs(name: str, options: argparse.Namespace) -> Row:
    def run(program: str, *flags: object) -> str:
        return output(options.llama_cpp / f"llama-{program}", *flags)

    model, logits = options.folder / f"{name}.gguf", options.folder / "logits"
    text = ("-f", options.wikitext / "test.txt", "-c", 512, "--chunks", 8)
    if not logits.exists():
        run("perplexity", "-m", options.gguf, *text, "--kl-divergence-base", logits)
    run("quantize", "--imatrix", options.imatrix, options.gguf, model, name)
    log = run("perplexity", "-m", model, *text, "--kl-divergence-base", logits, "--kl-divergence")
    kl, same = (
        float(re.findall(rf"{it}: +([\d.]+)", log)[0]) for it in ["Mean +KLD", "Same top p"]
    )
    return {"bytes": model.stat().st_size, "kl": kl, "same": same / 100}


def kept(folder: Path, name: str, make: Callable[[], Row]) -> Row:
    path = folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(make()))
    return dict(json.loads(path.read_text()))


def cells(row: Row) -> list[str]:
    is_ours = "bits" in row
    return [
        f"{row['bytes'] / 1e6:,.0f}",
        f"{row['bits']:.2f}" if is_ours else "",
        f"{row['kl']:.4f}" + (" ({:.4f}–{:.4f})".format(*row["interval"]) if is_ours else ""),
        f"{row['same']:.1%}",
        f"{row['seconds']:.0f} s, {row['peak'] / 1e9:.1f} GB" if is_ours else "",
    ]


def plot(rows: dict[str, Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for label, names, marker in [
        ("Trackyard", OURS, "o"),
        ("llama.cpp with an importance matrix", THEIRS, "s"),
    ]:
        points = {
            name: (rows[name]["bytes"] / 1e6, rows[name]["kl"]) for name in names if name in rows
        }
        axes.plot(*zip(*points.values(), strict=True), marker, label=label)
        for name, point in points.items():
            offset = (6, -9) if marker == "o" else (6, 4)
            axes.annotate(name, point, xytext=offset, textcoords="offset points", fontsize=8)
    axes.set(xlabel="Weights files, MB", ylabel="Mean KL from bf16", yscale="log", xlim=(550, 1520))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)


def race(folder: Path, rounds: int) -> None:
    with ExitStack() as stack:
        models = {name: place(folder, name) for name in [*RACES, *RACES.values()]}
        nodes = {
            name: stack.enter_context(serve(it, *NO_CACHE_OR_DRAFTS)).ready()
            for name, it in models.items()
        }
        for workload in [DECODE, PREFILL]:
            speeds = alternate(
                {name: partial(speed, it, workload) for name, it in nodes.items()}, rounds
            )
            for name, other in RACES.items():
                comparison = Comparison(speeds[name], speeds[other])
                print(f"| {workload.name} | {name} | {other} | {comparison} |")
    starts = {"q4 at load": (GRANITE, "--weights=q4"), "q4 saved": (models["q4"],)}
    seconds = alternate({name: partial(start_seconds, *it) for name, it in starts.items()}, 3)
    print({name: f"ready in {median(all):.1f} s" for name, all in seconds.items()})


def start_seconds(*arguments: object) -> float:
    began = time.monotonic()
    with serve(*arguments) as node:
        node.wait_for_log("ready")
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for 10 GB of models")
    parser.add_argument("--wikitext", type=Path, required=True, help="has valid.txt and test.txt")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with its programs")
    parser.add_argument("--gguf", type=Path, help="Granite in bf16")
    parser.add_argument("--imatrix", type=Path, help="from valid.txt")
    parser.add_argument("--only", nargs="+", choices=[*OURS, *THEIRS], help="just these rows")
    parser.add_argument("--rounds", type=int, default=7)
    options, rows = parser.parse_args(), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only or [*OURS, *THEIRS]:
        rows[name] = kept(
            options.folder, name, partial(ours if name in OURS else theirs, name, options)
        )
        print(f"| {name} | {' | '.join(cells(rows[name]))} |", flush=True)
    if not options.only:
        plot(rows, ROOT / "docs/compression.png")
        race(options.folder, options.rounds)


if __name__ == "__main__":
    main()

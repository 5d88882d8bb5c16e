"""Takes every GPU measurement in under ten minutes, and exits with 1 if one misses its target.

It needs the built binary and NVRTC, but no network or checkpoint. What needs PyTorch, transformers,
compute-sanitizer or nsys is reported as skipped without them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
LIMIT_SECONDS = 570
SANITIZERS = ["memcheck", "initcheck", "synccheck", "racecheck"]
DECODE_BATCH = 16
BANDWIDTH_TARGET = PREFILL_TARGET = 0.7
TOKENS_PER_SECOND_TARGET = 600
# These are gains over experts that all run on the host.
CACHE_TARGETS = {"decode": 1.5, "prefill": 4}
HOST_THREADS = [1, 2, 4, 8, 16]
HOST_BANDWIDTH_TARGET = 0.8
PARTS = ["checks", "cache", "host", "model", "peers", "profile", "sanitizers"]


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.deadline = time.monotonic() + LIMIT_SECONDS
        self.missed = False
        options.out.mkdir(parents=True, exist_ok=True)
        self.log, self.results = options.out / "commands.log", options.out / "results.md"
        self.results.write_text("")
        self.show("| Measurement | Result | Target | |\n| --- | --- | --- | --- |")
        # PyTorch brings an NVRTC, where the system may have none.
        bundled = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*")
        folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(path.parent) for path in bundled)]
        self.environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def call(self, *command: object) -> str:
        words = [str(word) for word in command]
        left = max(1.0, self.deadline - time.monotonic())
        # Unlike `subprocess`'s timeout, this command keeps the output and ends the children too.
        limited = ["timeout", "--kill-after=5", f"{left:.0f}", *words]
        result = subprocess.run(limited, capture_output=True, text=True, env=self.environment)
        with self.log.open("a") as log:
            log.write(f"$ {' '.join(limited)}\n{result.stdout}{result.stderr}\n")
        result.check_returncode()
        return result.stdout

    def trackyard(self, command: str, *flags: object, under: tuple[object, ...] = ()) -> str:
        device = ("--device", self.options.device)
        return self.call(*under, self.options.binary, command, *device, *flags)

    def attempt(self, name: str, measure: Callable[[], object], as_check: bool = False) -> None:
        """One failure leaves the other measurements to be taken."""
        try:
            measure()
            if as_check:
                self.report(name, "passes", "passes", True)
        except Exception as error:
            status = getattr(error, "returncode", None)
            cause = {None: repr(error), 124: "out of time"}.get(status, f"exit status {status}")
            self.report(name, f"{cause}; see {self.log}", "runs", False)

    def report(self, name: str, measured: str, target: str, met: bool | None) -> None:
        self.missed |= met is False
        verdict = {True: "met", False: "MISSED", None: ""}[met]
        self.show(f"| {name} | {measured} | {target} | {verdict} |")

    def show(self, text: str) -> None:
        print(text, flush=True)
        with self.results.open("a") as results:
            print(text, file=results)

    def has(self, name: str, found: object) -> bool:
        if not found:
            self.report(name, "skipped, since it is not installed", "", None)
        return bool(found)

    def offloaded(self, *flags: object, under: tuple[object, ...] = ()) -> str:
        """Times the large shape on a card that cannot hold its experts."""
        options = self.options
        model = ("--config", options.large_config, "--weights=q4", "--skew=1", "--json")
        machine = ("--expert-device=cpu", "--memory", options.card_memory)
        sizes = ("--prompt-tokens", options.long_prompt, "--output-tokens", options.output_tokens)
        threads = ("--threads", min(HOST_THREADS[-1], len(os.sched_getaffinity(0))), "--rounds=1")
        return self.trackyard("bench", *model, *machine, *sizes, *threads, *flags, under=under)

    def expert_cache(self) -> None:
        small, large = (f"--expert-cache={size}" for size in self.options.caches)
        off, never = "--expert-cache=0", "--stream-experts=never"
        layouts = [(off, never), (), (off,), (small, "--stream-experts=always"), (large, never)]
        speeds = []
        for flags in layouts:
            speeds.append(speed := json.loads(self.offloaded(*flags))["tokens_per_second"])
            hits = speed["decode_hit_rate"] or 0
            measured = (
                f"decode {speed['decode']:.1f} with {hits:.0%} hits, prefill {speed['prefill']:.0f}"
            )
            name = f"experts on the host, {' '.join(flags) or 'defaults'}"
            self.report(name, measured, "hits only with a cache", (hits > 0) == (off not in flags))
        for name, target in CACHE_TARGETS.items():
            gain = speeds[1][name] / speeds[0][name]
            self.report(f"{name}, gain of the defaults", f"{gain:.2f}", str(target), gain >= target)
        answers = len({speed["digest"] for speed in speeds})
        self.report(f"logprobs in {len(layouts)} layouts", f"{answers} distinct", "1", answers == 1)

    def host_experts(self) -> None:
        def rate(part: str, threads: int) -> float:
            shape = ("--config", self.options.large_config, "--threads", threads)
            output = self.call(
                self.options.binary, "doctor", "--device=cpu", "--only", part, "--json", *shape
            )
            [speed] = json.loads(output)["speeds"]
            return float(speed["bytes"] / speed["seconds"])

        for threads in (it for it in HOST_THREADS if it <= len(os.sched_getaffinity(0))):
            experts, memory = rate("experts", threads), rate("memory", threads)
            measured = f"{experts / 1e9:.1f} GB/s, {experts / memory:.0%} of a plain loop"
            met = experts >= HOST_BANDWIDTH_TARGET * memory
            self.report(
                f"the host's experts, {threads} threads",
                measured,
                f"{HOST_BANDWIDTH_TARGET:.0%}",
                met,
            )

    def profile(self) -> None:
        (self.options.out / "kernels.json").write_text(json.dumps(self.kernel_speeds(512)))
        if self.has("nsys", shutil.which("nsys")):
            output = f"--output={self.options.out}/offloaded"
            nsys = ("nsys", "profile", "--force-overwrite=true", "--cuda-graph-trace=node", output)
            self.offloaded(under=nsys)

    def kernel_speeds(self, tokens: int) -> Any:
        shape = ("--config", self.options.kernel_config) if self.options.kernel_config else ()
        flags = ("--only=speed", "--json", "--prompt-tokens", tokens, *shape)
        return json.loads(self.trackyard("doctor", *flags))

    def peer(self, *arguments: object) -> Any:
        device = self.options.torch_device or self.options.device
        output = self.call(sys.executable, HERE / "torch_peer.py", device, *arguments)
        return json.loads(output.splitlines()[-1])

    def transformers(self) -> None:
        peer = self.peer("decode", self.options.config, self.options.output_tokens)
        name = f"decode, bf16, eager generate of {peer['versions']}"
        self.report(name, f"{peer['decode']:.0f} tokens/s", "", None)

    def expert_products(self) -> None:
        reports = {tokens: self.kernel_speeds(tokens) for tokens in self.options.prompt_tokens}
        first = self.options.prompt_tokens[0]
        peer = self.peer("products", json.dumps(reports[first]["shape"]), *reports)
        self.report("copy", f"{peer['copy'] / 1e9:.0f} GB/s", "", None)
        for weights in ["bf16", "q8", "q4"]:
            name = f"experts {weights}"
            for tokens, report in reports.items():
                speeds = {row["tokens"]: row for row in report["speeds"] if row["name"] == name}
                if tokens == first:
                    rate = speeds[DECODE_BATCH]["bytes"] / speeds[DECODE_BATCH]["seconds"]
                    share = rate / peer["copy"]
                    measured = f"{rate / 1e9:.0f} GB/s, {share:.0%} of a copy"
                    target = f"{BANDWIDTH_TARGET:.0%}", share >= BANDWIDTH_TARGET
                    self.report(f"{name}, decode of {DECODE_BATCH}", measured, *target)
                rate = speeds[tokens]["operations"] / speeds[tokens]["seconds"]
                share = peer["grouped"][str(tokens)] / speeds[tokens]["seconds"]
                measured = f"{rate / 1e12:.0f} TFLOP/s, {share:.0%} of PyTorch's grouped bf16"
                target = f"{PREFILL_TARGET:.0%}", share >= PREFILL_TARGET
                self.report(f"{name}, prefill of {tokens}", measured, *target)

    def whole_model(self) -> None:
        flags = ["--config", self.options.config, "--output-tokens", self.options.output_tokens]
        flags += ["--prompt-tokens", self.options.prompt_tokens[0], "--json"]
        for layout in ["bf16", "q8", "q4", "q8 --expert-device cpu"]:
            report = json.loads(self.trackyard("bench", *flags, "--weights", *layout.split()))
            speed = report["tokens_per_second"]
            measured = f"{speed['decode']:.0f} tokens/s; prefill {speed['prefill']:.0f}"
            met = speed["decode"] >= TOKENS_PER_SECOND_TARGET if layout == "bf16" else None
            target = "" if met is None else str(TOKENS_PER_SECOND_TARGET)
            self.report(f"decode, {layout}, {report['device']}", measured, target, met)

    def check(self, name: str, *under: object) -> None:
        self.attempt(name, lambda: self.trackyard("doctor", "--only=checks", under=under), True)

    def sanitize(self, tool: str) -> None:
        name = f"compute-sanitizer {tool}"
        self.check(name, "compute-sanitizer", "--tool", tool, "--error-exitcode", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/release/trackyard")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="a folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--torch-device", help="default: --device")
    parser.add_argument("--config", type=Path, default=HERE / "configs/granite.json")
    parser.add_argument("--kernel-config", type=Path, help="default: Qwen3-30B-A3B's shape")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--large-config", type=Path, default=HERE / "configs/qwen3-30b.json")
    parser.add_argument("--card-memory", default="8GiB")
    parser.add_argument("--caches", nargs=2, default=["2GiB", "6GiB"])
    parser.add_argument("--long-prompt", type=int, default=8192)
    run = Run(options := parser.parse_args())

    if "checks" in options.parts:
        run.check("doctor")
    measurements = {"cache": run.expert_cache, "host": run.host_experts, "model": run.whole_model}
    for name, measure in (measurements | {"profile": run.profile}).items():
        if name in options.parts:
            run.attempt(name, measure)
    if "peers" in options.parts and run.has("PyTorch", find_spec("torch")):
        run.attempt("transformers", run.transformers)
        run.attempt("expert products", run.expert_products)
    if "sanitizers" in options.parts and run.has(
        "compute-sanitizer", shutil.which("compute-sanitizer")
    ):
        # The sanitizers run last and together, since they are slow and their time does not count.
        with ThreadPoolExecutor() as pool:
            list(pool.map(run.sanitize, SANITIZERS))
    sys.exit(run.missed)


if __name__ == "__main__":
    main()

"""Takes every GPU measurement in under ten minutes, and exits with 1 if one misses its target.

Needs the built binary, PyTorch, transformers and compute-sanitizer, but no network or checkpoint.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
LIMIT_SECONDS = 570
SANITIZERS = ["memcheck", "initcheck", "synccheck", "racecheck"]
DECODE_BATCH = 16
BANDWIDTH_TARGET = PREFILL_TARGET = 0.7
TOKENS_PER_SECOND_TARGET = 600


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.deadline = time.monotonic() + LIMIT_SECONDS
        self.missed = False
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
        with self.options.log.open("a") as log:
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
            self.report(name, f"{cause}; see {self.options.log}", "runs", False)

    def report(self, name: str, measured: str, target: str, met: bool | None) -> None:
        self.missed |= met is False
        verdict = {True: "met", False: "MISSED", None: ""}[met]
        print(f"| {name} | {measured} | {target} | {verdict} |", flush=True)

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
    parser.add_argument("--log", type=Path, default=Path("gpu.log"), help="gets all raw output")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--torch-device", help="default: --device")
    parser.add_argument("--config", type=Path, default=HERE / "configs/granite.json")
    parser.add_argument("--kernel-config", type=Path, help="default: Qwen3-30B-A3B's shape")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--output-tokens", type=int, default=128)
    run = Run(parser.parse_args())

    print("| Measurement | Result | Target | |\n| --- | --- | --- | --- |")
    run.check("doctor")
    run.attempt("whole model", run.whole_model)
    run.attempt("transformers", run.transformers)
    run.attempt("expert products", run.expert_products)
    # The sanitizers run last and together, since they are slow and their time does not count.
    with ThreadPoolExecutor() as pool:
        list(pool.map(run.sanitize, SANITIZERS))
    sys.exit(run.missed)


if __name__ == "__main__":
    main()

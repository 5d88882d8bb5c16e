"""llama.cpp's own benchmark programs, at their best settings."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.harness import Process, free_port

from .workloads import Workload

MOST_RUNS = 50
# Client and server share the cores. By default, the idle side spins away most of their time.
SHARING = {"GOMP_SPINCOUNT": "3000"}


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    model: Path
    threads: int
    has_remote_experts: bool = False

    def command(self, program: str, *flags: object) -> list[str]:
        words = [self.programs / program, "-m", self.model, "-t", self.threads, *flags]
        return [str(word) for word in words]

    def start_server(self, stack: ExitStack) -> list[str]:
        """Returns the flags that put the experts there. A server takes only one client."""
        address = f"127.0.0.1:{(port := free_port())}"
        command = (self.programs / "ggml-rpc-server", "-p", port, "-t", self.threads)
        server = stack.enter_context(Process(*command, env=SHARING))
        time.sleep(1)
        assert server.process.poll() is None, server.log()
        return ["--rpc", address, "-ngl", "0", "-ot", f"exps=RPC0[{address}]"]

    def batched(self, workload: Workload, attention: str) -> float:
        sizes = ("-npp", workload.prompt_tokens, "-ntg", workload.decoded_tokens)
        flags = (*sizes, "-npl", workload.streams, "-c", 4096, "-fa", attention)
        command = self.command("llama-batched-bench", *flags, "--output-format", "jsonl")
        output = subprocess.run(command, check=True, capture_output=True).stdout
        return float(json.loads(output)["speed_tg"])

    def single(self, stack: ExitStack, workload: Workload, attention: str) -> Callable[[], float]:
        """Starts one process and freezes it between runs, so that the model is loaded once."""
        counts = ",".join([str(workload.decoded_tokens or workload.prompt_tokens)] * MOST_RUNS)
        sizes = ("-p", 0, "-n", counts) if workload.decoded_tokens else ("-p", counts, "-n", 0)
        flags = (*sizes, "-fa", attention, "-r", 1, "--delay", 1, "-o", "jsonl")
        remote = self.start_server(stack) if self.has_remote_experts else []
        command = self.command("llama-bench", *remote, *flags)
        env = os.environ | (SHARING if remote else {})
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)
        )
        stack.callback(process.kill)

        def run() -> float:
            assert process.stdout
            process.send_signal(signal.SIGCONT)
            line = process.stdout.readline()
            process.send_signal(signal.SIGSTOP)
            assert line, f"this failed: {command}"
            return float(json.loads(line)["avg_ts"])

        return run

    def best(self, stack: ExitStack, workload: Workload) -> Callable[[], float]:
        """Returns a run with or without flash attention, whichever is faster."""

        def start(attention: str) -> Callable[[], float]:
            if workload.streams > 1:
                return lambda: self.batched(workload, attention)
            return self.single(stack, workload, attention)

        # Each setting is tried as it starts, so that no two run at once.
        return max(map(start, ["off", "on"]), key=lambda run: run())

"""A CPU limit for a process, as a container has. It needs root."""

import os
from contextlib import ExitStack
from pathlib import Path

from .harness import Process


def cap(stack: ExitStack, node: Process, cores: float, period_us: int) -> None:
    """Limits the process to `cores` through a control group. Closing `stack` kills the process."""
    root, quota = Path("/sys/fs/cgroup"), int(cores * period_us)
    settings = {"cpu.max": f"{quota} {period_us}"}
    if not (root / "cgroup.controllers").exists():
        root /= "cpu"
        settings = {"cpu.cfs_period_us": f"{period_us}", "cpu.cfs_quota_us": f"{quota}"}
    group = root / f"trackyard-{os.getpid()}-{node.process.pid}"
    group.mkdir()
    stack.callback(group.rmdir)
    stack.callback(node.kill)
    for name, value in {**settings, "cgroup.procs": str(node.process.pid)}.items():
        (group / name).write_text(value)

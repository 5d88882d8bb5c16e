"""Ways in which a node stays alive and yet holds work up."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .harness import Node, Process, request

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
# This flag lets `waitpid` wait for a thread.
WAIT_ALL = 0x40000000
URGENT_NICENESS = -15


def set_niceness(process: Process, niceness: int) -> None:
    """Only root may raise a priority, and a thread or the whole process may have ended."""
    for thread in Path(f"/proc/{process.process.pid}/task").glob("*"):
        with suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)


@contextmanager
def throttled(node: Process, run_ms: float, period_ms: float) -> Iterator[None]:
    """The node runs only for a part of each period. A process of its own keeps the time."""
    arguments = f"{node.process.pid}, {run_ms / 1000}, {period_ms / 1000}"
    root = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})"
    code = f"{root}; from tests.slowing import throttle; throttle({arguments})"
    try:
        with Process(sys.executable, "-c", code) as pacer:
            pacer.wait_for_log("throttling")
            # A node that had to wait for a core in its short turns would fall silent, and count as
            # lost instead of slow.
            for process in [pacer, node]:
                set_niceness(process, URGENT_NICENESS)
            yield
    finally:
        node.process.send_signal(signal.SIGCONT)
        set_niceness(node, os.getpriority(os.PRIO_PROCESS, 0))


def throttle(pid: int, run_seconds: float, period_seconds: float) -> None:
    print("throttling", flush=True)
    parent = os.getppid()
    while os.getppid() == parent:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(period_seconds - run_seconds)
        os.kill(pid, signal.SIGCONT)
        time.sleep(run_seconds)


def ptrace(request: int, thread: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).ptrace
    if call(*map(ctypes.c_long, [request, thread, 0, 0])) < 0:
        raise OSError(ctypes.get_errno(), "ptrace failed")


def still_answers(node: Node) -> bool:
    # By then the network thread has taken its socket back, and has met any lock that is held.
    time.sleep(0.05)
    try:
        return request(f"{node.url}/healthz", None, 0.4)[0] == 200
    except TimeoutError:
        return False


@contextmanager
def hung(node: Node, thread_name: str) -> Iterator[None]:
    """One thread of the node stands still, at a place where the others can run on."""
    tasks = Path(f"/proc/{node.process.pid}/task").iterdir()
    thread = min(int(it.name) for it in tasks if (it / "comm").read_text() == f"{thread_name}\n")

    def stop() -> bool:
        ptrace(PTRACE_SEIZE, thread)
        ptrace(PTRACE_INTERRUPT, thread)
        os.waitpid(thread, WAIT_ALL)
        if not (is_alone := still_answers(node)):
            ptrace(PTRACE_DETACH, thread)
        return is_alone

    node.wait(stop, "only that thread stood still")
    try:
        yield
    finally:
        try:
            ptrace(PTRACE_DETACH, thread)
        except ProcessLookupError:
            # The node has exited, and cannot be reaped before its traced thread is.
            os.waitpid(thread, WAIT_ALL)

"""Starts real `trackyard` and etcd processes on loopback, for tests and benchmarks."""

import base64
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import openai
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

ROOT = Path(__file__).parents[1]
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "trackyard"
FIXTURES = ROOT / "tests" / "fixtures"
TINY = FIXTURES / "granitemoe-bf16"
VISION_MODEL = FIXTURES / "vision" / "granitemoe"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The time that a node may take to start, which is long enough to download a model.
START_SECONDS = 900.0

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 60.0) -> T:
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        # The pause grows, so that polling does not slow the nodes down.
        time.sleep(min(0.02 + waited / 10, 0.5))
    return result


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def request(url: str, body: bytes | None = None, timeout: float = 60) -> tuple[int, str]:
    try:
        with urllib.request.urlopen(url, body, timeout=timeout) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def environment(extra: Mapping[str, str] | None) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRACKYARD_")}
    # The set-up scripts put etcd in this folder.
    inherited["PATH"] += f":{ROOT}/.tools/bin"
    return {**inherited, **(extra or {})}


def run(
    *arguments: object, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a `trackyard` command to its end."""
    command = [str(part) for part in (BINARY, *arguments)]
    return subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        env=environment(env),
    )


class Process:
    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        descriptor, path = tempfile.mkstemp(suffix=".log")
        self._log = Path(path)
        self.process = subprocess.Popen(
            [str(part) for part in command],
            stdout=descriptor,
            stderr=descriptor,
            env=environment(env),
        )
        os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.kill()
        log = self.log()
        self._log.unlink()
        if error_type:
            print(log[-4000:])
        assert "panicked" not in log, log

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Sends SIGTERM, after which the process must drain and exit with 0."""
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait(self, condition: Callable[[], T | None], what: str, seconds: float = 60.0) -> T:
        def while_alive() -> T | None:
            if self.process.poll() is not None:
                raise RuntimeError(f"the process ended before {what}:\n{self.log()}")
            return condition()

        return wait_until(while_alive, what, seconds)

    def wait_for_log(self, pattern: str, seconds: float = 60.0) -> re.Match[str]:
        return self.wait(lambda: re.search(pattern, self.log()), f"{pattern!r}", seconds)

    def memory_bytes(self, field: str = "VmRSS") -> int:
        """Returns a size from the process's status in /proc, by default the resident one."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) << 10


class Node(Process):
    """A process with a role, and so with an HTTP address."""

    def __init__(
        self,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        under: Sequence[object] = (),
        binary: Path = BINARY,
    ) -> None:
        """`under` is a command that executes the node, such as `nsenter`."""
        super().__init__(*under, binary, *arguments, env=env)

    @property
    def url(self) -> str:
        return self.wait_for_log(r'(?:API|metrics) at (https?://[^\s"]+)[\n"]', START_SECONDS)[1]

    @property
    def id(self) -> str:
        return self.wait_for_log(r"(\w+-[0-9a-f]{8}) (?:serves|takes)", START_SECONDS)[1]

    def client(self, api_key: str = "none") -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def ready(self) -> Self:
        self.wait(lambda: request(f"{self.url}/readyz")[0] == 200, "it was ready", START_SECONDS)
        return self

    def status(self) -> Any:
        return json.loads(request(f"{self.url}/v1/cluster")[1])

    def samples(self, name: str) -> list[Sample]:
        families = text_string_to_metric_families(request(f"{self.url}/metrics")[1])
        return [s for f in families for s in f.samples if s.name == f"trackyard_{name}"]

    def metric(self, name: str, **labels: str) -> float:
        """The sum over all series with that name and labels, of which there must be one."""
        samples = [s for s in self.samples(name) if labels.items() <= s.labels.items()]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples)


def serve(model: object, *flags: object, env: Mapping[str, str] | None = None) -> Node:
    return Node("serve", "--model", model, "--served-model-name", "m", "--port", 0, *flags, env=env)


class Cluster(ExitStack):
    """Certificates and an etcd address. Nothing runs until it is started, in any order."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.etcd_url = f"http://{address}:{free_port()}"
        self.tls_dir = self.folder / "tls"
        run("certs", self.tls_dir).check_returncode()

    @property
    def join_flags(self) -> tuple[object, ...]:
        """The flags with which a node joins this cluster."""
        return "--etcd", self.etcd_url, "--tls-dir", self.tls_dir

    def etcd(self, data: str = "etcd") -> Process:
        peer = f"http://127.0.0.1:{free_port()}"
        flags = {
            "data-dir": self.folder / data,
            "listen-client-urls": self.etcd_url,
            "advertise-client-urls": self.etcd_url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        etcd = self.enter_context(Process("etcd", *(f"--{k}={v}" for k, v in flags.items())))
        etcd.wait_for_log("ready to serve client requests")
        return etcd

    def node(
        self,
        role: str,
        *flags: object,
        tls_dir: Path | None = None,
        env: Mapping[str, str] | None = None,
        under: Sequence[object] = (),
        binary: Path = BINARY,
    ) -> Node:
        joining = ("--etcd", self.etcd_url, "--tls-dir", tls_dir or self.tls_dir)
        return self.enter_context(Node(role, *joining, *flags, env=env, under=under, binary=binary))

    def router(self, model: object, *flags: object, env: Mapping[str, str] | None = None) -> Node:
        naming = ("--model", model, "--served-model-name=m", "--port=0")
        return self.node("router", *naming, *flags, env=env)

    def etcd_call(self, route: str, **body: object) -> Any:
        status, reply = request(f"{self.etcd_url}/v3/{route}", json.dumps(body).encode())
        assert status == 200, reply
        return json.loads(reply)

    def etcd_contents(self) -> dict[str, bytes]:
        stored = self.etcd_call("kv/range", key="AA==", range_end="AA==").get("kvs", [])
        return {base64.b64decode(e["key"]).decode(): base64.b64decode(e["value"]) for e in stored}


def shard_counts(router: Node) -> list[int]:
    """Returns the number of shards on each expert node in use, fewest first."""
    nodes = router.status()["nodes"]
    return sorted(n["shards"] for n in nodes if n["role"] == "expert" and not n["problem"])


def wait_for_shards(router: Node, counts: list[int]) -> None:
    router.wait(lambda: shard_counts(router) == counts, f"nodes held {counts} shards", 120)


def wait_until_settled(router: Node, experts: Sequence[Node], replicas: int) -> None:
    """Waits until just these nodes hold the shards, each has some, and none is loading any."""

    def is_settled() -> bool:
        status = router.status()
        held = {n["id"]: n["shards"] for n in status["nodes"] if n["role"] == "expert"}
        has_copies = status["min_replicas"] == min(replicas, len(experts))
        is_shared = held.keys() == {expert.id for expert in experts} and all(held.values())
        return bool(status["ready"] and is_shared and has_copies and not status["pending_copies"])

    router.wait(is_settled, "the placement had settled", 120)

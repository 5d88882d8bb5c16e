"""Machines for `serve --invite` and `join`, each with its own network, host name and home."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .harness import BINARY, Node, environment, run
from .network import Network

GIGABIT = 1e9


class Machine:
    def __init__(self, team: "Team", name: str) -> None:
        self.team, self.name, self.host = team, name, team.network.host()
        self.host.cap(GIGABIT)
        self.home = team.folder / name
        self.home.mkdir()
        self.under = [*self.host.enter, "unshare", "--uts", "sh", "-c"]
        self.under += [f'echo {name} >/proc/sys/kernel/hostname && exec "$@"', "sh"]
        self.env = {"HOME": str(self.home), "XDG_CACHE_HOME": "", "XDG_STATE_HOME": ""}

    def start(self, *arguments: object, **env: str) -> Node:
        node = self.team.enter_context(Node(*arguments, env=self.env | env, under=self.under))
        self.team.nodes.append(node)
        return node

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (*self.under, BINARY, *arguments)]
        env = environment(self.env)
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)

    def serve(self, model: object, *flags: object) -> Node:
        """Returns once the token is there."""
        api = ("--served-model-name=m", "--host", self.host.address)
        node = self.start("serve", "--model", model, "--invite", self.token_file, *api, *flags)
        node.wait_for_log("the token for")
        return node

    @property
    def token_file(self) -> Path:
        return self.home / "token.txt"

    @property
    def token(self) -> str:
        return self.token_file.read_text().strip()

    def metrics(self, node: Node) -> str:
        """Returns the metrics of a node that serves them only on this machine's loopback."""
        return subprocess.check_output(
            [*self.host.enter, "curl", "-s", "--noproxy", "*", f"{node.url}/metrics"], text=True
        )


class Team(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.folder = Path(self.enter_context(TemporaryDirectory()))
        self.network = self.enter_context(Network())
        self.first, self.second, self.third = (Machine(self, name) for name in ["ada", "bo", "cy"])


def memory_flags(model: object, streams: int, context: int) -> tuple[list[str], str]:
    """Returns the flags of the first machine and of the others, with which any two of three hold
    the model and none does alone."""
    sizes = (f"--streams={streams}", f"--context={context}", "--grammar-memory=0")
    plan: Any = json.loads(run("plan", "--model", model, *sizes, "--json").stdout)
    share, track = plan["expert_bytes"] * 6 // 10, plan["track_node"]
    first = [f"--memory={track['total_bytes'] + share}", f"--kv-cache={track['cache_bytes']}"]
    return [*first, "--grammar-memory=0"], f"--memory={share}"

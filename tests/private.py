"""A software TPM, policies and proxies, for tests and benchmarks of private mode."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .harness import Node, Process, run, serve


class Machine(Process):
    """swtpm, with a folder for its state and for policies."""

    def __init__(self, parent: Path | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(dir=parent)
        self.folder = Path(self._folder.name)
        self.socket = self.folder / "tpm"
        super().__init__(
            *("swtpm", "socket", "--tpm2", "--flags=not-need-init,startup-clear"),
            f"--tpmstate=dir={self.folder}",
            f"--server=type=unixio,path={self.socket}",
            f"--ctrl=type=unixio,path={self.socket}.ctrl",
        )
        self.key = self.wait(lambda: run("attestation-key", "--tpm", self.socket).stdout, "a key")

    def __exit__(self, error_type: object, *rest: object) -> None:
        super().__exit__(error_type, *rest)
        self._folder.cleanup()

    def tool(self, name: str, *arguments: object) -> None:
        command = [f"tpm2_{name}", f"--tcti=swtpm:path={self.socket}", *map(str, arguments)]
        subprocess.run(command, check=True)

    def policy(self, model: object, *flags: object) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder)) / "policy.json"
        result = run("policy", "--model", model, "--key", self.key, "--out", path, *flags)
        assert result.returncode == 0, result.stderr
        return path

    def flags(self, policy: Path) -> tuple[object, ...]:
        """Returns the flags of a private track or expert node. A router takes all but the last."""
        return "--private", f"--policy={policy}", f"--tpm={self.socket}"

    @contextmanager
    def serving(
        self, model: object, policy: Path, *flags: object, env: dict[str, str] | None = None
    ) -> Iterator[tuple[Node, Node]]:
        """A private `serve`, and a proxy to it."""
        with (
            serve(model, *self.flags(policy), *flags, env=env) as node,
            proxy(node.ready().url, policy) as front,
        ):
            yield node, front.ready()


def proxy(url: str, policy: Path, *flags: object) -> Node:
    return Node("proxy", "--url", url, "--policy", policy, "--port=0", *flags)

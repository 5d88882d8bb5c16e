"""Hosts in network namespaces on one bridge, whose packets can be dropped. It needs root."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .harness import Cluster, Node

MAX_MTU = 9000


def is_possible() -> bool:
    tools = all(map(shutil.which, ["ip", "nft", "unshare"]))
    return tools and subprocess.run(["unshare", "--net", "true"]).returncode == 0


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@dataclass
class Host:
    name: str
    address: str
    # The bridge's namespace, and its port for this host.
    port: tuple[str, str]

    def cap(self, bits_per_second: float) -> None:
        """Limits the rate of the host's link, in both directions."""
        # The bucket must hold what the link carries between two ticks of the kernel's timer.
        burst = max(64 << 10, bits_per_second / 8 / 2000)
        limit = f"root tbf rate {bits_per_second:.0f}bit burst {burst:.0f} latency 20ms"
        for namespace, device in [(self.name, "eth0"), self.port]:
            ip(f"netns exec {namespace} tc qdisc replace dev {device} {limit}")

    def bytes_so_far(self) -> tuple[int, int]:
        """Returns the bytes that the host has sent and received."""
        command = ["ip", "-netns", self.name, "-json", "-stats", "link", "show", "eth0"]
        counts = json.loads(subprocess.check_output(command))[0]["stats64"]
        return counts["tx"]["bytes"], counts["rx"]["bytes"]

    @property
    def enter(self) -> list[str]:
        """A command that runs its arguments on this host."""
        return ["nsenter", f"--net=/run/netns/{self.name}"]

    def node(self, cluster: Cluster, role: str, *flags: object, under: Sequence[str] = ()) -> Node:
        place = (f"--listen={self.address}:0", f"--machine={self.name}")
        return cluster.node(role, *place, *flags, under=[*under, *self.enter])

    def nft(self, script: str) -> str:
        command = ["ip", "netns", "exec", self.name, "nft", "-f", "-"]
        done = subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.PIPE)
        return done.stdout

    @contextmanager
    def dropping(self, match: str) -> Iterator[None]:
        """Drops arriving packets that the nftables expression matches, of which there must be
        some."""
        chain = f"chain input {{ type filter hook input priority 0; {match} counter drop; }}"
        self.nft(f"table ip faults {{ {chain}; }}")
        yield
        assert "counter packets 0 " not in self.nft("list table ip faults")
        self.nft("delete table ip faults")


class Network(ExitStack):
    """A bridge. This process, and all that it starts outside a host, is on it at `address`."""

    def __init__(self) -> None:
        super().__init__()
        process = os.getpid()
        # The range 198.18.0.0/15 is set aside for tests of networks.
        self._name, self._prefix = f"ty{process}", f"198.18.{process % 250}"
        self._ports = 0
        # In a namespace of its own, the bridge is clear of this machine's firewall.
        self._namespace(self._name)
        ip(f"-netns {self._name} link add switch up type bridge")
        self.address = self._plug(self._name, f"{process}", "")

    def _namespace(self, name: str) -> None:
        ip(f"netns add {name}")
        self.callback(ip, f"netns delete {name}")
        ip(f"-netns {name} link set lo up")

    def _plug(self, device: str, namespace: str, there: str) -> str:
        self._ports += 1
        port, address = f"port{self._ports}", f"{self._prefix}.{self._ports}"
        cable = f"type veth peer {device} netns {namespace}"
        ip(f"-netns {self._name} link add {port} mtu {MAX_MTU} up master switch {cable}")
        self.callback(ip, f"-netns {self._name} link delete {port}")
        ip(f"{there} address add {address}/24 dev {device}")
        ip(f"{there} link set {device} up")
        return address

    def host(self, mtu: int = 1500) -> Host:
        name = f"{self._name}-{self._ports}"
        self._namespace(name)
        host = Host(
            name, self._plug("eth0", name, f"-netns {name}"), (self._name, f"port{self._ports}")
        )
        ip(f"-netns {name} link set eth0 mtu {mtu}")
        return host

"""A real Kubernetes cluster of one node, in a container on a network that leads nowhere."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..harness import ROOT, wait_until
from . import images
from .images import output

PACKAGES = "containerd containernetworking-plugins etcd-server iproute2 iptables nftables"


class Kubernetes(ExitStack):
    def start(self) -> None:
        self.name, kubelet = f"trackyard-test-{os.getpid()}", shutil.which("kubelet")
        assert kubelet, "kubelet is not installed"
        node = images.derive("node", images.base(), images.install(PACKAGES))
        output("docker", "network", "create", "--internal", self.name)
        self.callback(output, "docker", "network", "remove", self.name)
        # The node sees this folder as /shared.
        self.shared = Path(self.enter_context(tempfile.TemporaryDirectory()))
        mounts = {
            "/shared": self.shared,
            "/kubernetes": Path(kubelet).resolve().parent,
            "/node.sh": Path(__file__).with_name("node.sh"),
            "/fixtures": ROOT / "tests/fixtures",
        }
        flags = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        flags += ["--volume=/var/lib/containerd", "--volume=/var/lib/kubelet", "--tmpfs=/run:exec"]
        # The node gets less than --privileged, which fails where Docker itself lacks a capability.
        flags += [f"--cap-add={name}" for name in ["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE"]]
        flags += [f"--security-opt={o}=unconfined" for o in ["seccomp", "apparmor", "systempaths"]]
        flags += ["--cgroupns=private", "--shm-size=512m", "--hostname=node"]
        output(
            "docker",
            "run",
            "--detach",
            f"--name={self.name}",
            f"--network={self.name}",
            *flags,
            node,
            "bash",
            "/node.sh",
        )
        self.callback(output, "docker", "rm", "--force", "--volumes", self.name)

        network = json.loads(output("docker", "network", "inspect", self.name))[0]
        # Pods reach this process at the gateway's address.
        self.outside = network["IPAM"]["Config"][0]["Gateway"]
        self.address = self.inside("hostname", "-i")
        wait_until(lambda: "started" in self.inside("ls", "/"), "the API server", 300)
        self.config = Path(self.enter_context(tempfile.TemporaryDirectory()), "config")
        output("docker", "cp", f"{self.name}:/etc/kubernetes/super-admin.conf", self.config)
        wait_until(lambda: " Ready " in self.kubectl("get", "nodes"), "the node", 300)

    def inside(self, *command: object) -> str:
        return output("docker", "exec", self.name, *command)

    def load(self, image: str, *tags: str) -> None:
        pause = images.derive("pause", image, 'ENTRYPOINT ["sleep", "infinity"]')
        for tag in tags:
            output("docker", "tag", image, tag)
            self.callback(output, "docker", "rmi", tag)
        with subprocess.Popen(["docker", "save", pause, *tags], stdout=subprocess.PIPE) as save:
            load = [
                "docker",
                "exec",
                "-i",
                self.name,
                "ctr",
                "-n",
                "k8s.io",
                "images",
                "import",
                "-",
            ]
            subprocess.run(load, stdin=save.stdout, check=True)

    def kubectl(self, *arguments: object, stdin: str | None = None) -> str:
        return output("kubectl", "--kubeconfig", self.config, *arguments, stdin=stdin)

    def get(self, *arguments: object) -> Any:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def helm(self, *arguments: object, stdin: str | None = None) -> str:
        return output("helm", "--kubeconfig", self.config, *arguments, stdin=stdin)

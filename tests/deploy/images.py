"""Images from Debian's packages and this machine's tools, since no registry need be in reach."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from ..harness import ROOT

PREFIX = "trackyard-test"


def output(*command: object, stdin: str | None = None) -> str:
    done = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


def exists(tag: str) -> bool:
    return bool(output("docker", "images", "--quiet", tag))


def base() -> str:
    """Builds a Debian image that trusts the same certificate authorities as this machine."""
    if not exists(tag := f"{PREFIX}/base"):
        with tempfile.TemporaryDirectory() as folder:
            root, local = Path(folder, "root"), "usr/local/share/ca-certificates"
            output("debootstrap", "--variant=minbase", "bookworm", root)
            shutil.rmtree(root / "var/cache/apt")
            shutil.copytree(f"/{local}", root / local, dirs_exist_ok=True)
            output("tar", "-C", root, "-cf", f"{root}.tar", ".")
            output("docker", "import", f"{root}.tar", tag)
    return tag


def old_glibc() -> str:
    """Builds an image with glibc 2.28 and no other library, from conda-forge's copy of it."""
    if not exists(tag := f"{PREFIX}/glibc-2.28"):
        with tempfile.TemporaryDirectory() as folder:
            prefix, archive = Path(folder, "conda"), Path(folder, "root.tar")
            create = ["micromamba", "create", "--yes", "--channel=conda-forge", "--prefix", prefix]
            output(*create, "sysroot_linux-64=2.28")
            output("tar", "-C", prefix / "x86_64-conda-linux-gnu/sysroot", "-cf", archive, ".")
            output("docker", "import", archive, tag)
    return tag


def derive(name: str, parent: str, *lines: str, context: Path | None = None) -> str:
    tag, recipe = f"{PREFIX}/{name}", "\n".join([f"FROM {parent}", *lines])
    source = ["--file=-", context] if context else ["-"]
    output("docker", "build", "--network=host", "--tag", tag, *source, stdin=recipe)
    return tag


def install(packages: str) -> str:
    return f"RUN apt-get update && apt-get install -y --no-install-recommends {packages}"


def bases() -> dict[str, str]:
    """The Dockerfile's arguments. The CUDA target gets a base without CUDA."""
    toolchain = Path(output("rustc", "--print=sysroot"))
    copies = ["COPY bin /usr/local/bin", "COPY lib /usr/local/lib"]
    rust = derive("rust", base(), install("ca-certificates"), *copies, context=toolchain)
    return {"RUST_IMAGE": rust, "CPU_IMAGE": base(), "CUDA_IMAGE": base()}


def trackyard(target: str) -> str:
    arguments = [f"--build-arg={name}={image}" for name, image in bases().items()]
    tag = f"{PREFIX}/trackyard:{target}"
    output("docker", "build", "--network=host", "--target", target, "--tag", tag, *arguments, ROOT)
    return tag


def prometheus() -> str:
    """Builds a Prometheus image that starts as the official one does."""
    command = '["prometheus", "--config.file=/etc/prometheus/prometheus.yml"]'
    return derive("prometheus", base(), install("prometheus"), f"ENTRYPOINT {command}")

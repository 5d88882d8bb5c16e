"""The README's commands, as they stand, on clean images. They download Granite."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from ..common import answer
from ..harness import ROOT, TINY, Node, serve, wait_until
from . import images
from .images import output

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def block(word):
    [found] = [it for it in BLOCKS if word in it]
    return found


@contextmanager
def shell(image, *mounts):
    hub = [f"--env={name}" for name in os.environ if name.startswith("HF_HUB_")]
    flags = [*hub, *(f"--volume={it}:ro" for it in mounts), "--network=host", "--workdir=/root"]
    name = output("docker", "run", "--detach", "--init", *flags, image, "sleep", "infinity")
    try:
        yield lambda script: output("docker", "exec", name, "bash", "-ec", script)
    finally:
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)


def serve_and_use(run, server, program):
    run(f"setsid {server} >/log 2>&1 & echo $! >/pid")

    def is_ready():
        log = run("tail -20 /log; test -d /proc/$(cat /pid)")
        return re.search(r"router-\w+ is ready", log)

    wait_until(is_ready, "the router", 3600)
    commands = block("trackyard chat").replace("target/release/trackyard", program)
    shown = run(f"echo 'What is the capital of France?' | {{ {commands} }}")
    assert "Paris" in shown and "track-" in shown and '"chat.completion"' in shown
    run("kill $(cat /pid); while test -d /proc/$(cat /pid); do sleep 0.2; done")


@pytest.fixture(scope="module")
def archive():
    return Path(output(ROOT / "scripts/release"))


def test_the_wheel_and_the_archive_run_on_glibc_2_28(archive, tmp_path):
    [wheel], image = archive.parent.glob("*.whl"), images.old_glibc()
    assert "version 2.28" in output("docker", "run", "--rm", image, "/lib64/libc.so.6")
    folders = [f"UV_TOOL_DIR={tmp_path}/tools", f"UV_TOOL_BIN_DIR={tmp_path}/bin"]
    output("env", *folders, "uv", "tool", "install", "--offline", wheel)
    output("tar", "-xf", archive, "-C", tmp_path, "--strip-components=1")
    for binary in [tmp_path / "trackyard", (tmp_path / "bin/trackyard").resolve()]:
        mounts = [f"--volume={binary}:/trackyard:ro", f"--volume={TINY}:/model:ro"]
        under = ["docker", "run", "--rm", "--network=host", *mounts, image]
        flags = ["serve", "--model=/model", "--served-model-name=m", "--port=0", "--expert-nodes=1"]
        with Node(*flags, under=under, binary=Path("/trackyard")) as old, serve(TINY) as here:
            try:
                assert answer(old.ready()) == answer(here.ready())
            finally:
                old.stop()

    script = (
        f"source {tmp_path}/completions/trackyard.bash; COMP_WORDS=(trackyard jo); COMP_CWORD=1"
    )
    assert (
        output("bash", "-c", f"{script}; _trackyard trackyard jo trackyard; echo $COMPREPLY")
        == "join"
    )
    for name in ["serve", "join"]:
        unit = tmp_path / f"systemd/trackyard-{name}.service"
        unit.write_text(unit.read_text().replace("/usr/local/bin", str(tmp_path)))
        checked = subprocess.run(
            ["systemd-analyze", "verify", unit], capture_output=True, text=True
        )
        assert checked.returncode == 0 and unit.name not in checked.stderr, checked.stderr


def test_from_an_archive(archive):
    image = images.derive("user", images.base(), images.install("ca-certificates curl"))
    with shell(image, f"{archive}:/root/{archive.name}") as run:
        run(block("tar x"))
        serve_and_use(run, "trackyard serve", "trackyard")


def test_from_a_clone_and_from_a_git_url():
    image = images.derive("developer", images.bases()["RUST_IMAGE"], images.install("git"))
    with shell(image, f"{ROOT}/.git:/trackyard.git") as run:
        run("git clone /trackyard.git clone")
        serve_and_use(run, "clone/scripts/serve", "clone/target/release/trackyard")
        install = block("cargo install").replace("REPOSITORY_URL", "file:///trackyard.git")
        # Sharing the target folder only saves building the libraries twice.
        run(f"CARGO_TARGET_DIR=clone/target {install}")
        run("rm -r clone")
        serve_and_use(run, ".cargo/bin/trackyard serve", ".cargo/bin/trackyard")

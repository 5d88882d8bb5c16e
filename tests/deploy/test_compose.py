"""The images, and the Compose file on a real Docker engine."""

import json
import os
import subprocess

import pytest

from .. import shipped
from ..harness import FIXTURES, ROOT, TINY, free_port, request, wait_until
from ..streams import Streams
from . import images
from .images import output


def test_the_cuda_image_runs_unprivileged_and_says_what_it_lacks():
    image = images.trackyard("cuda")
    assert output("docker", "run", "--rm", "--entrypoint=id", image, "-u") == "10001"
    done = subprocess.run(
        ["docker", "run", "--rm", image, "doctor"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "libcuda" in done.stderr


@pytest.fixture
def compose(image, tmp_path, monkeypatch):
    settings = {"IMAGE": image, "PROMETHEUS_IMAGE": images.prometheus(), "TRACKYARD_THREADS": 1}
    first = "--no-build" if "IMAGE" in os.environ else "--build"
    settings |= images.bases() | {"PORT": free_port(), "PROMETHEUS_PORT": free_port()}
    for name, value in (settings | {"TRACKYARD_MODEL": f"/models/{TINY.name}"}).items():
        monkeypatch.setenv(name, str(value))
    mounted = {
        role: {"volumes": [f"{FIXTURES}:/models:ro"]} for role in ["router", "track", "expert"]
    }
    (tmp_path / "models.yaml").write_text(json.dumps({"services": mounted}))

    def compose(*arguments):
        files = ["--file", ROOT / "compose.yaml", "--file", tmp_path / "models.yaml"]
        return output("docker-compose", "--project-name", f"test{os.getpid()}", *files, *arguments)

    try:
        compose("up", "--detach", first)
        yield compose
    finally:
        compose("down", "--volumes")


def test_experts_are_scaled_and_killed_under_load(compose, cases):
    url, prometheus = (
        f"http://127.0.0.1:{os.environ[name]}" for name in ["PORT", "PROMETHEUS_PORT"]
    )

    def have_shards(count):
        status = json.loads(request(f"{url}/v1/cluster")[1])
        held = [node["shards"] for node in status["nodes"] if node["role"] == "expert"]
        return len(held) == count and all(held) and status["min_replicas"] == 2

    wait_until(lambda: "is ready" in compose("logs", "router"), "the router was ready")
    with Streams(url, cases, count=2) as streams:
        compose("up", "--detach", "--no-build", "--no-recreate", "--scale", "expert=4")
        streams.wait(lambda: have_shards(4), "four nodes had shards")
        streams.wait(lambda: shipped.query(prometheus, "sum(up)") == [6], "all were scraped")
        output("docker", "kill", compose("ps", "--quiet", "expert").split()[0])
        streams.wait(lambda: have_shards(3), "the copies were rebuilt")
        streams.flow()
    assert shipped.query(prometheus, "sum(trackyard_expert_tokens_total)")[0] > 0
    assert "TrackyardShardsMissing" in request(f"{prometheus}/api/v1/rules")[1]

"""The chart on real Kubernetes, under the restricted Pod Security level, with streams that must
all end as they do on one process."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from ..harness import FIXTURES, ROOT, TINY, request, run, wait_until
from ..hub import REPOSITORY, Hub
from ..private import Machine, proxy
from ..shipped import CHART
from ..streams import Streams
from .images import PREFIX, output
from .kubernetes import Kubernetes

IMAGE = f"{PREFIX}/release"
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "500Mi"}}}
VALUES = {
    "image": {"repository": IMAGE, "tag": "one"},
    "model": {
        "name": f"/models/{TINY.name}",
        "servedName": "m",
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "router": {"service": {"type": "NodePort"}, **SMALL},
    "tracks": SMALL,
    "experts": SMALL,
}


@pytest.fixture(scope="module")
def node(image):
    with Kubernetes() as node:
        node.start()
        node.load(image, f"{IMAGE}:one", f"{IMAGE}:two", "trackyard:0.1.0")
        yield node


class Release:
    def __init__(self, node, namespace):
        self.node, self.namespace = node, namespace

    def kubectl(self, *arguments, stdin=None):
        return self.node.kubectl("--namespace", self.namespace, *arguments, stdin=stdin)

    def get(self, *arguments):
        return self.node.get("--namespace", self.namespace, *arguments)

    def helm(self, *arguments, stdin=None):
        self.node.helm(
            "--namespace", self.namespace, *arguments, "--wait", "--timeout=8m", stdin=stdin
        )
        self.settle()

    def apply(self, *flags, values=VALUES):
        self.helm(
            "upgrade",
            "--install",
            "trackyard",
            CHART,
            *flags,
            "--values=-",
            stdin=json.dumps(values),
        )

    def claim(self, name, path):
        """Makes a volume and its claim for a folder on the node."""
        shared, own = (
            {"accessModes": ["ReadOnlyMany"], "storageClassName": ""},
            f"{self.namespace}-{name}",
        )
        volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": path}}
        claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": own}
        for kind, title, spec in [("", own, volume), ("Claim", name, claim)]:
            made = {
                "apiVersion": "v1",
                "kind": f"PersistentVolume{kind}",
                "metadata": {"name": title},
            }
            self.kubectl("create", "--filename=-", stdin=json.dumps(made | {"spec": shared | spec}))

    def roll_back(self, revision):
        """Rolls back as the manual says, by applying a revision's values again."""
        stored = ["--namespace", self.namespace, "get", "values", "trackyard", "--output=json"]
        self.apply(values=json.loads(self.node.helm(*stored, f"--revision={revision}")))

    def pods(self, role=None):
        return self.get(
            "pods", *([f"--selector=app.kubernetes.io/component={role}"] if role else [])
        )["items"]

    def settle(self):
        """Waits until just the wanted pods run, none of which may ever have crashed."""

        def is_settled():
            wanted = sum(d["spec"]["replicas"] for d in self.get("deployments")["items"])
            states = [pod["status"].get("containerStatuses", [{}])[0] for pod in self.pods()]
            assert not any(state.get("restartCount") for state in states)
            return len(states) == wanted and all(state.get("ready") for state in states)

        wait_until(is_settled, "the pods had settled", 480)

    @property
    def url(self):
        port = self.get("service/trackyard")["spec"]["ports"][0]["nodePort"]
        return f"http://{self.node.address}:{port}"

    def nodes(self, role):
        return [
            n
            for n in json.loads(request(f"{self.url}/v1/cluster")[1])["nodes"]
            if n["role"] == role
        ]

    def images(self):
        return {pod["spec"]["containers"][0]["image"] for pod in self.pods()}


@pytest.fixture
def release(node, request):
    """A release in its own namespace, which prints its pods' state after a failure."""
    failures = request.session.testsfailed
    release = Release(node, request.node.name.replace("_", "-")[:40].strip("-"))
    node.kubectl("create", "namespace", release.namespace)
    node.kubectl(
        "label", "namespace", release.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    release.claim("models", "/fixtures")
    yield release
    if request.session.testsfailed > failures:
        print(release.kubectl("get", "pods,events"))
        for pod in [pod for pod in release.pods() if pod["status"]["phase"] == "Running"]:
            print(release.kubectl("logs", "--prefix", "--tail=10", pod["metadata"]["name"]))
    node.kubectl("delete", "namespace", release.namespace, "--wait=false")


@contextmanager
def timed(what, streams):
    began = time.monotonic()
    yield
    streams.flow()
    times = sorted(at for stream in streams.streams for at in stream.times if at > began)
    pause = max(after - before for before, after in itertools.pairwise(times))
    print(f"{what}: {time.monotonic() - began:.0f} s, with at most {pause:.1f} s without a token")


def test_scaling_losing_pods_upgrading_and_rolling_back(release, cases):
    values = VALUES | {
        "expertPools": [{"name": "cpu"}, {"name": "spot", "replicas": 1, "preemptible": True}]
    }
    release.apply(values=values)
    experts, secret = release.nodes("expert"), release.get("secret/trackyard-tls")["data"]
    assert {n["name"] for n in experts} == {
        pod["metadata"]["name"] for pod in release.pods("expert")
    }
    assert {(n["host"], n["memory_bytes"]) for n in experts} == {("node", 400 << 20)}
    assert sum(n["preemptible"] for n in experts) == 1
    assert all(
        b["status"]["disruptionsAllowed"] == 1 for b in release.get("poddisruptionbudgets")["items"]
    )
    links = json.loads(run("doctor", "--url", release.url, "--json").stdout)["links"]
    assert len(links) == 4 and all(1420 <= link["mtu"] <= 1454 for link in links)

    def have_shards(count):
        return [bool(n["shards"]) for n in release.nodes("expert")] == [True] * count

    with Streams(release.url, cases, count=2) as streams:
        with timed("kubectl scale", streams):
            release.kubectl("scale", "deployment/trackyard-expert-cpu", "--replicas=3")
            streams.wait(lambda: have_shards(4), "the new pod had shards")
        for role in ["expert", "track", "router", "etcd"]:
            with timed(f"a deleted {role} pod", streams):
                release.kubectl("delete", "pod", release.pods(role)[0]["metadata"]["name"])
                release.settle()
        with timed("helm upgrade", streams):
            release.apply("--set=image.tag=two", values=values)
        assert release.images() == {f"{IMAGE}:two"} and len(release.pods("expert")) == 4
        assert release.get("secret/trackyard-tls")["data"] == secret
        with timed("rollback", streams):
            release.roll_back(1)
        assert release.images() == {f"{IMAGE}:one"} and len(release.pods("expert")) == 4


def test_one_gpu_is_upgraded_while_requests_wait(node, release, cases):
    """The node claims a GPU that the scheduler counts, while the track computes on the CPU."""
    capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    node.kubectl("patch", "node/node", "--subresource=status", "--patch", capacity)
    flags = ["--values", ROOT / "k8s/values-gpu.yaml", "--set=tracks.device=cpu,experts.replicas=2"]
    release.apply(*flags)
    [track] = release.pods("track")
    assert track["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    with Streams(release.url, cases, count=2) as streams:
        with timed("helm upgrade with one GPU", streams):
            release.apply(*flags, "--set=image.tag=two")
        assert release.images() == {f"{IMAGE}:two"}
        with timed("rollback with one GPU", streams):
            release.roll_back(1)


def test_another_model_from_the_hub_and_back(node, release):
    release.kubectl(
        "create", "secret", "generic", "keys", "--from-literal=api-key=k", "--from-literal=token=t"
    )
    with Hub(FIXTURES / "pt-moe", node.outside) as hub:
        values = VALUES | {"apiKey": {"secret": "keys"}, "hubToken": {"secret": "keys"}}
        values["env"] = {"HF_ENDPOINT": hub.url}
        release.apply(values=values)
        url = release.url

        def answer(key="k"):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
            return client.completions.create(
                model="m", prompt="a", temperature=0, logprobs=1
            ).choices

        first = answer()
        with pytest.raises(openai.AuthenticationError):
            answer("wrong")
        with ThreadPoolExecutor() as pool:
            change = f"--set=model.name={REPOSITORY},model.tracks=2"
            changing, seen = pool.submit(release.apply, change, values=values), []
            while not changing.done():
                began = time.monotonic()
                try:
                    outcome = answer()
                except openai.InternalServerError as error:
                    outcome = error.status_code
                seen.append((outcome, time.monotonic() - began))
                time.sleep(0.2)
            changing.result()
        second, outcomes = answer(), [outcome for outcome, _ in seen]
        assert all(outcome in [first, second, 503] for outcome in outcomes)
        refused, longest = outcomes.count(503), max(seconds for _, seconds in seen)
        print(f"another model: {refused} of {len(seen)} got a 503, and one took {longest:.1f} s")
        # Old routers may refuse. A new one holds its requests, so that none fails once it answers.
        assert outcomes[0] == first and outcomes[-1] == second and refused < len(seen) / 4
        assert second != first and len(release.pods("track")) == 2
        assert hub.resolver.tokens == {"Bearer t"} and hub.storage.tokens == {None}
        # A group's new pod can only wait as a spare, and the rollout must go on all the same.
        release.kubectl("rollout", "restart", "deployment/trackyard-track")
        release.kubectl("rollout", "status", "deployment/trackyard-track", "--timeout=5m")
        assert answer() == second
        release.roll_back(1)
        assert answer() == first


def test_private_pods_serve_a_proxy_and_retire(node, release, image, cases):
    """The node claims TPMs that the scheduler counts, while pods reach swtpm beside the policy."""
    capacity = json.dumps({"status": {"capacity": {"devic.es/tpm": "9"}}})
    node.kubectl("patch", "node/node", "--subresource=status", "--patch", capacity)
    with Machine(node.shared) as machine:
        binary = machine.folder / "trackyard"
        output(
            "docker",
            "run",
            "--rm",
            "--user=0",
            f"--volume={machine.folder}:/out",
            "--entrypoint=cp",
            image,
            "/usr/local/bin/trackyard",
            "/out",
        )
        policy = machine.policy(TINY, "--binary", binary)
        output("ln", machine.socket, policy.parent)
        output("chmod", "-R", "a+rwX", policy.parent)
        release.claim("policy", f"/shared/{policy.parent.relative_to(node.shared)}")
        source = {"configMap": None, "persistentVolumeClaim": {"claimName": "policy"}}
        values = VALUES | {"private": {"policy": source, "tpm": "/policy/tpm", "retireSeconds": 60}}
        release.apply("--values", ROOT / "k8s/values-private.yaml", values=values)
        first = {it["id"] for role in ["track", "expert"] for it in release.nodes(role)}

        def are_all_new():
            ids = {it["id"] for role in ["track", "expert"] for it in release.nodes(role)}
            return len(ids - first) == len(first)

        with (
            proxy(release.url, policy) as front,
            Streams(front.ready().url, cases, 2) as streams,
            timed("all nodes retire", streams),
        ):
            streams.wait(are_all_new, "all nodes had retired", 240)


def test_the_plain_manifests_pass_the_api_server(release, tmp_path):
    run("certs", tmp_path).check_returncode()
    release.kubectl("create", "secret", "generic", "trackyard-tls", f"--from-file={tmp_path}")
    release.kubectl("apply", "--filename", ROOT / "k8s/manifests.yaml")
    release.kubectl("rollout", "status", "deployment/trackyard-etcd", "--timeout=2m")
    # The other pods would need the hub and more cores, but Pod Security has admitted them.
    wait_until(lambda: len(release.pods()) == 6, "all pods were made")

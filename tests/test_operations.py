"""What an orchestrator and an operator rely on: probes, restarts, certificates, logs, `doctor`."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from . import network, quota
from .common import answer
from .harness import TINY, Cluster, request, run, serve, wait_until_settled
from .hub import REPOSITORY, Hub
from .streams import Streams


def probes(node):
    return [request(f"{node.url}/{path}")[0] for path in ["healthz", "readyz/node", "readyz"]]


def test_a_nodes_own_readiness_waits_for_no_other_node(cluster):
    router = cluster.router(TINY, "--tracks=2")
    assert probes(router) == [200, 503, 503]
    cluster.etcd()
    spare = cluster.node("track")
    for node in [router, spare]:
        node.wait(lambda node=node: probes(node) == [200, 200, 503], "it had done its part")
    cluster.node("track")
    expert = cluster.node("expert")
    router.ready()
    expert.kill()
    router.wait(lambda: probes(router) == [200, 200, 503], "it missed its shards")


def test_a_new_router_holds_requests_until_the_cluster_is_whole(cluster, expected):
    cluster.etcd()
    router = cluster.router(TINY, "--start-wait=60")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(answer, router)
        router.wait(lambda: router.metric("num_requests_waiting") == 1, "it was held")
        cluster.node("track").ready()
        cluster.node("expert")
        assert held.result() == expected


def test_a_router_restarts_with_the_commit_that_its_cluster_serves(cluster, tmp_path):
    etcd = cluster.etcd()
    with Hub(TINY) as hub:

        def start(home, *flags):
            env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / home)}
            return cluster.router(REPOSITORY, *flags, env=env)

        def revision(router):
            router.wait_for_log("waiting for a track")
            return router.status()["revision"]

        first = revision(old := start("a"))
        hub.main = "b" * 40
        assert revision(second := start("b")) == first != hub.main
        second.stop()
        # In an upgrade, etcd returns empty and the new router may find it first.
        etcd.kill()
        with old.frozen():
            new = start("c", "--start-wait=60")
            cluster.etcd("empty")
            time.sleep(3)
        assert revision(new) == first
        assert revision(start("d", "--replace-model")) == hub.main


def issue(authority, folder, name="node.trackyard.internal"):
    """Issues certificates as cert-manager and the kubelet do: it writes new files, and then
    switches one link to them."""

    def openssl(command, *arguments):
        subprocess.run(["openssl", *command.split(), *arguments], check=True, capture_output=True)

    new = "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    key, certificate = authority.with_suffix(".key"), authority.with_suffix(".crt")
    if not key.exists():
        openssl(f"{new} -subj /CN={authority.name}", "-keyout", key, "-out", certificate)
    files = folder / f"..{authority.name}"
    files.mkdir(parents=True)
    (files / "ca.crt").write_bytes(certificate.read_bytes())
    leaf = f"-subj /CN=node -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE"
    written = ["-keyout", files / "tls.key", "-out", files / "tls.crt"]
    openssl(f"{new} {leaf}", "-CA", certificate, "-CAkey", key, *written)
    (folder / "..next").symlink_to(files)
    (folder / "..next").replace(folder / "..data")
    for file in {"ca.crt", "tls.crt", "tls.key"} - {path.name for path in folder.iterdir()}:
        (folder / file).symlink_to(f"..data/{file}")
    return folder


def test_running_nodes_take_up_new_certificates(cluster, cases, tmp_path):
    cluster.tls_dir = issue(tmp_path / "old", tmp_path / "tls")
    cluster.etcd()
    nodes = router, _, expert = cluster.router(TINY), cluster.node("track"), cluster.node("expert")
    with Streams(router.ready().url, cases, count=2) as streams:
        (cluster.tls_dir / "tls.key").write_text("half written")
        expert.wait_for_log("keeping the old certificates.*tls.key")
        issue(tmp_path / "new", cluster.tls_dir)
        for node in nodes:
            node.wait_for_log("renewed certificates")
        # The newcomer knows only the new authority. The old nodes both call it and are called by
        # it.
        newcomer = cluster.node("expert")
        wait_until_settled(router, [expert, newcomer], 2)
        assert newcomer.metric("shards_loaded_total", **{"from": "peer"}) > 0
        expert.stop()
        streams.flow()


def test_another_client_of_the_same_authority_is_no_peer(cluster, tmp_path):
    cluster.tls_dir = issue(tmp_path / "shared", tmp_path / "ours")
    cluster.etcd()
    track = cluster.node("track")
    theirs = issue(tmp_path / "shared", tmp_path / "theirs", name="other.example")
    router = cluster.node("router", "--model", TINY, "--port=0", tls_dir=theirs)
    track.wait_for_log('no link with.*not valid for name "node.trackyard.internal"')
    assert router.metric("tracks") == 0


def test_one_id_follows_a_request_through_json_logs(cluster):
    cluster.etcd()
    router, track = (
        cluster.router(TINY, "--log-format=json"),
        cluster.node("track", "--log-format=json"),
    )
    cluster.node("expert")

    def send(**headers):
        create = router.ready().client().completions.with_raw_response.create
        options = {"max_tokens": 5, "extra_body": {"ignore_eos": True}, "extra_headers": headers}
        response = create(model="m", prompt="a secret", **options)
        assert response.parse().id == f"cmpl-{response.headers['x-request-id']}"
        return response.headers["x-request-id"]

    ids = [send(**{"X-Request-Id": "trace-7"}), send(**{"X-Request-Id": 'x" forged="1'}), send()]
    assert ids[0] == "trace-7" and len(ids[1]) == len(ids[2]) == 32 and ids[1] != ids[2]
    for node in [router, track]:
        node.wait_for_log(ids[2])
        lines = [json.loads(line) for line in node.log().splitlines()]
        logged = [
            (line["request_id"], line["generated_tokens"]) for line in lines if "outcome" in line
        ]
        assert logged == [(id, 5) for id in ids] and "secret" not in node.log()
    last = json.loads(run("serve", "--model=/nowhere", "--port=0", "--log-format=json").stderr)
    assert last["level"] == "ERROR" and "/nowhere" in last["message"]


def doctor(router, *flags):
    done = run("doctor", "--url", router.url, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def places(report, word):
    return [place for f in report["findings"] if word in f["problem"] for place in f["places"]]


def test_doctor_measures_every_link_that_tokens_take():
    with serve(TINY, "--expert-nodes=2", "--tracks=2", "--api-key=key") as node:
        assert "401" in run("doctor", "--url", node.ready().url).stderr
        report = doctor(node, "--api-key=key")
        roles = sorted(
            (link["from"].split("-")[0], link["to"].split("-")[0]) for link in report["links"]
        )
        assert roles == [("router", "track"), *[("track", "expert")] * 4, ("track", "track")]
        assert all(
            link["mtu"] > 5000 and link["send_bytes_per_second"] > 0 for link in report["links"]
        )
        assert len(report["hosts"]) == 5 and not places(report, "Not measured")


@pytest.mark.skipif(not network.is_possible(), reason="it needs root, ip and nft")
def test_doctor_names_a_bad_link_and_a_throttled_node():
    with network.Network() as bridge, Cluster(bridge.address) as cluster, ExitStack() as stack:
        cluster.etcd()
        router, hosts = cluster.router(TINY), [bridge.host(mtu) for mtu in [1450, 1450, 1300]]
        track, throttled, lossy = (
            host.node(cluster, role, "--udp-buffer=208KiB")
            for host, role in zip(hosts, ["track", "expert", "expert"], strict=True)
        )
        wait_until_settled(router, [throttled, lossy], 2)
        # On a busy machine, work reaches the node too slowly to use up a larger quota.
        quota.cap(stack, throttled, cores=0.02, period_us=100_000)
        answer(router)
        with hosts[2].dropping("meta l4proto udp numgen random mod 100 < 5"):
            report = doctor(router)
        link = f"{track.id} → {lossy.id}"
        for word in ["MTU", "are lost"]:
            assert link in places(report, word) and f"router → {track.id}" not in places(
                report, word
            )
        assert throttled.id in places(report, "CPU limit")
        mtus = {link["to"]: link["mtu"] for link in report["links"]}
        # A veth takes four bytes more, for a VLAN tag.
        assert 1420 <= mtus[track.id] <= 1454 and mtus[lossy.id] <= 1304
        [host] = [host for host in report["hosts"] if host["node"] == throttled.id]
        assert host["cpu_limit"] == 0.02 and host["socket"]["receive_buffer_bytes"] == 208 << 10
        text = run("doctor", "--url", router.url).stdout
        assert "208.0 KiB" in text and "Fix: remove the CPU limit" in text

"""etcd's outages and losses under steady streams, its quota, and its TLS and passwords."""

import base64
import json
import subprocess
import time

import pytest

from .common import answer, refusal
from .harness import (
    TINY,
    Process,
    environment,
    free_port,
    request,
    run,
    wait_until,
    wait_until_settled,
)
from .streams import Streams

LEASE_SECONDS = 5


def records(cluster):
    """The keys of whole records, and the names of the digests."""
    stored = cluster.etcd_contents()
    batches = [json.loads(value)["digests"] for key, value in stored.items() if "/digests/" in key]
    return {key for key in stored if "/digests/" not in key and "/changes/" not in key}.union(
        *batches
    )


@pytest.mark.parametrize("how", ["restart", "freeze", "lose the data"])
def test_etcd_is_away_for_longer_than_a_lease(cluster, cases, how):
    etcd, router = cluster.etcd(), cluster.router(TINY, "--replicas=1", "--rebalance=0")
    cluster.node("track", "--threads=1")
    experts = [cluster.node("expert", "--threads=1") for _ in range(2)]
    wait_until_settled(router, experts, 1)
    with Streams(router.url, cases) as streams:
        keys, loads = (
            records(cluster),
            [e.metric("shards_loaded_total") for e in experts],
        )
        with etcd.frozen():
            if how != "freeze":
                etcd.kill()
            time.sleep(LEASE_SECONDS + 2)
            assert router.status()["etcd_outage"]
            streams.flow()
        if how != "freeze":
            cluster.etcd("etcd" if how == "restart" else "empty")
        streams.wait(lambda: not router.status()["etcd_outage"], "the outage to end")
        streams.wait(lambda: records(cluster) == keys, "all records to return")
        assert [expert.metric("shards_loaded_total") for expert in experts] == loads

        experts.append(cluster.node("expert", "--threads=1"))
        wait_until_settled(router, experts, 1)
        streams.flow()


def test_a_node_drains_while_etcd_is_down(cluster, cases):
    etcd, router, _ = cluster.etcd(), cluster.router(TINY), cluster.node("track", "--threads=1")
    experts = [cluster.node("expert", "--threads=1") for _ in range(2)]
    wait_until_settled(router, experts, 2)
    with Streams(router.url, cases) as streams:
        etcd.kill()
        experts[0].stop()
        assert "stops after waiting" not in experts[0].log()
        streams.flow()


def test_a_filling_etcd_is_reported_and_left_to_its_operator(cluster, expected, monkeypatch):
    quota = 4 << 20
    monkeypatch.setenv("ETCD_QUOTA_BACKEND_BYTES", str(quota))
    cluster.etcd()
    router, _, _ = cluster.router(TINY), cluster.node("track"), cluster.node("expert")
    router.ready().wait(lambda: router.samples("etcd_bytes"), "etcd was measured")
    assert router.metric("etcd_quota_bytes") == quota and not router.status()["etcd_warning"]

    def fill():
        body = {"key": "eA==", "value": base64.b64encode(bytes(50_000)).decode()}
        status, _ = request(f"{cluster.etcd_url}/v3/kv/put", json.dumps(body).encode())
        # Hashing commits the write, which only then counts towards the size.
        cluster.etcd_call("maintenance/hash")
        return status == 200

    def wait_for_report(problem):
        router.wait(lambda: problem in (router.status()["etcd_warning"] or ""), problem)
        return run("status", "--url", router.url).stdout

    while int(cluster.etcd_call("maintenance/status")["dbSize"]) < 0.82 * quota:
        assert fill()
    assert "nearly full" in wait_for_report("nearly full") and router.metric("etcd_full") == 0
    while fill():
        pass
    assert "etcdctl alarm disarm" in wait_for_report("NOSPACE") and router.metric("etcd_full") == 1
    findings = json.loads(run("doctor", "--json", "--url", router.url).stdout)["findings"]
    assert any("NOSPACE" in it["problem"] and "compact" in it["fix"] for it in findings)
    assert answer(router) == expected

    # The first revision is still there, so nothing has compacted this etcd.
    revision = cluster.etcd_call("kv/range", key="eA==", revision=1)["header"]["revision"]
    for command in [f"compact {revision} --physical", "defrag --cluster", "alarm disarm"]:
        command = ["etcdctl", "--endpoints", cluster.etcd_url, *command.split()]
        subprocess.run(command, check=True, env=environment(None))
    cluster.node("expert").ready()
    router.wait(lambda: not router.status()["etcd_warning"], "the warning had gone")


def certificate(folder, name, authority=None):
    """Returns the paths of the certificate and its key."""
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    command = (
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    )
    command = [*command.split(), "-out", paths[0], "-keyout", paths[1]]
    if authority:
        command += ["-CA", authority[0], "-CAkey", authority[1]]
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    subprocess.run(command, check=True, capture_output=True)
    return paths


class SecureEtcd:
    """Three members that ask for a client certificate, with a user for the default cluster."""

    def __init__(self, cluster):
        self.cluster, self.authority = cluster, certificate(cluster.folder, "authority")
        self.server = certificate(cluster.folder, "server", self.authority)
        self.client = certificate(cluster.folder, "client", self.authority)
        self.urls, self.peers = (
            [f"https://127.0.0.1:{free_port()}" for _ in range(3)] for _ in "ab"
        )
        cluster.etcd_url = ",".join(self.urls)
        self.members = [self.start(index) for index in range(3)]
        for member in self.members:
            member.wait_for_log("ready to serve client requests")
        for command in [
            "user add root:root-password",
            "user grant-role root root",
            "user add trackyard:secret",
            "role add trackyard",
            "role grant-permission trackyard --prefix readwrite /trackyard/default/",
            "user grant-role trackyard trackyard",
            "auth enable",
        ]:
            tls = ["--cacert", self.authority[0], "--cert", self.client[0], "--key", self.client[1]]
            command = ["etcdctl", "--endpoints", self.urls[0], *tls, *command.split()]
            subprocess.run(command, check=True, env=environment(None))

    def start(self, index):
        flags = {
            "name": index,
            "data-dir": self.cluster.folder / f"etcd-{index}",
            "initial-cluster": ",".join(f"{name}={url}" for name, url in enumerate(self.peers)),
            "auth-token-ttl": 2,
        }
        flags |= dict.fromkeys(["listen-client-urls", "advertise-client-urls"], self.urls[index])
        flags |= dict.fromkeys(
            ["listen-peer-urls", "initial-advertise-peer-urls"], self.peers[index]
        )
        for side in ["", "peer-"]:
            flags |= {f"{side}cert-file": self.server[0], f"{side}key-file": self.server[1]}
            flags |= {
                f"{side}trusted-ca-file": self.authority[0],
                f"{side}client-cert-auth": "true",
            }
        return self.cluster.enter_context(
            Process("etcd", *(f"--{k}={v}" for k, v in flags.items()))
        )

    def variables(self, **changes):
        settings = {"CA": self.authority[0], "CERT": self.client[0], "KEY": self.client[1]}
        settings |= {"USER": "trackyard", "PASSWORD": "secret", **changes}
        return {f"TRACKYARD_ETCD_{name}": str(value) for name, value in settings.items() if value}


def test_three_members_with_tls_and_a_password_are_lost_in_turn(cluster, cases):
    etcd = SecureEtcd(cluster)
    env = etcd.variables()
    router, _ = cluster.router(TINY, env=env), cluster.node("track", "--threads=1", env=env)
    experts = [cluster.node("expert", "--threads=1", env=env)]
    wait_until_settled(router, experts, 2)

    router.wait(lambda: router.samples("etcd_quota_bytes"), "etcd's quota was known")

    def change_the_placement():
        experts.append(cluster.node("expert", "--threads=1", env=env))
        wait_until_settled(router, experts, 2)

    with Streams(router.url, cases, count=2):
        for index in [0, 1]:
            etcd.members[index].kill()
            change_the_placement()
            etcd.start(index).wait_for_log("ready to serve client requests")
        with etcd.members[2].frozen():
            change_the_placement()

    stranger = certificate(cluster.folder, "stranger")
    for changes, named in [
        ({"PASSWORD": "wrong"}, "invalid user ID or password"),
        ({"USER": None, "PASSWORD": None}, "permission denied"),
        ({"CA": stranger[0]}, "invalid peer certificate"),
    ]:
        node = cluster.node("expert", env=etcd.variables(**changes))
        wait_until(lambda: named in request(f"{node.url}/readyz")[1], named)  # noqa: B023
        node.kill()
    assert "secret" not in router.log() + str(router.status())


def test_flags_for_etcd_that_cannot_work_are_refused(cluster):
    authority = certificate(cluster.folder, "authority")
    start = ("expert", "--tls-dir", cluster.tls_dir)
    secure = (*start, f"--etcd=https://127.0.0.1:{free_port()}")
    assert "cannot read missing.crt" in refusal(*secure, "--etcd-ca=missing.crt")
    assert "etcd at https:" in refusal(
        *secure, "--etcd-cert", authority[0], "--etcd-key", authority[0]
    )
    assert "HTTPS" in refusal(*start, "--etcd", cluster.etcd_url, "--etcd-ca", authority[0])

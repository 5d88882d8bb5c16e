"""Partitions and packet loss between hosts in network namespaces, under steady streams."""

from contextlib import ExitStack

import pytest

from . import network
from .harness import TINY, Cluster, free_port, run, wait_until_settled
from .streams import Streams

pytestmark = pytest.mark.skipif(not network.is_possible(), reason="it needs root, ip and nft")


@pytest.fixture
def hosts():
    """Starts tracks and three expert nodes, each on a host of its own."""
    with network.Network() as bridge, Cluster(bridge.address) as cluster:

        def start(replicas, tracks=1):
            cluster.etcd()
            router = cluster.router(TINY, "--replicas", replicas)
            roles = ["track"] * tracks + ["expert"] * 3
            placed = [(host := bridge.host(), host.node(cluster, r, "--threads=1")) for r in roles]
            wait_until_settled(router, [node for _, node in placed[tracks:]], replicas)
            router.wait(lambda: router.metric("tracks") == tracks, "all tracks were there")
            return cluster, router, placed[:tracks], placed[tracks:]

        yield start


def wait_for_more(streams, node, metric):
    before = node.metric(metric)
    streams.wait(lambda: node.metric(metric) > before + 100, f"more {metric}")


@pytest.mark.parametrize(("lost", "replicas"), [("calls", 2), ("replies", 2), ("calls", 1)])
def test_a_one_way_partition_between_a_track_and_an_expert_node(hosts, cases, lost, replicas):
    _, router, [(track_host, track)], [(expert_host, expert), *_] = hosts(replicas)
    deaf, muted = (expert_host, track_host) if lost == "calls" else (track_host, expert_host)
    with Streams(router.url, cases) as streams:
        with deaf.dropping(f"ip saddr {muted.address}"):
            # The controller still reaches the node, and must learn from the track that it is of no
            # use.
            streams.wait(lambda: expert.metric("shards_held") == 0, "its shards to move")
            assert router.status()["min_replicas"] == replicas
            streams.flow()
        wait_for_more(streams, expert, "expert_pairs_total")
    assert track.metric("dispatch_retries_total") > 0


def test_a_one_way_partition_between_the_router_and_a_track(hosts, cases):
    _, router, [(host, track), _], _ = hosts(2, tracks=2)
    with Streams(router.url, cases) as streams:
        with host.dropping("meta l4proto udp"):
            streams.wait(lambda: router.metric("tracks") == 1, "the loss to be seen")
            streams.flow()
        wait_for_more(streams, track, "track_tokens_total")
    assert router.metric("resumptions_total") > 0


def test_a_track_that_alone_is_cut_off_from_a_shard_gives_up_its_streams(hosts, cases):
    _, router, [(host, track), _], [(expert_host, _), *_] = hosts(1, tracks=2)
    with Streams(router.url, cases) as streams:
        with host.dropping(f"ip saddr {expert_host.address}"):
            streams.flow()
        wait_for_more(streams, track, "track_tokens_total")
    assert router.metric("resumptions_total") > 0


def test_a_controller_that_reaches_no_node_gives_way():
    with network.Network() as bridge, Cluster(bridge.address) as cluster:
        cluster.etcd()
        host, naming = bridge.host(), ("--model", TINY, "--replicas=1")
        under = ["ip", "netns", "exec", host.name]
        cluster.node("router", *naming, under=under).wait_for_log("is the controller")
        router, _ = cluster.router(TINY, "--replicas=1"), bridge.host().node(cluster, "track")
        experts = [bridge.host().node(cluster, "expert")]
        wait_until_settled(router, experts, 1)
        with host.dropping("meta l4proto udp"):
            router.wait(lambda: router.status()["controller"] == router.id, "it had taken over")
            wait_until_settled(router, [*experts, bridge.host().node(cluster, "expert")], 1)


def test_two_percent_of_all_packets_are_lost(hosts, cases):
    _, router, tracks, experts = hosts(2)
    with Streams(router.url, cases) as streams, ExitStack() as faults:
        for host, _ in tracks + experts:
            faults.enter_context(host.dropping("numgen random mod 100 < 2"))
        streams.flow()
        experts.pop()[1].stop()
        streams.flow()


def test_a_track_that_is_cut_off_from_etcd_follows_the_moves_and_a_compaction(hosts, cases):
    cluster, router, [(host, track)], [(_, leaving), *staying] = hosts(1)
    port = cluster.etcd_url.rpartition(":")[2]
    with Streams(router.url, cases) as streams:
        with host.dropping(f"tcp sport {port}"):
            track.wait_for_log("lost etcd")
            leaving.stop()
            streams.flow()
            revision = cluster.etcd_call("kv/range", key="AA==")["header"]["revision"]
            cluster.etcd_call("kv/compaction", revision=revision, physical=True)
        joining = staying[0][0].node(cluster, "expert", "--threads=1").ready()
        wait_for_more(streams, joining, "expert_pairs_total")


def test_doctor_names_a_node_that_listens_on_loopback():
    with network.Network() as bridge, Cluster(bridge.address) as cluster:
        cluster.etcd()
        router = cluster.router(TINY)
        # The router dials this port on its own loopback, so it must be one that nothing has there.
        listen = f"--listen=127.0.0.1:{free_port()}"
        node = cluster.node("expert", listen, under=bridge.host().enter)
        router.wait_for_log(f"no link to {node.id}")
        advice = run("doctor", "--url", router.url).stdout
        assert "--listen 0.0.0.0:PORT" in advice and "UDP reaches" not in advice

"""A copy of the weights that differs from the first one loaded is never served."""

import base64
import json
import shutil

import pytest

from .common import answer, copy_of_tiny, edit_tensor
from .harness import Cluster, request, serve, wait_until_settled
from .streams import Streams

EXPERTS = "model.layers.1.block_sparse_moe.input_linear.weight"
QUERIES = "model.layers.1.self_attn.q_proj.weight"
SHARD = "expert 0 of layer 1"
# `BYTE` is the upper byte of a weight that the folder's fingerprint does not sample.
BYTE, SIGN = 401, 0x80


def flip(model, tensor, at=BYTE):
    edit_tensor(model, tensor, lambda data: data[:at] + bytes([data[at] ^ SIGN]) + data[at + 1 :])


def refused(node):
    return {s.labels["from"]: s.value for s in node.samples("shards_refused_total") if s.value}


def start(cluster, model, *flags):
    router = cluster.router(model, "--rebalance=0", *flags)
    nodes = cluster.node("track", "--threads=1"), cluster.node("expert", "--threads=1")
    return router, *nodes


def wait_for_refusal(router, model):
    router.wait_for_log(f"cannot load them: the copy of {SHARD} in {model} differs")
    router.wait(lambda: router.metric("shards_missing") == 1, "the good shards were loaded")
    assert request(f"{router.url}/readyz")[0] == 503


def test_a_flipped_bit_is_refused_after_a_restart_of_everything(cluster, expected, tmp_path):
    model, etcd = copy_of_tiny(tmp_path), cluster.etcd()
    nodes = start(cluster, model)
    nodes[0].ready()
    for node in nodes:
        node.stop()
    etcd.kill()
    flip(model, EXPERTS)

    cluster.etcd()
    router, _, _ = start(cluster, model)
    wait_for_refusal(router, model)
    flip(model, EXPERTS)
    assert answer(router.ready()) == expected


def test_digests_outlive_etcds_data_until_a_new_weights_version(cluster, expected, tmp_path):
    model, etcd = copy_of_tiny(tmp_path), cluster.etcd()
    router, track, expert = start(cluster, model)
    router.ready()
    etcd.kill()
    expert.kill()
    flip(model, EXPERTS)
    cluster.etcd("empty")
    expert = cluster.node("expert", "--threads=1")
    wait_for_refusal(router, model)

    router = cluster.router(model, "--replace-model", "--weights-version=2")
    assert [node.process.wait(60) for node in (track, expert)] == [1, 1]
    cluster.node("track", "--threads=1")
    cluster.node("expert", "--threads=1")
    with serve(model) as changed:
        assert answer(router.ready()) == answer(changed.ready()) != expected


def test_a_peers_good_copy_replaces_a_bad_one_in_the_cache(cluster, expected, tmp_path):
    model, cache = copy_of_tiny(tmp_path), f"--cache-dir={tmp_path / 'cache'}"
    flip(model, EXPERTS)
    with Cluster() as earlier:
        earlier.etcd()
        earlier.router(model)
        earlier.node("expert", cache).ready()
    flip(model, EXPERTS)

    cluster.etcd()
    router, _, first = start(cluster, model)
    router.ready()
    shutil.rmtree(model)
    second = cluster.node("expert", cache)
    wait_until_settled(router, [first, second], 2)
    first.stop()
    assert refused(second) == {"cache": 1} and answer(router) == expected
    second.wait_for_log(rf"the copy of {SHARD} in {tmp_path}/cache/\S+/0-1-0.shard differs")


def test_a_peers_bad_copy_is_refused(cluster, tmp_path):
    """The peer follows another etcd, so that like the first release it sees no digests."""
    model, _ = copy_of_tiny(tmp_path), cluster.etcd()
    cluster.router(model)
    cluster.node("expert").ready().stop()
    flip(model, EXPERTS)
    with Cluster() as other:
        other.tls_dir, _ = cluster.tls_dir, other.etcd()
        other.router(model)
        peer = other.node("expert").ready()
        shutil.rmtree(model)
        key = f"/trackyard/default/nodes/{peer.id}"
        shards = [{"track": 0, "layer": layer, "experts": [*range(7)]} for layer in range(3)]
        record = json.dumps(json.loads(other.etcd_contents()[key]) | {"shards": shards})
        key, value = (base64.b64encode(text.encode()).decode() for text in (key, record))
        cluster.etcd_call("kv/put", key=key, value=value)

        node = cluster.node("expert", f"--cache-dir={tmp_path / 'cache'}")
        node.wait_for_log(f"the copy of {SHARD} on {peer.id} differs")
        node.wait(lambda: node.metric("shards_held") == 20, "the good shards were loaded")
        assert refused(node).keys() == {"peer"} and node.metric("shards_loaded_total") == 20


def test_a_peers_good_copy_replaces_a_bad_one_in_the_checkpoint(cluster, cases, tmp_path):
    model, _ = copy_of_tiny(tmp_path), cluster.etcd()
    router, _ = cluster.router(model), cluster.node("track", "--threads=1")
    # The peer is slow, so the checkpoint is read for the last shard, which has a NaN.
    slow = cluster.node("expert", "--threads=1", "--transfer-rate=15kB")
    router.ready()
    last = EXPERTS.replace(".1.", ".2.")
    edit_tensor(model, last, lambda data: data[:-1002] + b"\xff\x7f" + data[-1000:])
    with Streams(router.url, cases, count=1) as streams:
        node = cluster.node("expert", "--threads=1").ready()
        assert refused(node) == {"checkpoint": 1}
        assert f"the copy of expert 6 of layer 2 in {model} does not load" in node.log()
        slow.stop()
        streams.flow()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_track_with_a_flipped_bit_stops(cluster, tmp_path, rank):
    model = copy_of_tiny(tmp_path)
    cluster.etcd()
    router, _ = cluster.router(model, "--tracks=2"), cluster.node("expert", "--threads=1")
    tracks = [cluster.node("track", "--threads=1") for _ in range(2)]
    ranks = {node["id"]: node["rank"] for node in router.ready().status()["nodes"]}
    next(track for track in tracks if ranks[track.id] == rank).stop()
    # The second half of the rows is the second rank's, and both offsets miss the samples.
    flip(model, QUERIES, at=BYTE + rank * 5394)
    track = cluster.node("track", "--threads=1")
    assert track.process.wait(60) == 1
    assert f"the copy of the weights of track rank {rank} in {model} differs" in track.log()

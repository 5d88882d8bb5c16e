"""Adapters count against `--memory`, on tracks and on expert nodes."""

import json

from .common import refusal
from .harness import TINY, request, serve, wait_until_settled
from .streams import Streams, undisturbed
from .test_adapters import ADAPTERS, MIXED, add, admin
from .test_plan import plan

EVERYWHERE, ATTENTION = ADAPTERS / "granite", ADAPTERS / "granite-attention"


def sizes():
    """Returns the bytes of the model's shards, and of the adapter on a track and on all experts."""
    planned = plan(TINY, "--memory=1GB", f"--adapter=a={EVERYWHERE}")
    nodes = (planned["track_node"], planned["expert_node"])
    return planned["expert_bytes"], *(node["adapter_bytes"] for node in nodes)


def test_a_track_refuses_what_does_not_fit_until_another_has_gone():
    shards, own, parts = sizes()
    weights = shards + plan(TINY, "--memory=1GB")["track_bytes"]
    flags = ("--kv-cache=500000", "--grammar-memory=0", "--admin-key=root")
    memory = weights + 500_000 + own + parts
    given = ("--model", TINY, "--port=0", f"--adapter=a={EVERYWHERE}")
    assert "adapters need" in refusal("serve", *given, *flags, f"--memory={memory - 1}")
    with serve(TINY, f"--adapter=a={EVERYWHERE}", *flags, f"--memory={memory}") as node:
        cases = undisturbed(node.ready(), [MIXED[0] | {"model": "a"}])
        assert node.metric("adapter_bytes") == own + parts
        with Streams(node.url, cases, count=1) as streams:
            status, message = add(node, "b", ATTENTION)
            assert status == 400 and "too little memory" in message and "--memory" in message
            streams.flow()
        assert admin(node, "DELETE", "/a")[0] == 200
        node.wait(lambda: node.metric("adapter_bytes") == 0, "its memory to come free")
        assert add(node, "b", ATTENTION)[0] == 200


def test_a_full_expert_node_keeps_its_shards_and_a_roomy_one_takes_the_adapter(cluster, cases):
    shards, _, parts = sizes()
    cluster.etcd()
    cluster.node("track")
    full = cluster.node("expert", f"--memory={shards + parts - 1}")
    router = cluster.router(TINY, "--admin-key=root").ready()
    with Streams(router.url, cases, count=2) as streams:
        status, message = add(router, "a", EVERYWHERE)
        assert status == 400 and full.id in message and "too little memory" in message
        assert (full.metric("shard_bytes"), full.metric("adapter_bytes")) == (shards, 0)
        assert add(router, "b", ATTENTION)[0] == 200
        roomy = cluster.node("expert", f"--memory={shards + parts}")
        wait_until_settled(router, [full, roomy], 2)
        full.stop()
        status, added = add(router, "a", EVERYWHERE)
        assert status == 200 and added["ready"]
        assert (roomy.metric("shard_bytes"), roomy.metric("adapter_bytes")) == (shards, parts)
        # A node that joins now takes fewer shards, and so has room for their parts.
        late = cluster.node("expert", f"--memory={shards // 2}").ready()
        late.wait(lambda: late.metric("adapter_bytes") > 0, "its parts")
        assert late.metric("shard_bytes") + late.metric("adapter_bytes") <= shards // 2
        streams.flow()


def test_an_adapter_given_at_the_start_costs_no_shard(cluster):
    shards, *_ = sizes()
    cluster.etcd()
    router = cluster.router(TINY, f"--adapter=a={EVERYWHERE}", "--repair-wait=1")
    cluster.node("track")
    expert = cluster.node("expert", f"--memory={shards}")
    router.ready()
    expert.wait_for_log("too little memory")
    replies = [
        request(f"{router.url}/v1/completions", json.dumps({"model": name, "prompt": "a"}).encode())
        for name in "ma"
    ]
    assert [status for status, _ in replies] == [200, 503] and "--memory" in replies[1][1]

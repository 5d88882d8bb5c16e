"""Separate processes around a real etcd."""

import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from .common import TINY_LAYERS, TINY_TOP_K, answer, complete, copy_of_tiny, edit_tensor
from .harness import (
    FIXTURES,
    GRANITE,
    TINY,
    request,
    run,
    shard_counts,
    wait_for_shards,
    wait_until,
)

# This flag keeps the counts of shards even, whatever the traffic.
STATIC = "--rebalance=0"


def start_tiny(cluster, replicas, *track_flags, router_flags=()):
    etcd = cluster.etcd()
    router = cluster.router(TINY, "--replicas", replicas, STATIC, *router_flags)
    track = cluster.node("track", *track_flags)
    experts = [cluster.node("expert"), cluster.node("expert")]
    wait_for_shards(router, [10, 11] if replicas == 1 else [21, 21])
    return etcd, router.ready(), track, experts


def test_the_openai_client_streams_granite_from_two_expert_nodes(cluster):
    cluster.etcd()
    router, track = (
        cluster.router(GRANITE, "--replicas", 1),
        cluster.node("track", "--draft-tokens=0"),
    )
    experts = [cluster.node("expert"), cluster.node("expert")]
    wait_for_shards(router.ready(), [384, 384])

    question = {"role": "user", "content": "What is the capital of France? Answer in a sentence."}
    stream = router.client().chat.completions.create(
        model="m",
        messages=[question],
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == "The capital of France is Paris."
    assert len(pieces) > 5 and chunks[-1].choices[0].finish_reason == "stop"

    # The last token is never run. All others meet 8 experts in each of 24 layers, once, except that
    # the last layer has no use for a prompt's tokens before its last.
    served = [expert.metric("expert_tokens_total") for expert in experts]
    rows = (last.usage.total_tokens - 1) * 23 + last.usage.completion_tokens
    assert min(served) > 0 and sum(served) == rows * 8
    assert track.metric("track_tokens_total") == last.usage.total_tokens - 1

    turns = "My name is Ada.\nWhat is my name? Say only the name.\n"
    chat = run("chat", "--url", router.url, "--temperature=0", "--max-tokens=20", stdin=turns)
    assert chat.returncode == 0 and "Ada" in chat.stdout.splitlines()[-1]


@pytest.mark.parametrize("order", list(itertools.permutations(["router", "track", "expert"])))
def test_roles_start_in_any_order(cluster, order, expected):
    cluster.etcd()
    nodes = {}
    for role in order:
        nodes[role] = cluster.router(TINY) if role == "router" else cluster.node(role)
        if "router" not in nodes:
            nodes[role].wait_for_log("waiting for a router to publish the model")
        elif len(nodes) < 3:
            missing = "a track node" if "track" not in nodes else "no expert node answers"
            nodes["router"].wait_for_log(f"waiting for .*{missing}")
            status, text = request(f"{nodes['router'].url}/readyz")
            assert status == 503 and missing in text
    assert answer(nodes["router"].ready()) == expected
    for node in nodes.values():
        assert request(f"{node.ready().url}/healthz")[0] == 200


def test_etcd_may_start_last(cluster, expected):
    nodes = [cluster.router(TINY), cluster.node("track"), cluster.node("expert")]
    for node in nodes:
        node.wait_for_log(f"waiting for etcd at {cluster.etcd_url}")
        assert request(f"{node.url}/healthz")[0] == 200
        assert request(f"{node.url}/readyz")[0] == 503
    with pytest.raises(openai.InternalServerError, match="503.*waiting for etcd"):
        answer(nodes[0])
    cluster.etcd()
    assert answer(nodes[0].ready()) == expected


def test_placement_is_even_on_any_number_of_nodes(cluster, expected):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--replicas", 2, STATIC), cluster.node("track")
    for counts in [[21], [21, 21], [14, 14, 14], [10, 10, 11, 11], [8, 8, 8, 9, 9]]:
        cluster.node("expert")
        wait_for_shards(router, counts)
        assert router.ready().status()["min_replicas"] == min(2, len(counts))
        assert answer(router) == expected

    table = run("status", "--url", router.url).stdout
    status = json.loads(run("status", "--url", f"{router.url}/v1", "--json").stdout)
    assert len(status["nodes"]) == 7 and all(node["id"] in table for node in status["nodes"])
    assert "ready" in table and "fewest live copies: 2" in table


def test_a_peer_with_another_ca_is_refused(cluster, expected):
    _, router, track, _ = start_tiny(cluster, 1)
    run("certs", cluster.folder / "other").check_returncode()
    strangers = [cluster.node(r, tls_dir=cluster.folder / "other") for r in ["expert", "track"]]
    for stranger in strangers:
        router.wait_for_log(f"no link to {stranger.id} .*certificate")
    track.wait_for_log(f"no link to {strangers[0].id} .*certificate")

    assert sum("certificate" in (n["problem"] or "") for n in router.status()["nodes"]) == 2
    assert shard_counts(router) == [10, 11]
    assert answer(router) == expected
    advice = run("doctor", "--url", router.url).stdout
    assert advice.count("give both the same --tls-dir") == 2 and "UDP reaches" not in advice
    assert strangers[0].metric("expert_calls_total") == 0
    assert strangers[1].metric("track_tokens_total") == 0


def test_without_a_live_copy_requests_fail_and_then_recover(cluster, expected):
    waits = {"router_flags": ["--repair-wait=1"]}
    _, router, _, experts = start_tiny(cluster, 1, "--expert-wait=1", **waits)
    for expert in experts:
        expert.kill()
    with pytest.raises(openai.InternalServerError, match="503.*live copy"):
        answer(router)
    wait_until(lambda: "21 of 21 shards" in request(f"{router.url}/readyz")[1], "readiness")
    cluster.node("expert")
    assert answer(router.ready()) == expected


def test_another_router_takes_over_as_controller(cluster, expected):
    _, first, _, _ = start_tiny(cluster, 1)
    second = cluster.router(TINY, "--replicas", 1, STATIC).ready()
    assert second.status()["controller"] == first.id
    first.kill()
    cluster.node("expert")
    wait_for_shards(second, [7, 7, 7])
    assert second.status()["controller"] == second.id
    assert answer(second) == expected


def test_another_model_needs_asking_or_its_own_cluster(cluster, expected):
    _, router, track, _ = start_tiny(cluster, 1)
    other = cluster.router(TINY, "--weights", "q4")
    assert other.process.wait(60) == 1 and "--replace-model" in other.log()

    dense = cluster.router(FIXTURES / "llama-f32", "--cluster", "dense")
    cluster.node("track", "--cluster", "dense")
    assert answer(dense.ready()) != expected
    assert answer(router) == expected

    cluster.router(TINY, "--weights", "q4", "--replace-model")
    assert track.process.wait(60) == 1 and "is refused" in track.log()


def test_a_node_whose_folder_has_other_weights_is_refused(cluster, tmp_path):
    model = copy_of_tiny(tmp_path)
    cluster.etcd()
    cluster.router(model).wait_for_log("waiting for a track node")
    edit_tensor(model, "model.layers.1.self_attn.q_proj.weight", lambda data: bytes(len(data)))
    track = cluster.node("track")
    assert track.process.wait(60) == 1 and "but the cluster serves sha256:" in track.log()


def test_missing_memory_is_named(cluster):
    cluster.etcd()
    router, _ = cluster.router(TINY), cluster.node("expert", "--memory", "100kB")
    router.wait_for_log(r"expert nodes lack \d.* of memory")
    for role in ["expert", "track"]:
        node = cluster.node(role, "--memory", "1kB")
        assert node.process.wait(60) == 1
        assert node.log().splitlines()[-1].startswith("error: too little memory")


def test_sigterm_lets_requests_finish_and_removes_the_record(cluster):
    _, router, track, experts = start_tiny(cluster, 1, "--draft-tokens=0")
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(complete, router, [1], max_tokens=3000)
        wait_until(lambda: track.metric("track_tokens_total") > 0, "the request to start")
        for node in [track, router]:
            node.process.send_signal(signal.SIGTERM)
        assert len(long.result().logprobs.tokens) == 3000
    assert sum(e.metric("expert_tokens_total") for e in experts) == 3000 * TINY_LAYERS * TINY_TOP_K
    for expert in experts:
        expert.process.send_signal(signal.SIGTERM)
    assert [node.process.wait(30) for node in [router, track, *experts]] == [0] * 4
    assert not any("/nodes/" in key for key in cluster.etcd_contents())


def test_nothing_of_a_request_is_kept_or_shown(cluster):
    cluster.etcd()
    loud = ("--log", "trace")
    nodes = [cluster.router(TINY, *loud), cluster.node("track", *loud), cluster.node("expert")]
    assert complete(nodes[0].ready(), "xylophone", echo=True).text.startswith("xylophone")
    traces = [node.log() + request(f"{node.url}/metrics")[1] for node in nodes]
    traces += [value.decode() for value in cluster.etcd_contents().values()]
    as_ids = ", ".join(map(str, b"xylo"))
    assert not any("xylophone" in trace or as_ids in trace for trace in traces)


def test_nodes_too_small_for_the_last_shard_are_told_what_they_lack(cluster):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--replicas", 1), cluster.node("track")
    for _ in range(2):
        cluster.node("expert", "--memory=205KiB")
    router.wait_for_log("1 of 21 shards \\(the expert nodes lack 19.1 KiB")

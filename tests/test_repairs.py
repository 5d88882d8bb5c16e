"""A wait for a repair lasts while it advances, and a node that must stop says what that costs."""

import json
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import openai
import pytest

from .common import answer, complete, copy_of_tiny, edit_config
from .harness import request, wait_until, wait_until_settled
from .hub import REPOSITORY, Hub
from .streams import Stream, Streams, undisturbed
from .test_digests import QUERIES, flip
from .test_faults import start
from .test_joining import on_disk


def start_from_hub(cluster, hub, *expert_flags, seconds=5):
    """Starts a cluster whose waits are far shorter than loading takes once the hub is slow."""
    cluster.etcd()
    flags = ("--replicas=1", "--rebalance=0", f"--repair-wait={seconds}")
    router = cluster.router(REPOSITORY, *flags, env=on_disk(cluster, hub, "router"))
    track = cluster.node(
        "track", "--threads=1", f"--expert-wait={seconds}", env=on_disk(cluster, hub, "t")
    )
    experts = [
        cluster.node("expert", "--threads=1", *expert_flags, env=on_disk(cluster, hub, name))
        for name in "ab"
    ]
    wait_until_settled(router, experts, 1)
    return router, track, experts


def test_streams_and_new_requests_wait_while_a_slow_source_delivers(cluster, hub, cases, expected):
    router, _, experts = start_from_hub(cluster, hub)
    hub.bytes_per_second = 4000
    with Streams(router.url, cases, count=2) as streams:
        experts[0].kill()
        streams.wait(lambda: not router.status()["ready"], "the loss to be seen")
        began = time.monotonic()
        assert answer(router) == expected
        assert time.monotonic() - began > 5, "the source was too fast to show anything"


def test_a_stream_waits_while_the_next_track_loads(cluster, hub, tiny):
    case = undisturbed(tiny, [{"prompt": [1], "max_tokens": 1000, "seed": 1}])
    router, track, _ = start_from_hub(cluster, hub)
    hub.bytes_per_second = 16_000
    with Streams(router.url, case, count=1):
        track.kill()
        began = time.monotonic()
        cluster.node("track", env=on_disk(cluster, hub, "next")).ready()
        assert time.monotonic() - began > 5, "the source was too fast to show anything"


def test_loading_counts_as_progress_again_after_an_outage_of_the_source(
    cluster, hub, tiny, monkeypatch
):
    monkeypatch.setattr("tests.hub.PIECE_BYTES", 250)
    case = undisturbed(tiny, [{"prompt": [1], "max_tokens": 1000, "seed": 1}])
    router, _, [lost, staying] = start_from_hub(cluster, hub, seconds=12)
    with Streams(router.url, case, count=1):
        hub.is_down = True
        lost.kill()
        wait_until(lambda: "a peer or the" in request(f"{staying.url}/readyz")[1], "a failed load")
        # A shard now takes longer than the waits, so only its bytes show progress.
        hub.bytes_per_second, hub.is_down = 500, False
        time.sleep(13)
        assert not router.status()["ready"], "the source was too fast to show anything"
        hub.bytes_per_second = 10**9


def test_a_track_that_fails_at_every_start_holds_no_request_for_ever(cluster, tmp_path):
    with Hub(model := copy_of_tiny(tmp_path)) as hub, ThreadPoolExecutor() as pool:
        router, track, _ = start_from_hub(cluster, hub)
        flip(model, QUERIES)
        hub.bytes_per_second = 30_000
        track.kill()
        held = pool.submit(request, f"{router.url}/v1/completions", b'{"prompt": [1]}')
        for number in range(10):
            if not held.done():
                next_track = cluster.node("track", env=on_disk(cluster, hub, f"t{number}"))
                assert next_track.process.wait(60) == 1
        assert held.done() and held.result()[0] == 503


def test_a_wait_ends_when_the_source_stalls(cluster, hub):
    router, _, experts = start_from_hub(cluster, hub)
    hub.stalls_after = 100
    failing = pytest.raises(AssertionError, match="no live copy .* for 5s, and no progress")
    with failing, Streams(router.url, [({"prompt": [1], "max_tokens": 4000}, [])], count=1):
        experts[0].kill()


def test_a_draining_node_serves_until_its_last_copies_are_safe(cluster, hub, cases):
    router, _, [leaving, staying] = start_from_hub(cluster, hub, "--transfer-rate=6kB")
    hub.is_down = True
    with Streams(router.url, cases, count=1):
        began = time.monotonic()
        leaving.process.terminate()
        assert leaving.process.wait(120) == 0
        assert time.monotonic() - began > 25, "the hand-over was too fast to show anything"
        assert staying.metric("shards_held") == 21


def test_at_the_operators_limit_a_node_names_what_is_lost(cluster, hub, cases):
    flags = ("--transfer-rate=1kB", "--drain-limit=2")
    router, _, [leaving, _] = start_from_hub(cluster, hub, *flags)
    hub.is_down = True
    with Streams(router.url, cases, count=1):
        leaving.process.terminate()
        assert leaving.process.wait(30) == 1
        hub.is_down = False
    named = r"error: .* last copies of \d+ shards, since --drain-limit .*: expert \d of layer 0"
    assert re.search(named, leaving.log())


def test_requests_are_held_while_all_expert_nodes_pause(cluster, expected):
    _, router, _, experts = start(cluster, 2)
    with ThreadPoolExecutor() as pool:
        with ExitStack() as frozen:
            for node in experts:
                frozen.enter_context(node.frozen())
            wait_until(lambda: "no expert node answers" in request(f"{router.url}/readyz")[1], "it")
            held = pool.submit(answer, router)
            time.sleep(1)
            assert not held.done()
        assert held.result() == expected


def read_until(stream, is_enough):
    """A stream that nobody reads would lose its place on the track."""
    with stream:
        any(is_enough.is_set() for _ in stream)


def test_a_started_stream_comes_before_a_full_queue(cluster, tiny, tmp_path):
    [(body, chunks)] = undisturbed(tiny, [{"prompt": [1], "max_tokens": 900, "seed": 1}])
    # The answers that fill the survivor must outlast the test, however fast the machine is.
    edit_config(model := copy_of_tiny(tmp_path), max_position_embeddings=200_000)
    cluster.etcd(), cluster.node("expert", "--threads=1")
    survivor = cluster.node("track", "--threads=1", "--max-running=1", "--max-waiting=1")
    router = cluster.router(model).ready()
    short = json.dumps({"prompt": [3], "max_tokens": 1}).encode()
    stream, options = Stream(), {"max_tokens": 190_000, "stream": True}

    def opened():
        extra = {"ignore_eos": True}
        return router.client().completions.create(
            model="m", prompt=[2], extra_body=extra, **options
        )

    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        cleanup.callback((is_enough := Event()).set)
        pool.submit(read_until, opened(), is_enough)
        survivor.wait(lambda: survivor.metric("sequences_running") == 1, "the first one ran")
        cleanup.enter_context(opened())
        lost = cluster.node("track", "--threads=1")
        router.wait(lambda: request(f"{router.url}/v1/completions", short)[0] == 200, "room")
        reading = pool.submit(stream.read, router.url, body)
        wait_until(lambda: stream.times, "a first token")
        lost.kill()
        survivor.wait(lambda: survivor.metric("sequences_waiting") == 2, "a spare place")
        is_enough.set()
        assert reading.result().chunks == chunks
        survivor.wait(lambda: survivor.metric("sequences_waiting") == 0, "the queue had moved")
        assert survivor.log().count('outcome="finished"') == 1


def test_at_a_routers_drain_limit_every_request_gets_an_error(cluster):
    _, router, _, [expert] = start(cluster, 1, "--drain-limit=1")
    asking = {"max_tokens": 4000, "ignore_eos": True}
    messages = {"messages": [{"role": "user", "content": "Hello"}], **asking}

    def opened(route, body):
        sent = json.dumps({**body, "stream": True}).encode()
        return urllib.request.urlopen(f"{router.url}/v1/{route}", sent, timeout=60)

    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(complete, router, [1], max_tokens=4000)
        streams = [opened("chat/completions", messages), opened("messages", messages)]
        router.wait(lambda: router.status()["nodes"][1]["sequences"] == 3, "all ran")
        with expert.frozen():
            router.stop()
        with pytest.raises(openai.InternalServerError, match="503.*the router is stopping"):
            unstreamed.result()
    for stream in streams:
        last = json.loads(stream.read().rstrip().splitlines()[-1].removeprefix(b"data: "))
        assert "the router is stopping" in last["error"]["message"]

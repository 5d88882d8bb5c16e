"""Nodes come and go under steady streams, each of which must end as it does without faults."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from .common import answer, complete
from .harness import TINY, request, run, wait_until_settled
from .streams import Stream, Streams, undisturbed


def start(cluster, experts, *flags, tracks=1, replicas=2):
    etcd, router = cluster.etcd(), cluster.router(TINY, "--replicas", replicas, *flags)
    tracks = [cluster.node("track", "--threads=1") for _ in range(tracks)]
    experts = [expert(cluster) for _ in range(experts)]
    wait_until_settled(router, experts, replicas)
    router.wait(lambda: router.metric("tracks") == len(tracks), "all tracks were there")
    return etcd, router, tracks, experts


def expert(cluster, *flags):
    return cluster.node("expert", "--threads=1", *flags)


def wait_until_used(streams, node):
    before = node.metric("expert_pairs_total")
    streams.wait(lambda: node.metric("expert_pairs_total") > before + 1000, "its use")


def test_killed_expert_nodes_are_failed_over_and_their_replicas_rebuilt(cluster, cases):
    _, router, [track], experts = start(cluster, 3)
    with Streams(router.url, cases) as streams:
        for _ in range(2):
            experts.pop().kill()
            wait_until_settled(router, experts, 2)
            streams.flow()
    assert track.metric("dispatch_retries_total") > 0


def test_the_only_copies_of_a_killed_node_are_loaded_again_while_requests_wait(cluster, cases):
    _, router, _, [staying, lost] = start(cluster, 2, replicas=1)
    with Streams(router.url, cases) as streams:
        lost.kill()
        # Left to itself, the other node can load the shards between two looks at the status.
        with staying.frozen():
            streams.wait(lambda: not router.status()["ready"], "the loss to be seen")
        with Streams(router.url, cases, count=1):
            assert router.status()["min_replicas"] == 1


def test_requests_are_held_through_a_restart_of_the_only_track(cluster, cases):
    _, router, [track], _ = start(cluster, 1)
    with Streams(router.url, cases) as streams:
        track.stop()
        cluster.node("track")
        streams.flow()


@pytest.mark.parametrize("gone", [False, True])
def test_a_frozen_expert_node_is_passed_over_and_used_again(cluster, cases, gone):
    _, router, [track], [frozen, *others] = start(cluster, 3)
    with Streams(router.url, cases) as streams:
        retries = track.metric("dispatch_retries_total")
        with frozen.frozen():
            streams.wait(lambda: track.metric("dispatch_retries_total") > retries, "a retry")
            if gone:
                wait_until_settled(router, others, 2)
        wait_until_used(streams, frozen)
        wait_until_settled(router, [frozen, *others], 2)


@pytest.mark.parametrize("how", ["kill", "freeze", "cut short"])
def test_streams_resume_on_another_track(cluster, tiny, how):
    long = [
        {"prompt": [seed], "max_tokens": 1500, "seed": seed, "frequency_penalty": 0.1}
        for seed in range(4)
    ]
    cases = undisturbed(tiny, long)
    _, router, _, _ = start(cluster, 2)
    lost = cluster.node("track", "--threads=1", "--drain-limit=0")
    router.wait(lambda: router.metric("tracks") == 2, "both tracks were there")
    with Streams(router.url, cases) as streams:
        streams.wait(lambda: lost.metric("track_tokens_total") > 20, "its streams")
        if how == "freeze":
            with lost.frozen():
                streams.wait(lambda: router.metric("resumptions_total"), "a resumption")
            router.wait(lambda: router.metric("tracks") == 2, "it was back")
        else:
            lost.kill() if how == "kill" else lost.stop()
    assert router.metric("resumptions_total") > 0


def test_a_draining_track_delivers_its_last_tokens_before_it_exits(cluster, tiny):
    """The last packets race with the exit, so several tracks drain in turn."""
    [(body, expected)] = undisturbed(tiny, [{"prompt": [1], "max_tokens": 500, "seed": 1}])
    _, router, [track], _ = start(cluster, 1)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(8):
            stream = Stream()
            reading = pool.submit(stream.read, router.url, body)
            track.wait(lambda stream=stream: stream.times, "a first token")
            track.stop()
            track = cluster.node("track", "--threads=1").ready()
            assert reading.result().chunks == expected
            assert router.metric("resumptions_total") == 0


def test_a_stream_waits_a_bounded_time_for_a_track(cluster, tiny):
    [case] = undisturbed(tiny, [{"prompt": [1], "max_tokens": 2000, "seed": 1}])
    _, router, [track], _ = start(cluster, 1, "--repair-wait=6")
    with Streams(router.url, [case], count=1):
        track.kill()
        router.wait(lambda: router.metric("tracks") == 0, "the loss was seen")
        track = cluster.node("track")
    failing = pytest.raises(AssertionError, match="none took over in 6s")
    with failing, Streams(router.url, [case], count=1):
        track.kill()


@pytest.mark.parametrize("replicas", [1, 2])
def test_scaling_from_1_to_5_to_2_to_4(cluster, cases, replicas):
    _, router, _, experts = start(cluster, 1, replicas=replicas)
    with Streams(router.url, cases) as streams:
        for count in [5, 2, 4]:
            experts += [expert(cluster) for _ in range(count - len(experts))]
            experts, leaving = experts[-count:], experts[:-count]
            for node in leaving:
                node.process.terminate()
            assert all(node.process.wait(60) == 0 for node in leaving)
            assert not any("stops after waiting" in node.log() for node in leaving)
            wait_until_settled(router, experts, replicas)
            wait_until_used(streams, experts[-1])
    # All that the later nodes hold came from their peers.
    assert sum(node.metric("shards_loaded_total", **{"from": "peer"}) for node in experts) > 0
    assert (
        sum(node.metric("shards_loaded_total", **{"from": "checkpoint"}) for node in experts) == 0
    )


def test_a_rolling_restart_of_every_role(cluster, cases):
    etcd, router, tracks, experts = start(cluster, 3, tracks=2, replicas=1)
    with Streams(router.url, cases) as streams:
        for index, node in enumerate(experts):
            node.stop()
            experts[index] = expert(cluster).ready()
        for node in tracks:
            node.stop()
            cluster.node("track", "--threads=1").ready()
            router.wait(lambda: router.metric("tracks") == 2, "the track was back")
        etcd.process.terminate()
        etcd.process.wait()
        cluster.etcd()
        successor = cluster.router(TINY, "--replicas=1").ready()
        streams.url = successor.url
        router.stop()
        successor.wait(lambda: successor.status()["controller"] == successor.id, "it led")
        wait_until_settled(successor, experts, 1)
        streams.flow()


def test_a_rebalance_every_second(cluster, tiny):
    # A repeated token sends nearly all its pairs to the same few experts.
    kinds = [
        undisturbed(tiny, [{"prompt": [token] * 400, "max_tokens": 9, "temperature": 0}])
        for token in range(8)
    ]
    _, router, _, experts = start(cluster, 3, "--rebalance=1", replicas=1)
    with Streams(router.url, kinds[0]) as streams:
        rounds, ordered, deadline = 0, router.metric("copies_ordered_total"), time.monotonic() + 90
        for streams.cases in itertools.cycle(kinds):  # noqa: B020
            time.sleep(1)
            before, ordered = ordered, router.metric("copies_ordered_total")
            rounds += ordered > before
            if rounds == 8:
                break
            assert time.monotonic() < deadline, f"only {rounds} rounds moved shards"
    wait_until_settled(router, experts, 1)


def test_the_controller_is_killed_in_the_middle_of_a_move(cluster, cases):
    cluster.etcd()
    controller, _ = cluster.router(TINY, "--replicas=1"), cluster.node("track", "--threads=1")
    first = expert(cluster, "--transfer-rate=30kB")
    wait_until_settled(controller, [first], 1)
    other = cluster.router(TINY, "--replicas=1").ready()
    with Streams(other.url, cases) as streams:
        second = expert(cluster)
        streams.wait(lambda: first.metric("transfer_sent_bytes_total"), "a first transfer")
        controller.kill()
        assert other.status()["pending_copies"] > 0
        wait_until_settled(other, [first, second], 1)
        streams.wait(lambda: first.metric("shards_held") < 16, "the old copies to go")
        assert other.status()["controller"] == other.id
        wait_until_used(streams, second)


def test_without_any_copy_or_room_requests_fail_in_bounded_time_and_readiness_says_why(
    cluster, expected
):
    cluster.etcd()
    router, _ = (
        cluster.router(TINY, "--replicas=1", "--repair-wait=2"),
        cluster.node("track", "--expert-wait=2"),
    )
    experts = [expert(cluster, "--memory=220KiB") for _ in range(2)]
    wait_until_settled(router, experts, 1)
    failing = pytest.raises(AssertionError, match="no live copy of expert .* for 2s")
    with failing, Streams(router.url, [({"prompt": [1], "max_tokens": 4000}, [])], count=1):
        experts[0].kill()
    with pytest.raises(openai.InternalServerError, match="503.*lack 191.2 KiB of memory"):
        answer(router)
    assert "lack 191.2 KiB of memory" in request(f"{router.url}/readyz")[1]
    assert "lack 191.2 KiB of memory" in run("status", "--url", router.url).stdout
    assert router.status()["missing_memory_bytes"] == 10 * 19_584
    expert(cluster)
    assert answer(router.ready()) == expected


def test_a_queue_behind_a_missing_shard_fails_as_one(cluster):
    cluster.etcd()
    router = cluster.router(TINY)
    track, node = cluster.node("track", "--expert-wait=2", "--max-running=1"), expert(cluster)
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(complete, router.ready(), [1], max_tokens=4000) for _ in range(8)]
        track.wait(lambda: track.metric("sequences_waiting") == 7, "all had queued")
        node.kill()
        assert all("no live copy" in str(request.exception()) for request in waiting)
    assert track.log().count("a step failed") == 1


def test_status_says_which_losses_would_be_survived(cluster):
    cluster.etcd()
    router = cluster.router(TINY)

    def survives(**expected):
        router.wait(lambda: expected.items() <= router.status()["survives"].items(), f"{expected}")

    cluster.node("track", "--machine=a", "--zone=x")
    expert(cluster, "--machine=a", "--zone=x", "--preemptible")
    router.ready()
    survives(expert_nodes=0, track_groups=0, any_host=False, all_preemptible_nodes=False)
    expert(cluster, "--machine=b", "--zone=x")
    survives(expert_nodes=1, any_host=False, all_preemptible_nodes=True)
    cluster.node("track", "--machine=c", "--zone=y")
    survives(track_groups=1, routers=0, any_host=True, any_zone=False)
    lines = run("status", "--url", router.url).stdout.splitlines()
    assert "may not survive the loss of: any router, any zone" in lines
    expert(cluster, "--machine=d", "--zone=y")
    cluster.router(TINY)
    survives(expert_nodes=1, routers=1, any_host=True, any_zone=True, all_preemptible_nodes=True)

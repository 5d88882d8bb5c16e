"""Work leaves a node that is alive but slow or hung, and no token changes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .common import answer
from .harness import TINY, request, run, wait_until, wait_until_settled
from .slowing import hung, throttled
from .streams import Stream, Streams, undisturbed
from .test_faults import start, wait_until_used

TRACK_FLAGS = ("--threads=1", "--draft-tokens=0")


@pytest.fixture(scope="module")
def long_case(tiny):
    return undisturbed(tiny, [{"prompt": [1], "max_tokens": 1500, "seed": 1}])[0]


def second_track(cluster, router):
    track = cluster.node("track", *TRACK_FLAGS)
    router.wait(lambda: router.metric("tracks") == 2, "both tracks were there")
    return track


def test_a_stream_leaves_a_slow_track_for_one_that_has_never_run(cluster, long_case):
    _, router, [slow], _ = start(cluster, 1)
    (body, expected), stream = long_case, Stream()
    with ThreadPoolExecutor() as pool, throttled(slow, 2, 200):
        reading = pool.submit(stream.read, router.url, body)
        wait_until(lambda: stream.times, "a first token")
        fast = second_track(cluster, router)
        assert reading.result().chunks == expected
        assert router.metric("stream_moves_total") == 1
        assert f"{slow.id} is " in router.log() and "times slower" in router.log()
        before = fast.metric("track_tokens_total")
        with ThreadPoolExecutor() as clients:
            list(clients.map(lambda _: answer(router), range(3)))
        assert fast.metric("track_tokens_total") >= before + 3 * 129


def test_a_stream_with_a_long_context_leaves_a_slow_track_for_good(cluster, tiny):
    body = {"prompt": [1 + index % 200 for index in range(3000)], "max_tokens": 1000, "seed": 1}
    [(body, expected)], stream = undisturbed(tiny, [body]), Stream()
    _, router, [slow], _ = start(cluster, 1)
    # The prompt is computed at full speed, and stays in the slow track's cache.
    Stream().read(router.url, body | {"max_tokens": 1})
    with ThreadPoolExecutor() as pool, throttled(slow, 2, 200):
        reading = pool.submit(stream.read, router.url, body)
        wait_until(lambda: stream.times, "a first token")
        fast = second_track(cluster, router)
        assert reading.result().chunks == expected
        assert router.metric("stream_moves_total") == 1
        assert fast.metric("track_tokens_total") + fast.metric("prefix_cache_hits_total") > 3000


def test_streams_leave_a_hung_engine_and_it_is_used_again_if_it_recovers(cluster, long_case):
    _, router, [track], _ = start(cluster, 1)
    with Streams(router.url, [long_case], count=1) as streams:
        with hung(track, "track"):
            track.wait_for_log("is stalled")
            router.wait(lambda: router.metric("tracks") == 0, "the router knew")
            # The other track comes afterwards, or the next stream might have gone there already.
            cluster.node("track", *TRACK_FLAGS)
            assert "stalled engine" in request(f"{track.url}/readyz")[1]
            assert "its engine is stalled" in run("status", "--url", router.url).stdout
            streams.wait(lambda: router.metric("resumptions_total"), "a resumption")
        router.wait(lambda: router.metric("tracks") == 2, "it was back")
    track.ready()


def test_a_hung_track_exits_and_its_successor_takes_the_request(cluster, expected):
    _, router, [track], _ = start(cluster, 1)
    with ThreadPoolExecutor() as pool:
        with hung(track, "track"):
            answering = pool.submit(answer, router)
            wait_until(lambda: "its engine has not run for 60s" in track.log(), "its exit", 120)
        assert track.process.wait(30) == 1
        cluster.node("track")
        assert answering.result() == expected


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_expert_node_that_runs_a_tenth_of_the_time_loses_its_work(cluster, cases, replicas):
    _, router, _, [slow, other] = start(cluster, 2, replicas=replicas)

    def share():
        before = [node.metric("expert_pairs_total") for node in (slow, other)]
        streams.wait(lambda: other.metric("expert_pairs_total") > before[1] + 20_000, "more work")
        return (slow.metric("expert_pairs_total") - before[0]) / 20_000

    with Streams(router.url, cases, count=2) as streams:
        with throttled(slow, 3, 30):
            streams.wait(lambda: other.metric("shards_held") == 21, "copies elsewhere")
            streams.wait(lambda: share() < 0.05, "its share to go")
        streams.wait(lambda: share() > 0.3, "its share to return")
        wait_until_used(streams, slow)
    wait_until_settled(router, [slow, other], replicas)


def test_sequences_go_to_a_small_track_and_move_on_when_they_outgrow_it(cluster, tiny):
    cluster.etcd()
    router, _ = cluster.router(TINY), cluster.node("expert", "--threads=1")
    small = cluster.node("track", *TRACK_FLAGS, f"--kv-cache={70 * 9600}")
    router.ready()
    large = second_track(cluster, router)
    bodies = [{"prompt": [seed], "max_tokens": 1300, "seed": seed} for seed in range(2)]
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda body: Stream().read(router.url, body).chunks, bodies)
        assert list(answers) == [chunks for _, chunks in undisturbed(tiny, bodies)]
    assert small.metric("track_tokens_total") >= 70 * 16 and large.metric("track_tokens_total")
    assert router.metric("resumptions_total") == 1


def test_a_chat_without_a_limit_outlives_the_larger_track(cluster, tiny):
    def chat(node):
        options = {"seed": 3, "stream": True, "extra_body": {"ignore_eos": True}}
        messages = [{"role": "user", "content": "Hello"}]
        return node.client().chat.completions.create(model="m", messages=messages, **options)

    def texts(chunks, count):
        return [next(chunks).choices[0].delta.content for _ in range(count)]

    cluster.etcd()
    router, expert = cluster.router(TINY), cluster.node("expert", "--threads=1")
    large = cluster.node("track", *TRACK_FLAGS, "--kv-cache=16MiB")
    with chat(tiny) as alone, chat(router.ready()) as chunks:
        expected, got = texts(alone, 1200), texts(chunks, 20)
        with expert.frozen():
            large.kill()
        cluster.node("track", *TRACK_FLAGS, "--kv-cache=2MiB")
        assert got + texts(chunks, 1180) == expected
    assert router.metric("resumptions_total") == 1

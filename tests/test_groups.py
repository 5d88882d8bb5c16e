"""Track groups: several track nodes that run one sequence together."""

import signal

import openai
import pytest

from .accuracy import Errors, logprob_errors
from .common import (
    TINY_LAYERS,
    TINY_TOP_K,
    VARIANTS,
    answer,
    complete,
    reference,
    refusal,
    together,
)
from .emulator import emulated
from .harness import FIXTURES, GRANITE, TINY, request, run, serve
from .streams import Streams, undisturbed

PT_MOE = FIXTURES / "pt-moe"


@pytest.fixture(scope="module")
def alone():
    with serve(PT_MOE) as node:
        return [answer(node.ready(), variant) for variant in VARIANTS]


@pytest.mark.parametrize("tracks", [1, 2, 3])
@pytest.mark.parametrize("expert_nodes", [0, 2])
def test_the_same_bits_on_any_number_of_track_nodes(alone, tracks, expert_nodes):
    with serve(PT_MOE, "--tracks", tracks, "--expert-nodes", expert_nodes) as node:
        assert together(node.ready()) == alone
        # Four layers in track blocks of two make two syncs, as each member counts them.
        node.wait(
            lambda: node.metric("syncs_total") == 2 * node.metric("step_seconds_count") > 0,
            "every step had two syncs",
        )


@pytest.mark.parametrize(("name", "device"), [("pt-moe-norms", "cpu"), ("pt-moe", "cuda")])
def test_the_same_bits_with_norms_and_on_a_gpu(name, device):
    answers = []
    for tracks in [1, 2, 3]:
        with serve(FIXTURES / name, "--tracks", tracks, "--device", device, env=emulated()) as node:
            answers.append(answer(node.ready()))
    assert answers[1:] == answers[:-1]


@pytest.mark.parametrize(
    ("name", "flags", "p95"),
    [
        ("granitemoe-bf16", "--tracks=2 --expert-nodes=2", 0.0017),
        ("granitemoe-bf16", "--tracks=2 --device=cuda", 0.023),
        ("shared-kv", "--tracks=2", 0.00098),
        ("unshared-kv", "--tracks=2", 0.0011),
        ("unshared-kv", "--tracks=3", 0.0011),
    ],
)
def test_split_heads_stay_accurate(name, flags, p95):
    with serve(FIXTURES / name, "--weights=bf16", *flags.split(), env=emulated()) as node:
        assert logprob_errors(node.ready(), reference(name)).are_within(Errors(0.01, p95))


def test_split_heads_share_the_cache_and_dispatch_each_token_once(tiny):
    with serve(TINY, "--tracks=2", "--expert-nodes=2", "--draft-tokens=0") as node:
        complete(node.ready(), [1] * 30, max_tokens=11, echo=True)
        assert node.metric("expert_tokens_total") == 40 * TINY_LAYERS * TINY_TOP_K
        assert node.metric("kv_page_bytes") == tiny.metric("kv_page_bytes")
        node.wait(lambda: node.metric("syncs_total") == 2 * 11 * TINY_LAYERS, "a sync per layer")
        assert together(node) == [answer(node, variant) for variant in VARIANTS]


def test_granite_on_two_track_nodes():
    expected = reference("granite")
    with serve(GRANITE, "--weights=bf16", "--tracks=2") as node:
        errors = logprob_errors(node.ready(), expected)
    assert errors.are_within(Errors(expected["bf16_median_error"], 0.051))


def start(cluster, size, count, *flags):
    cluster.etcd()
    router, _ = cluster.router(PT_MOE, "--tracks", size, *flags), cluster.node("expert")
    tracks = [cluster.node("track") for _ in range(count)]
    router.ready().wait(lambda: router.metric("tracks") == count // size, "all groups had formed")
    ranks = {node["id"]: node["rank"] for node in router.status()["nodes"]}
    ranked = [(ranks.get(track.id), track) for track in tracks]
    return router, lambda rank: [track for own, track in ranked if own == rank]


def endless_stream(router):
    options = {"max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = router.client().completions.create(model="m", prompt="a", **options)
    next(stream)
    return stream


@pytest.fixture(scope="module")
def long_case():
    with serve(PT_MOE) as node:
        return undisturbed(node.ready(), [{"prompt": "a", "max_tokens": 500, "seed": 1}])[0]


def test_extra_nodes_make_more_groups_which_share_the_load(cluster, alone):
    router, of_rank = start(cluster, 2, 5)
    [spare] = of_rank(None)
    spare.wait_for_log("waiting for a place in a group of 2")
    with endless_stream(router):
        assert together(router) == alone
    assert all(track.metric("track_tokens_total") > 0 for track in of_rank(0) + of_rank(1))
    assert run("status", "--url", router.url).stdout.count("track group, lead first") == 2


@pytest.mark.parametrize(("rank", "how"), [(0, "KILL"), (1, "KILL"), (2, "STOP")])
def test_a_stream_outlives_a_member_whose_place_a_spare_takes(cluster, long_case, rank, how):
    router, of_rank = start(cluster, 3, 4)
    with Streams(router.url, [long_case], count=1):
        of_rank(rank)[0].process.send_signal(getattr(signal, f"SIG{how}"))
    [spare] = of_rank(None)
    assert spare.metric("track_tokens_total") > 0 and router.metric("resumptions_total") > 0


@pytest.mark.parametrize("rank", [0, 1])
def test_streams_resume_on_another_group(cluster, long_case, rank):
    router, of_rank = start(cluster, 2, 4)
    with Streams(router.url, [long_case], count=2) as streams:
        streams.wait(lambda: all(t.metric("track_tokens_total") for t in of_rank(1)), "both groups")
        of_rank(rank)[0].kill()
    assert router.metric("resumptions_total") > 0


def test_an_incomplete_group_is_named(cluster):
    router, of_rank = start(cluster, 2, 2, "--repair-wait=1")
    of_rank(1)[0].kill()
    router.wait(
        lambda: "none has loaded rank 1" in request(f"{router.url}/readyz")[1], "it was missed"
    )
    with pytest.raises(openai.InternalServerError, match="503.*a group of 2 track nodes"):
        answer(router)


def test_nodes_that_are_left_with_one_rank_share_the_ranks_out_again(cluster, alone):
    router, of_rank = start(cluster, 2, 4)
    for follower in of_rank(1):
        follower.kill()
    router.wait(lambda: any("starting again" in lead.log() for lead in of_rank(0)), "one moved")
    assert answer(router.ready()) == alone[0]


def test_a_node_that_nobody_reaches_keeps_no_rank(cluster, alone):
    cluster.etcd()
    router, _ = cluster.router(PT_MOE, "--tracks=2"), cluster.node("expert")
    cluster.node("track").wait_for_log("waiting for a place")
    run("certs", cluster.folder / "other").check_returncode()
    cluster.node("track", tls_dir=cluster.folder / "other").ready()
    cluster.node("track")
    router.wait(lambda: router.metric("tracks") == 1, "a group had formed")
    assert answer(router.ready()) == alone[0]


def test_a_draining_follower_finishes_its_groups_requests(cluster):
    router, of_rank = start(cluster, 2, 2)
    # On a busy machine too, the answer must end within the drain limit.
    options = {"max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = router.client().completions.create(model="m", prompt="a", **options)
    next(stream)
    [follower] = of_rank(1)
    follower.process.terminate()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert follower.process.wait(30) == 0


def test_the_smallest_cache_limits_the_group(cluster):
    cluster.etcd()
    router, _ = cluster.router(PT_MOE, "--tracks=2"), cluster.node("expert")
    cluster.node("track").wait_for_log("waiting for a place")
    follower = cluster.node("track", "--kv-cache=100kB")
    pages = follower.ready().metric("kv_pages")
    assert router.ready().client().models.list().data[0].max_model_len == pages // 4 * 16


def on_gpus(cluster, model, ordinals, scratch):
    cluster.etcd()
    router, _ = (
        cluster.router(model, "--tracks", len(ordinals), "--repair-wait=1"),
        cluster.node("expert"),
    )
    env = emulated(gpus=3) | {"TMPDIR": str(scratch)}
    flags = [("--sync=nccl", f"--device=cuda:{ordinal}") for ordinal in ordinals]
    tracks = [cluster.node("track", *own, env=env) for own in flags]
    return router.ready(), tracks


@pytest.mark.parametrize(
    ("model", "ordinals", "way"),
    [(PT_MOE, [0, 1, 2], "NCCL"), (TINY, [0, 1], "NCCL"), (PT_MOE, [0, 1, 1], "QUIC")],
)
def test_nccl_on_distinct_gpus_gives_the_bits_of_quic(cluster, model, ordinals, way, tmp_path):
    flags = ("--device=cuda", "--expert-device=cpu", "--tracks", len(ordinals))
    with serve(model, *flags, env=emulated()) as node:
        over_quic = answer(node.ready())
    router, tracks = on_gpus(cluster, model, ordinals, tmp_path)
    assert answer(router) == over_quic
    assert all(f"syncing over {way}" in track.log() for track in tracks)


def test_a_lost_member_ends_a_wait_in_nccl(cluster, tmp_path):
    router, tracks = on_gpus(cluster, PT_MOE, [0, 1, 2], tmp_path)
    before = complete(router, [1, 2], max_tokens=5, seed=1)
    ranks = {node["id"]: node["rank"] for node in router.status()["nodes"]}
    [lost] = [track for track in tracks if ranks[track.id] == 1]
    with endless_stream(router) as stream:
        lost.kill()
        with pytest.raises(openai.APIError, match="lost"):
            list(stream)
    # This member does not ask for NCCL, so the new group does without.
    cluster.node("track", "--device=cuda", env=emulated()).ready()
    assert complete(router.ready(), [1, 2], max_tokens=5, seed=1) == before


def test_nccl_needs_a_gpu(cluster):
    assert "needs --device cuda" in refusal("track", *cluster.join_flags, "--sync=nccl")

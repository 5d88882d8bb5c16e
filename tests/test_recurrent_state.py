"""A recurrent state keeps its bits through caching, speculation, preemption and a lost track."""

import pytest

from .common import STREAMED, complete
from .emulator import emulated
from .harness import serve
from .streams import Streams, undisturbed
from .test_families import FAMILIES
from .test_reuse import NO_CACHE_OR_DRAFTS, OTHER, TEXT, ask

MODEL = FAMILIES / "qwen3_next"
LAYOUTS = [
    "--threads=2",
    "--expert-nodes=2 --lanes=4",
    "--tracks=2 --chunk-tokens=24",
    "--device=cuda",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_snapshots_change_no_bit(layout):
    # The third prompt finds its KV cached but no state, and leaves a snapshot for the fourth.
    prompts = [TEXT, TEXT + OTHER[:20], TEXT[:50] + OTHER[:20], TEXT[:50] + OTHER[5:9]]
    found = []
    for flags in [NO_CACHE_OR_DRAFTS, ()]:
        with serve(MODEL, *layout.split(), *flags, env=emulated()) as node:
            found.append([ask(node.ready(), prompt, max_tokens=3) for prompt in prompts])
            node.wait(lambda n=node: n.metric("recurrent_states_used") == 0, "all states were free")
    (expected, _), (answers, cached) = (zip(*each, strict=True) for each in found)
    assert (answers, cached) == (expected, (0, 80, 0, 48))


def test_a_conversation_goes_on_from_within_its_answer():
    only = {"logit_bias": {"65": 100}, "max_tokens": 150}
    with serve(MODEL, *NO_CACHE_OR_DRAFTS) as plain, serve(MODEL) as node:
        ask(node.ready(), TEXT[:9], **only)
        longer = TEXT[:9] + [65] * 150 + OTHER[:5]
        assert ask(node, longer) == (ask(plain.ready(), longer)[0], 128)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rejected_draft_tokens_leave_no_trace(layout):
    options = {"temperature": 2, "n": 2, "logit_bias": {"65": 60, "66": 57}, "max_tokens": 90}
    found = []
    for flags in [NO_CACHE_OR_DRAFTS, ("--draft-tokens=12",)]:
        with serve(MODEL, *layout.split(), *flags, env=emulated()) as node:
            found.append(ask(node.ready(), TEXT[:9], **options))
            drafted, accepted = (
                node.metric(f"spec_decode_num_{n}_tokens_total") for n in ["draft", "accepted"]
            )
    assert found[0] == found[1] and 0 < accepted < drafted


def test_a_gpu_moves_snapshots_to_the_host_and_back():
    with serve(MODEL, "--device=cuda", "--kv-cache=48kB", env=emulated()) as node:
        found = [ask(node.ready(), prompt[:60], max_tokens=2) for prompt in [TEXT, OTHER] * 2]
        assert node.metric("recurrent_states") == 2
    answers, cached = zip(*found, strict=True)
    assert (answers[2:], cached) == (answers[:2], (0, 0, 48, 48))


def test_few_states_and_preemption():
    options = {"n": 6, "max_tokens": 400, "seed": 7}
    with serve(MODEL, *NO_CACHE_OR_DRAFTS) as node:
        alone = ask(node.ready(), TEXT[:30], **options)[0]
    with serve(MODEL, "--kv-cache=260kB", "--chunk-tokens=7") as node:
        assert ask(node.ready(), TEXT[:30], **options)[0] == alone
        assert node.metric("num_preemptions_total") > 0 and node.metric("recurrent_states") < 6
        assert complete(node, [1], max_tokens=1).finish_reason == "length"


def test_streams_resume_on_another_track(cluster):
    with serve(MODEL) as node:
        cases = undisturbed(node.ready(), [STREAMED[3] | {"max_tokens": 2500}])
    cluster.etcd()
    router, lost, _ = cluster.router(MODEL), cluster.node("track"), cluster.node("expert")
    with Streams(router.ready().url, cases, count=2) as streams:
        lost.kill()
        cluster.node("track")
        streams.wait(lambda: router.metric("resumptions_total") > 0, "a resumption")

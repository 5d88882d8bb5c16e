"""The prefix cache and speculative decoding save work, and change no bit."""

import pytest

from .common import PENALTIES, TINY_PAGE_BYTES, reference
from .emulator import emulated
from .harness import FIXTURES, TINY, serve

NO_CACHE_OR_DRAFTS = ("--prefix-cache=0", "--draft-tokens=0")
TEXT = reference("granitemoe-bf16")["tokens"][:100]
OTHER = TEXT[::-1]
# The layouts cover sliding windows, shared KV and split heads.
LAYOUTS = [
    (TINY, ()),
    (TINY, ("--tracks=2", "--expert-nodes=2", "--lanes=2")),
    (FIXTURES / "pt-moe", ("--tracks=3", "--chunk-tokens=24")),
    (FIXTURES / "shared-kv", ("--expert-nodes=1", "--lanes=4")),
]


def ask(node, prompt, key="none", extra=None, **options):
    """Returns the choices with exact floats, and the number of cached prompt tokens."""
    options = {"max_tokens": 12, "logprobs": 2, "seed": 5} | options
    reply = node.client(key).completions.create(
        model="m", prompt=prompt, extra_body={"ignore_eos": True} | (extra or {}), **options
    )
    return [c.model_dump() for c in reply.choices], reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(("model", "flags"), LAYOUTS)
def test_a_cached_prefix_changes_no_bit(model, flags):
    prompts = [TEXT, TEXT, TEXT[:70] + OTHER * 2, TEXT[:64], TEXT[:10]]
    with serve(model, *flags, *NO_CACHE_OR_DRAFTS) as plain, serve(model, *flags) as node:
        expected, never = zip(*(ask(plain.ready(), prompt) for prompt in prompts), strict=True)
        answers, cached = zip(*(ask(node.ready(), prompt) for prompt in prompts), strict=True)
        assert (answers, cached, never) == (expected, (0, 96, 64, 48, 0), (0,) * 5)
        assert node.metric("prefix_cache_hits_total") == sum(cached)
        node.wait(lambda: node.metric("kv_pages_used") == 0, "all pages were free")


def test_a_prefix_stays_within_its_key_and_salt():
    scopes = [("a", None), ("b", None), ("a", "1"), ("a", "2"), ("a1", None)]
    with serve(TINY) as node:
        for expected in [0, 96]:
            for key, salt in scopes:
                assert ask(node.ready(), TEXT, key, {"cache_salt": salt})[1] == expected


def test_usage_counts_a_prompt_once_and_streams_report_it():
    with serve(TINY) as node:
        assert [ask(node.ready(), TEXT, n=1)[1], ask(node, TEXT, n=3)[1]] == [0, 96]
        # A prompt's scores are in no cache.
        assert ask(node, TEXT, echo=True)[1] == 0
        options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 2}
        messages = [{"role": "user", "content": "All aboard! " * 9}]
        create = node.client().chat.completions.create
        first, again = ([*create(model="m", messages=messages, **options)][-1].usage for _ in "12")
        assert first.prompt_tokens_details.cached_tokens == 0
        assert 0 < again.prompt_tokens - again.prompt_tokens_details.cached_tokens <= 16


def test_kept_prefixes_stay_within_their_memory():
    with serve(TINY, "--prefix-cache", 9 * TINY_PAGE_BYTES) as node:
        assert [ask(node.ready(), prompt)[1] for prompt in [TEXT, OTHER, TEXT]] == [0, 0, 48]
        node.wait(lambda: node.metric("kv_pages_kept") == 9, "nine pages were kept")


@pytest.mark.parametrize("tracks", [1, 2])
def test_a_gpu_moves_evicted_pages_to_the_host_and_back(tracks):
    # One prompt fills the device's cache. A GPU pads a head of 18 to 32.
    flags = ("--device=cuda", "--tracks", tracks, "--kv-cache", 7 * 12288 // tracks)
    with serve(TINY, *flags, env=emulated()) as node:
        found = [ask(node.ready(), prompt, max_tokens=3) for prompt in [TEXT, OTHER] * 2]
        assert node.metric("kv_pages") == 7 * tracks
    answers, cached = zip(*found, strict=True)
    assert (answers[2:], cached) == (answers[:2], (0, 0, 96, 96))


def test_any_router_sends_a_conversation_back_to_its_group(cluster):
    cluster.etcd()
    routers, tracks = [cluster.router(TINY) for _ in "12"], [cluster.node("track") for _ in "123"]
    cluster.node("expert")
    for router in routers:
        router.wait(lambda r=router: len(r.status()["nodes"]) == 6, "it saw all nodes")
    for node in tracks + routers:
        node.ready()
    # The prompts are sent at once, so that they spread over the groups.
    prompts = [[start, *TEXT] for start in range(6)]
    assert ask(routers[0], prompts)[1] == 0
    assert all(track.metric("prefix_cache_queries_total") for track in tracks)
    assert [ask(routers[1], prompt + OTHER[:9])[1] for prompt in prompts] == [96] * 6


@pytest.mark.parametrize(("model", "flags"), LAYOUTS)
def test_draft_tokens_change_no_bit(model, flags):
    # Few tokens and low temperatures make the answers repeat themselves, though not always.
    few = {"logit_bias": {str(token): 30 for token in range(65, 68)}, "max_tokens": 200}
    requests = [
        {"temperature": 0},
        {"temperature": 0.25, "n": 3},
        {"temperature": 2, "n": 3, "logit_bias": {"65": 60, "66": 58}},
        {"temperature": 0.1, "stop": "CCCA"},
    ]
    requests = [few | each for each in requests]
    requests.append(
        few | {"temperature": 0, "extra": {k: v / 50 for k, v in PENALTIES.items() if v < 1}}
    )
    with serve(model, *flags, *NO_CACHE_OR_DRAFTS) as plain, serve(model, *flags) as node:
        for each in requests:
            assert ask(node.ready(), TEXT[:9], **each) == ask(plain.ready(), TEXT[:9], **each)
        drafted, accepted = (
            node.metric(f"spec_decode_num_{n}_tokens_total") for n in ["draft", "accepted"]
        )
        assert 0 < accepted < drafted and plain.metric("spec_decode_num_draft_tokens_total") == 0

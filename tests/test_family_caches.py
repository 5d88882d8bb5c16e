"""Index keys, summaries, windows and n-grams keep their bits through all that moves a sequence."""

import pytest

from .common import STREAMED, VARIANTS, answer, together
from .emulator import emulated
from .harness import serve
from .streams import Streams, undisturbed
from .test_families import FAMILIES
from .test_invariance import instruction_sets
from .test_reuse import NO_CACHE_OR_DRAFTS, OTHER, TEXT, ask

NAMES = ["deepseek_v4", "deepseek_v4-fp4", "gemma4_text", "glm5_next", "glm_moe_dsa", "qwen4_exp"]
ON_CPU = [(name, "cpu") for name in NAMES]


@pytest.mark.parametrize(("name", "device"), [*ON_CPU, ("deepseek_v4", "cuda")])
def test_a_cached_prefix_changes_no_bit(name, device):
    # The prompts part within a group of positions, and the last goes on beyond a group of 128.
    prompts = [TEXT, TEXT + OTHER[:20], TEXT[:50] + OTHER[:20], TEXT[:50] + OTHER[5:9]]
    prompts += [TEXT + OTHER] * (device == "cpu")
    found = []
    for flags in [NO_CACHE_OR_DRAFTS, ()]:
        with serve(FAMILIES / name, "--device", device, *flags, env=emulated()) as node:
            found.append([ask(node.ready(), prompt, max_tokens=3) for prompt in prompts])
            node.wait(lambda n=node: n.metric("kv_pages_used") == 0, "all pages were free")
    (expected, _), (answers, cached) = (zip(*each, strict=True) for each in found)
    assert answers == expected and cached[1] >= 80 and cached[3] == 48


@pytest.mark.parametrize(("name", "device"), [*ON_CPU, ("qwen4_exp", "cuda")])
def test_rejected_draft_tokens_leave_no_trace(name, device):
    options = {"temperature": 2, "logit_bias": {"65": 60, "66": 57}}
    options |= {"n": 2, "max_tokens": 200} if device == "cpu" else {"max_tokens": 50}
    found = []
    for flags in [NO_CACHE_OR_DRAFTS, ("--draft-tokens=12", "--expert-nodes=1", "--lanes=2")]:
        with serve(FAMILIES / name, "--device", device, *flags, env=emulated()) as node:
            found.append(ask(node.ready(), TEXT[:9], **options))
            drafted, accepted = (
                node.metric(f"spec_decode_num_{n}_tokens_total") for n in ["draft", "accepted"]
            )
    assert found[0] == found[1] and 0 < accepted < drafted


@pytest.mark.parametrize("name", NAMES)
def test_preemption_changes_no_bit(name):
    # Few sequences of GLM-5.3 get a state, so only long ones can fill the rest of the cache.
    size, tokens = ("400kB", 1600) if name == "glm5_next" else ("300kB", 400)
    options = {"n": 6, "max_tokens": tokens, "seed": 7}
    with serve(FAMILIES / name, *NO_CACHE_OR_DRAFTS) as node:
        alone = ask(node.ready(), TEXT[:30], **options)[0]
    with serve(FAMILIES / name, f"--kv-cache={size}", "--chunk-tokens=7") as node:
        assert ask(node.ready(), TEXT[:30], **options)[0] == alone
        assert node.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("name", NAMES)
def test_any_instruction_set_among_other_streams(name):
    with serve(FAMILIES / name, "--threads=1", *NO_CACHE_OR_DRAFTS) as node:
        alone = [answer(node.ready(), variant) for variant in VARIANTS]
    for isa in instruction_sets():
        with serve(FAMILIES / name, "--isa", isa, "--threads=3", "--chunk-tokens=45") as node:
            assert together(node.ready()) == alone


@pytest.mark.parametrize("name", ["deepseek_v4-fp4", "qwen4_exp"])
def test_streams_resume_on_another_track(name, cluster):
    with serve(FAMILIES / name) as node:
        cases = undisturbed(node.ready(), [STREAMED[3] | {"max_tokens": 1500}])
    cluster.etcd()
    router = cluster.router(FAMILIES / name)
    lost, _ = cluster.node("track"), cluster.node("expert")
    with Streams(router.ready().url, cases, count=2) as streams:
        lost.kill()
        cluster.node("track")
        streams.wait(lambda: router.metric("resumptions_total") > 0, "a resumption")

"""A GPU track whose experts are elsewhere: the expert cache and streaming, on the emulator."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from .common import TINY_LAYERS, TINY_TOP_K, answer, complete, together
from .emulator import emulated
from .harness import BINARY, ROOT, TINY, environment, serve, wait_for_shards
from .shapes import random_moe
from .streams import Stream, undisturbed
from .test_adapters import FLAGS, MIXED
from .test_cuda import gpu_refusal, on_gpu
from .test_families import FAMILIES
from .test_plan import plan

ON_HOST = "--expert-device=cpu"


@pytest.fixture(scope="module")
def all_on_gpu():
    with on_gpu() as node:
        return together(node.ready())


def until_cached(node, ask):
    """Returns what `ask` returns once the cache has been used, and everything before that."""
    found = [ask()]
    node.wait(lambda: node.metric("expert_cache_fills_total"), "a first copy")
    found.append(ask())
    assert node.metric("expert_cache_hits_total") > 0
    return found


@pytest.mark.parametrize("streaming", ["never", "always"])
@pytest.mark.parametrize("cache_bytes", [0, 100_000, 10_000_000])
def test_no_cache_and_no_streaming_changes_a_bit(all_on_gpu, cache_bytes, streaming):
    flags = f"--expert-cache={cache_bytes}", f"--stream-experts={streaming}", "--prefix-cache=0"
    with on_gpu(ON_HOST, *flags, "--draft-tokens=0") as node:
        assert together(node.ready()) == all_on_gpu
        hits, held = (node.metric(f"expert_cache_{it}") for it in ["hits_total", "bytes"])
        assert (hits > 0) == (held > 0) == (cache_bytes > 0) and held <= cache_bytes
        streamed = node.metric("streamed_pairs_total")
        assert (streamed > 0) == (streaming == "always")
        pairs = node.metric("track_tokens_total") * TINY_LAYERS * TINY_TOP_K
        assert hits + streamed + node.metric("expert_tokens_total") == pairs


@pytest.mark.parametrize(
    ("name", "weights"), [("gpt_oss-mxfp4", "q8"), ("deepseek_v3-plain", "q4"), ("gemma4", "q8")]
)
def test_copies_have_the_biases_and_activations_of_their_family(name, weights):
    def ask(node):
        return complete(node.ready(), list(range(40)), max_tokens=9, seed=1)

    flags = ("--weights", weights, "--prefix-cache=0")
    with on_gpu(*flags, model=FAMILIES / name) as node:
        expected = ask(node)
    with on_gpu(*flags, ON_HOST, "--stream-experts=always", model=FAMILIES / name) as node:
        assert until_cached(node, lambda: ask(node)) == [expected] * 2


def test_rows_with_adapters_share_steps_with_cached_ones():
    with on_gpu(*FLAGS) as node:
        expected = [chunks for _, chunks in undisturbed(node.ready(), MIXED)]
    with on_gpu(*FLAGS, ON_HOST, "--stream-experts=always") as node, ThreadPoolExecutor() as pool:
        url = node.ready().url

        def ask():
            return list(pool.map(lambda body: Stream().read(url, body).chunks, MIXED))

        assert until_cached(node, ask) == [expected] * 2


def test_a_track_fills_its_cache_from_expert_nodes_that_come_and_go(cluster, all_on_gpu):
    cluster.etcd()
    router = cluster.router(TINY, "--replicas=2", "--rebalance=0")
    track = cluster.node("track", "--device=cuda", "--expert-cache=100kB", env=emulated())
    experts = [cluster.node("expert") for _ in range(2)]
    wait_for_shards(router, [21, 21])
    router.ready()
    assert until_cached(track, lambda: answer(router)) == [all_on_gpu[0]] * 2
    experts[0].kill()
    assert together(router) == all_on_gpu
    assert 0 < track.metric("expert_cache_hits_total") < track.metric("expert_cache_queries_total")


def test_a_model_that_is_too_large_needs_no_flags_and_its_contexts_come_first(tmp_path):
    model = random_moe(tmp_path / "model", 2, 64, top_k=2, intermediate_size=64)
    sizes = plan(model)
    room = sizes["expert_bytes"] // 2

    def ask(node, tokens):
        return complete(node.ready(), [at % 251 for at in range(tokens)], max_tokens=3, seed=1)

    # This context takes most of the room, and a short prompt warms most experts.
    long = int(0.6 * room / sizes["kv_bytes_per_token"])
    with on_gpu(model=model) as node:
        expected = [ask(node, tokens) for tokens in [100, long]]
        assert not node.metric("expert_cache_queries_total")
    memory = sizes["track_bytes"] + room
    with on_gpu(f"--memory={memory}", "--prefix-cache=0", model=model) as node:
        assert ask(node, 100) == expected[0] and "stay in host memory" in node.log()
        node.wait(lambda: node.metric("expert_cache_bytes") > 0.6 * room, "a full cache")
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(ask, node, long)
            node.wait(lambda: node.metric("expert_cache_bytes") < 0.4 * room, "room for KV")
        assert asked.result() == expected[1] and not node.metric("num_preemptions_total")
        node.wait(lambda: node.metric("expert_cache_bytes") > 0.6 * room, "a full cache again")


def prefill(node, token, count):
    """Returns the logprobs after a prompt, and how many of its tokens were cached."""
    asked = {"prompt": [token] + [7] * count, "max_tokens": 1, "logprobs": 3, "seed": 1}
    reply = node.ready().client().completions.create(model="m", **asked)
    return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens


def test_a_kv_cache_that_cannot_grow_fails_a_request_but_spoils_no_prefix(tmp_path):
    full = tmp_path / "full"
    with on_gpu(ON_HOST, "--kv-cache=600kB", full=full) as node:
        expected, _ = prefill(node, 1, 600)
        # Most of that prefix moves to the host, and the cache shrinks.
        for token in [2, 3]:
            prefill(node, token, 1)
        full.touch()
        with pytest.raises(openai.InternalServerError, match="too little GPU memory"):
            prefill(node, 1, 600)
        full.unlink()
        assert prefill(node, 1, 600) == (expected, 0)
        prefill(node, 2, 1)
        assert prefill(node, 1, 600) == (expected, 592)


def test_float_experts_are_never_copied():
    with on_gpu(ON_HOST, "--weights=bf16") as node:
        answer(node.ready())
        assert node.metric("expert_cache_queries_total") == node.metric("streamed_pairs_total") == 0
    for flag in ["--expert-cache=1MB", "--stream-experts=always"]:
        assert "bf16 experts give other bits" in gpu_refusal(ON_HOST, "--weights=bf16", flag)


def test_a_cpu_track_can_cache_too():
    with serve(TINY) as node:
        expected = answer(node.ready())
    with serve(TINY, "--expert-nodes=2", "--expert-cache=100kB") as node:
        assert until_cached(node.ready(), lambda: answer(node)) == [expected] * 2


def test_the_gpu_benchmark_compares_all_layouts_and_keeps_its_results(tmp_path):
    sizes = f"--large-config={TINY}/config.json --card-memory=2MB --long-prompt=40"
    command = [sys.executable, ROOT / "benches/gpu.py", "--binary", BINARY, "--out", tmp_path]
    command += f"{sizes} --output-tokens=8 --caches 50kB 1MB --parts cache".split()
    done = subprocess.run(command, env=environment(emulated()), capture_output=True, text=True)
    results = (tmp_path / "results.md").read_text()
    assert "| logprobs in 5 layouts | 1 distinct | 1 | met |" in results, done.stdout
    assert done.returncode == ("MISSED" in results)


def test_plan_predicts_what_a_card_holds_and_gains():
    def on_card(size):
        config = ROOT / "benches/configs/qwen3-30b.json"
        return plan(config, "--weights=q4", f"--gpu-memory={size}")["gpu"]

    small, large, whole = map(on_card, ["8GiB", "16GiB", "80GiB"])
    assert [it["holds_experts"] for it in [small, large, whole]] == [False, False, True]
    decodes = [it["predictions"][0] for it in [small, large, whole]]
    for figure in ["cached_bytes", "hit_rate", "tokens_per_second"]:
        assert 0 < decodes[0][figure] < decodes[1][figure] < decodes[2][figure]
    for row in small["predictions"][::2]:
        assert row["tokens_per_second"] > row["host_experts_tokens_per_second"]
    assert small["predictions"][0]["cached_bytes"] < small["memory_bytes"] < 8 << 30

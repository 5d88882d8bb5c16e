"""PT-MoE and shared KV against tamm, and what their caches hold."""

import statistics
from array import array

import pytest

from .accuracy import Errors, logprob_errors
from .common import (
    complete,
    copy_of_tiny,
    edit_config,
    edit_tensor,
    reference,
    refusal,
)
from .emulator import emulated
from .harness import FIXTURES, serve

NAMES = ["pt-moe", "pt-moe-norms", "pt-moe-post-norm", "shared-kv", "unshared-kv"]
PT_MOE = FIXTURES / "pt-moe"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chunk", [512, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    ("device", "bounds"), [("cpu", Errors(0.002, 0.0026)), ("cuda", Errors(0.01, 0.089))]
)
def test_logprobs_agree_with_tamm(name, chunk, device, bounds):
    flags = ("--weights=bf16", "--chunk-tokens", chunk, "--device", device)
    with serve(FIXTURES / name, *flags, env=emulated()) as node:
        assert logprob_errors(node.ready(), reference(name)).are_within(bounds)


@pytest.mark.parametrize(
    ("weights", "bounds"), [("q8", Errors(0.08, 0.54)), ("q4", Errors(0.2, 0.94))]
)
def test_quantized_weights(weights, bounds):
    with serve(PT_MOE, "--weights", weights) as node:
        assert logprob_errors(node.ready(), reference("pt-moe")).are_within(bounds)


@pytest.mark.parametrize(
    "change",
    [
        {"local_attention_window_size": 8},
        {"experts_router_logits_cap": None},
        {"attention_layer_pattern": ["local_rope"]},
    ],
)
def test_a_misread_option_would_be_noticed(change, tmp_path):
    model = copy_of_tiny(tmp_path, PT_MOE)
    edit_config(model, **change)
    with serve(model, "--weights=bf16") as node:
        assert logprob_errors(node.ready(), reference("pt-moe")).median > 0.01


@pytest.mark.parametrize("scale", ["1000", "0.001"])
@pytest.mark.parametrize(
    ("flags", "bounds"),
    [("--expert-nodes=2", Errors(0.01, 0.0079)), ("--device=cuda", Errors(0.02, 0.063))],
)
def test_the_combine_is_accurate_at_any_scale_under_a_norm(scale, flags, bounds, tmp_path):
    def scaled(data):
        return array("f", (value * float(scale) for value in array("f", data))).tobytes()

    model, expected = copy_of_tiny(tmp_path, FIXTURES / "pt-moe-norms"), reference("pt-moe-norms")
    for block in range(3):
        name = f"layers.segment_{block}.layer_0.feed_forward.experts.output_transform.weight"
        edit_tensor(model, name, scaled)
    with serve(model, "--weights=bf16", flags, env=emulated()) as node:
        errors = logprob_errors(node.ready(), expected | {"logprobs": expected["scaled"][scale]})
    assert errors.are_within(bounds)


@pytest.mark.parametrize(("name", "pages"), [("pt-moe", 30), ("shared-kv", 13)])
def test_the_same_bits_in_any_chunks_and_after_preemption(name, pages):
    # The choices of one request are sure to run together.
    options = {"model": "m", "prompt": [1, 2, 3] * 9, "n": 6, "max_tokens": 150, "seed": 7}
    options |= {"echo": True, "logprobs": 2, "extra_body": {"ignore_eos": True}}
    with serve(FIXTURES / name, "--max-running=1") as node:
        alone = node.ready().client().completions.create(**options).choices
        page_bytes = int(node.metric("kv_page_bytes"))
    with serve(FIXTURES / name, "--chunk-tokens=7", "--kv-cache", pages * page_bytes) as node:
        assert node.ready().client().completions.create(**options).choices == alone
        assert node.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("flags", ["--chunk-tokens=40", "--tracks=2", "--device=cuda"])
def test_shared_layers_may_skip_the_rows_that_are_not_scored(flags):
    prompts = [list(range(length)) for length in [100, 3, 57]]
    options = {"model": "m", "prompt": prompts, "max_tokens": 5, "seed": 1, "logprobs": 2}
    with serve(FIXTURES / "shared-kv", flags, env=emulated()) as node:
        create = node.ready().client().completions.create
        skipping, scoring = (create(**options, echo=echo).choices for echo in [False, True])
    for some, every in zip(skipping, scoring, strict=True):
        count = len(some.logprobs.token_logprobs)
        assert some.logprobs.token_logprobs == every.logprobs.token_logprobs[-count:]


def test_shared_layers_have_no_cache():
    with serve(FIXTURES / "shared-kv") as node:
        # Two of four layers have a cache, each with two KV heads of 6 keys and 16 padded values for
        # 16 tokens.
        assert node.ready().metric("kv_page_bytes") == 2 * 2 * (6 + 16) * 16 * 2


def test_window_layers_give_their_pages_back():
    with serve(PT_MOE, "--chunk-tokens=64") as node:
        options = {"max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}
        with node.ready().client().completions.create(model="m", prompt=[7] * 4000, **options) as s:
            next(s), next(s)
            pages, tokens = node.metric("kv_pages_used"), node.metric("track_tokens_total")
        # The pages are those of one global layer, and at most two for each of three windows.
        assert 4000 / 16 < pages <= tokens / 16 + 2 + 3 * 2
        node.wait(lambda: node.metric("kv_pages_used") == 0, "all pages were free")
        page_bytes = int(node.metric("kv_page_bytes"))

    # Four global layers would hold 400 tokens in these pages.
    with serve(PT_MOE, "--chunk-tokens=64", "--kv-cache", 100 * page_bytes) as node:
        longest = node.ready().client().models.list().data[0].max_model_len
        assert longest == (100 - 3 * 6) * 16
        scores = complete(node, [7] * (longest - 20), max_tokens=20).logprobs.token_logprobs
        assert len(scores) == 20 and statistics.mean(scores) < 0


@pytest.mark.parametrize(
    ("name", "changes", "flags", "named"),
    [
        (
            "pt-moe",
            {"num_layers_per_track_per_sync_point": 3},
            [],
            "(3) does not divide num_layers_per_track (4)",
        ),
        ("pt-moe", {}, ["--tracks=4"], "--tracks is 4, but the model has only 3 tracks"),
        ("granitemoe-bf16", {}, ["--tracks=3"], "--tracks is 3, but the model has only 2 KV heads"),
        ("pt-moe", {"num_kv_heads": 3}, [], "num_kv_heads (3) does not divide num_heads (4)"),
        ("pt-moe", {"num_tracks": 1}, ["--tracks=2"], "the model has only 1 tracks"),
        ("pt-moe", {"num_heads": 0}, [], "num_heads (0)"),
        ("pt-moe", {"pre_norm": "layer_norm"}, [], "pre_norm: unknown variant `layer_norm`"),
        ("pt-moe", {"attention_layer_pattern": []}, [], "attention_layer_pattern"),
        ("pt-moe", {"tracks_combine_op": "max"}, [], "mean or sum"),
        ("pt-moe", {"adapters": {"a": 1}}, [], "adapters"),
        ("pt-moe", {"num_tracks": 2}, [], "but the config says [2, 36]"),
        ("shared-kv", {"num_kv_reuse_layers": 4}, [], "(4) must be below num_layers (4)"),
    ],
)
def test_a_config_that_cannot_work(name, changes, flags, named, tmp_path):
    model = copy_of_tiny(tmp_path, FIXTURES / name)
    edit_config(model, **changes)
    assert named in refusal("serve", "--model", model, "--port=0", *flags)

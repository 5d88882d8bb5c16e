"""`--kv-format q8` stays close to f16, and keeps its own bits through all that moves a sequence."""

import json

import pytest

from .accuracy import Errors, logprob_errors
from .common import VARIANTS, answer, eval_figures, reference, refusal, together
from .emulator import emulated
from .harness import FIXTURES, ROOT, TINY, run, serve
from .test_contexts import LONG, NEXT_TURN, layout_name
from .test_families import FAMILIES
from .test_invariance import instruction_sets
from .test_reuse import NO_CACHE_OR_DRAFTS, ask

Q8 = "--kv-format=q8"
# These have sinks, windows, shared KV, two sizes of heads, and recurrent layers beside attention.
NAMES = [
    "granitemoe-bf16",
    "shared-kv",
    *(f"families/{it}" for it in ["gpt_oss", "gemma4", "qwen3_next"]),
]


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_stay_close_to_transformers(name):
    with serve(FIXTURES / name, "--weights=bf16", Q8) as node:
        errors = logprob_errors(node.ready(), reference(name))
    assert errors.are_within(Errors(0.03, 0.3))


@pytest.mark.parametrize("model", [FIXTURES / name for name in NAMES], ids=layout_name)
def test_the_same_bits_on_any_instruction_set_among_other_streams(model):
    with serve(model, Q8, "--threads=1", *NO_CACHE_OR_DRAFTS) as node:
        alone = [answer(node.ready(), variant) for variant in VARIANTS]
    for isa in instruction_sets():
        with serve(model, Q8, "--isa", isa, "--threads=3", "--chunk-tokens=45") as node:
            assert together(node.ready()) == alone


def test_stored_pages_serve_only_their_own_format(tmp_path):
    with serve(TINY, Q8, *NO_CACHE_OR_DRAFTS) as node:
        expected = ask(node.ready(), NEXT_TURN)[0]
    found = []
    for flags, prompt in [([Q8], LONG), ([], NEXT_TURN), ([Q8], NEXT_TURN)]:
        with serve(TINY, *flags, "--prefix-dir", tmp_path) as node:
            found.append(ask(node.ready(), prompt))
            node.stop()
    assert found[2] == (expected, 992) and found[1][1] == 0 and found[1][0] != expected


def test_a_track_of_the_other_format_is_turned_away(cluster):
    cluster.etcd(), cluster.router(TINY), cluster.node("track").ready()
    assert "+kv-q8-v1, but track-" in refusal("track", *cluster.join_flags, Q8)


def test_eval_keeps_its_reference_in_f16():
    flags = ("--model", TINY, "--weights=bf16", "--reference", TINY, "--text", ROOT / "README.md")
    flags += ("--chunks=2", "--chunk-length=128")
    plain, coded = (eval_figures(*flags, *more)["text", "KL"]["value"] for more in [(), (Q8,)])
    assert plain == 0 < coded < 0.01


def test_plan_counts_eight_and_a_half_bits_for_heads_of_64(tmp_path):
    config = json.loads((TINY / "config.json").read_text())
    config |= {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plans = [
        json.loads(run("plan", "--model", tmp_path, "--json", *it).stdout) for it in [[], [Q8]]
    ]
    assert plans[1]["kv_bytes_per_token"] / plans[0]["kv_bytes_per_token"] == 8.5 / 16


def test_what_has_no_kernel_is_refused():
    start = ("serve", "--port=0", Q8, "--model")
    assert "only on a CPU" in refusal(*start, TINY, "--device=cuda", env=emulated())
    assert "all latent or sparse" in refusal(*start, FAMILIES / "deepseek_v3")

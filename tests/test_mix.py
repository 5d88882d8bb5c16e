"""`--weights q4_mix`, on a model that is wide enough for its blocks."""

import pytest

from .common import complete, eval_figures
from .emulator import emulated
from .harness import ROOT, TINY, serve
from .shapes import random_moe
from .test_plan import CONFIGS, plan

MIX = "--weights=q4_mix"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    return random_moe(tmp_path_factory.mktemp("mix") / "model", 2, 4, top_k=4, **sizes)


def ask(node):
    return complete(node.ready(), list(range(20)), max_tokens=5, seed=1)


def test_its_bits_do_not_depend_on_the_cpu_or_on_where_the_experts_are(model):
    answers = []
    for flags in [(), ("--isa=scalar", "--expert-nodes=2"), ("--expert-device=cuda",)]:
        with serve(model, MIX, *flags, env=emulated()) as node:
            answers.append(ask(node))
    assert answers[0] == answers[1] == answers[2]


def test_it_is_close_to_the_original_and_smaller_than_q4(model):
    def divergence(weights):
        flags = ("--model", model, weights, "--reference", model, "--text", ROOT / "README.md")
        return eval_figures(*flags, "--chunks=2", "--chunk-length=128")["text", "KL"]["value"]

    assert divergence("--weights=q8") < divergence(MIX) < 0.01
    mix, q4 = (plan(CONFIGS / "qwen3-30b.json", it) for it in [MIX, "--weights=q4"])
    assert mix["weight_bytes_per_token"] < 0.85 * q4["weight_bytes_per_token"]


def test_rows_that_are_no_multiple_of_256_keep_the_formats_of_q4():
    with serve(TINY, MIX) as mix, serve(TINY, "--weights=q4") as q4:
        assert ask(mix) == ask(q4)

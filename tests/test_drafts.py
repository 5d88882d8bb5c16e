"""Draft models and layers for multi-token prediction change no bit."""

import pytest

from .common import PENALTIES, copy_of_tiny, edit_tensor, refusal
from .emulator import emulated
from .harness import FIXTURES, SMOLLM2, TINY, serve
from .test_reuse import NO_CACHE_OR_DRAFTS, TEXT, ask

PREDICTION = FIXTURES / "prediction"
PREDICTING = "INFO drafting with the layer for multi-token prediction"
# A layer with random weights is right only where the request leaves it little choice.
FEW = {"logit_bias": {"65": 100, "66": 99}, "temperature": 2, "max_tokens": 60}


def counts(node):
    return [node.metric(f"spec_decode_num_{n}_tokens_total") for n in ["accepted", "draft"]]


def check_against_no_drafts(model, flags, requests, env=None):
    """Returns the drafting server's log."""
    with (
        serve(model, *flags, *NO_CACHE_OR_DRAFTS, env=env) as plain,
        serve(model, *flags, env=env) as node,
    ):
        for each in requests:
            assert ask(node.ready(), TEXT, **each)[0] == ask(plain.ready(), TEXT, **each)[0]
        assert counts(node)[0] > 0 and node.metric("spec_decode_draft_seconds_total") > 0
        assert counts(plain) == [0, 0] and "drafting with" not in plain.log()
        return node.log()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("glm4_moe_lite", ["--expert-nodes=2", "--lanes=2"]),
        ("glm4_moe.gguf", ["--tracks=2", "--chunk-tokens=24"]),
        ("qwen3_next", ["--expert-nodes=1"]),
        ("qwen4_exp.gguf", ["--weights=q4"]),
    ],
)
def test_a_prediction_layer_drafts_by_default(name, flags):
    requests = [FEW, FEW | {"n": 10}, {"temperature": 0, "echo": True}]
    assert PREDICTING in check_against_no_drafts(PREDICTION / name, flags, requests)


def test_a_prediction_layer_drafts_on_a_gpu():
    requests = [FEW | {"max_tokens": 12}]
    check_against_no_drafts(PREDICTION / "glm4_moe", ["--device=cuda"], requests, emulated())


@pytest.mark.parametrize("draft", [TINY, FIXTURES / "families" / "qwen3_next"])
def test_a_draft_model_changes_no_bit_in_answers_longer_than_its_context(draft):
    flags = ["--expert-nodes=1", "--draft-model", draft, "--draft-weights=q4"]
    requests = [FEW, FEW | {"n": 10}, {"extra": PENALTIES}, FEW | {"max_tokens": 2100}]
    assert "drafting with the draft model" in check_against_no_drafts(TINY, flags, requests)


def test_a_prediction_layer_takes_no_memory_that_the_context_needs():
    model, shares = PREDICTION / "glm4_moe", ["--adapter-memory=0", "--grammar-memory=0"]
    with serve(model, "--memory=1MB", *shares) as node:
        assert "do not fit" in node.ready().log() and PREDICTING not in node.log()
    flags = ["--memory=1.4MB", "--max-running=1", *shares]
    with serve(model, *flags) as node:
        assert "it would cut the context" in node.ready().log() and PREDICTING not in node.log()
    for flag in ["--max-model-len=256", "--draft-layer"]:
        with serve(model, *flags, flag) as node:
            assert PREDICTING in node.ready().log()


def test_a_machine_that_invites_gives_up_experts_for_the_layer_only_if_asked(tmp_path):
    flags = ["--invite", tmp_path / "token", "--state-dir", tmp_path, "--listen=127.0.0.1:0"]
    flags += ["--memory=760kB", "--kv-cache=100kB", "--grammar-memory=0", "--max-running=1"]
    with serve(PREDICTION / "glm4_moe", *flags) as node:
        assert "not drafting" in node.ready().log()
    with serve(PREDICTION / "glm4_moe", *flags, "--draft-layer") as node:
        node.wait_for_log(PREDICTING), node.wait_for_log("lack .* of memory")


def test_a_damaged_prediction_layer_stops_the_server_only_if_it_was_asked_for(tmp_path):
    model = copy_of_tiny(tmp_path, PREDICTION / "glm4_moe")
    edit_tensor(model, "model.layers.3.eh_proj.weight", lambda old: b"\xff" * len(old))
    with serve(model) as node:
        assert ask(node.ready(), TEXT) and "not drafting" in node.log()
    assert "eh_proj" in refusal("serve", "--port=0", "--model", model, "--draft-layer")
    assert "no such layer" in refusal("serve", "--port=0", "--model", TINY, "--draft-layer")


def test_a_part_of_a_prediction_layer_is_left_alone():
    with serve(FIXTURES / "families" / "deepseek_v3") as node:
        assert "not drafting" in node.ready().log() and "it is missing" in node.log()
        assert ask(node, TEXT)


def test_a_draft_model_that_cannot_serve_is_refused_with_the_cause(tmp_path):
    command = ("serve", "--port=0", "--model", TINY, "--draft-model")
    assert "--draft-model" in refusal(*command, tmp_path / "missing")
    assert "has other tokens" in refusal(*command, SMOLLM2)
    assert "do not fit" in refusal(*command, TINY, "--memory=2MB")
    weights = copy_of_tiny(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(weights) in refusal(*command, weights.parent)

"""Logprobs against those of transformers in float32."""

import pytest

from .accuracy import Errors, logprob_errors
from .common import TINY_EXPERTS, copy_of_tiny, edit_tensor, reference
from .harness import FIXTURES, GRANITE, SMOLLM2, serve

TINY_BOUNDS = {"bf16": Errors(0.01, 0.017), "q8": Errors(0.04, 0.11), "q4": Errors(0.2, 0.68)}
REAL_P95_BOUNDS = {
    "granite": {"bf16": 0.038, "q8": 0.3, "q4": 1.2},
    "smollm2": {"bf16": 0.0032, "q8": 0.33, "q4": 1.8},
}


@pytest.mark.parametrize("name", ["granitemoe-bf16", "llama-f16-sharded", "llama-f32"])
@pytest.mark.parametrize("weights", TINY_BOUNDS)
def test_tiny_checkpoints(name, weights):
    with serve(FIXTURES / name, "--weights", weights) as node:
        assert logprob_errors(node.ready(), reference(name)).are_within(TINY_BOUNDS[weights])


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_two_swapped_experts_would_be_noticed(layer, tmp_path):
    def swap_first_two(data):
        size = len(data) // TINY_EXPERTS
        return data[size : 2 * size] + data[:size] + data[2 * size :]

    model = copy_of_tiny(tmp_path)
    for name in ["input_linear", "output_linear"]:
        edit_tensor(model, f"model.layers.{layer}.block_sparse_moe.{name}.weight", swap_first_two)
    with serve(model, "--weights", "bf16") as node:
        errors = logprob_errors(node.ready(), reference("granitemoe-bf16"))
    assert errors.median > TINY_BOUNDS["bf16"].median


@pytest.mark.parametrize(("model", "name"), [(GRANITE, "granite"), (SMOLLM2, "smollm2")])
@pytest.mark.parametrize(("weights", "times_bf16"), [("bf16", 1), ("q8", 3), ("q4", 12)])
def test_real_models(model, name, weights, times_bf16):
    """The median's yardstick is the error of transformers' own bf16 on the same tokens."""
    expected = reference(name)
    assert len(expected["tokens"]) > 1000
    with serve(model, "--weights", weights) as node:
        errors = logprob_errors(node.ready(), expected)
    median = times_bf16 * expected["bf16_median_error"]
    assert errors.are_within(Errors(median, REAL_P95_BOUNDS[name][weights]))

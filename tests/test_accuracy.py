"""Logprobs against those of transformers in float32."""

import pytest

from .common import TINY_EXPERTS, copy_of_tiny, edit_tensor, median_error, reference
from .harness import FIXTURES, GRANITE, SMOLLM2, serve

TINY_LIMIT = 0.01


@pytest.mark.parametrize("name", ["granitemoe-bf16", "llama-f16-sharded", "llama-f32"])
@pytest.mark.parametrize(("weights", "limit"), [("bf16", TINY_LIMIT), ("q8", 0.04), ("q4", 0.2)])
def test_tiny_checkpoints(name, weights, limit):
    with serve(FIXTURES / name, "--weights", weights) as node:
        assert median_error(node.ready(), reference(name)) < limit


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_two_swapped_experts_would_be_noticed(layer, tmp_path):
    def swap_first_two(data):
        size = len(data) // TINY_EXPERTS
        return data[size : 2 * size] + data[:size] + data[2 * size :]

    model = copy_of_tiny(tmp_path)
    for name in ["input_linear", "output_linear"]:
        edit_tensor(model, f"model.layers.{layer}.block_sparse_moe.{name}.weight", swap_first_two)
    with serve(model, "--weights", "bf16") as node:
        assert median_error(node.ready(), reference("granitemoe-bf16")) > TINY_LIMIT


@pytest.mark.parametrize(("model", "name"), [(GRANITE, "granite"), (SMOLLM2, "smollm2")])
@pytest.mark.parametrize(("weights", "times_bf16"), [("bf16", 1), ("q8", 3), ("q4", 12)])
def test_real_models(model, name, weights, times_bf16):
    """The yardstick is the error of transformers' own bf16 on the same tokens."""
    expected = reference(name)
    assert len(expected["tokens"]) > 1000
    with serve(model, "--weights", weights) as node:
        error = median_error(node.ready(), expected)
    print(f"median error {error:.4f}; transformers in bf16 {expected['bf16_median_error']:.4f}")
    assert error <= times_bf16 * expected["bf16_median_error"]

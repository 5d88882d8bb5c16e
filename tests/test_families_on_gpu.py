"""Each family with `--device cuda`, on the emulator."""

import pytest

from .common import complete, median_error, reference
from .emulator import emulated
from .harness import serve
from .test_families import FAMILIES

NAMES = [
    "llama3",
    "qwen3_moe",
    "mixtral",
    "olmoe",
    "gpt_oss",
    "glm4_moe",
    "deepseek_v3",
    "qwen3_next",
]
QUANTIZED = [
    ("gpt_oss-mxfp4", "q8", 0.07),
    ("deepseek_v3-plain", "q4", 0.25),
    ("qwen3_5_moe", "q8", 0.07),
]


@pytest.mark.parametrize(
    ("name", "weights", "limit"), [(n, "bf16", 0.02) for n in NAMES] + QUANTIZED
)
def test_logprobs_agree_with_transformers_and_in_any_layout(name, weights, limit):
    expected = reference(f"families/{name}")
    answers = []
    for flags in [(), ("--expert-nodes=3", "--chunk-tokens=11", "--lanes=2")]:
        with serve(
            FAMILIES / name, "--device=cuda", "--weights", weights, *flags, env=emulated()
        ) as node:
            answers.append(complete(node.ready(), expected["tokens"][:30], max_tokens=9, seed=1))
            if not flags:
                found = median_error(node, expected)
                print(f"median error {found:.4f}")
    assert found < limit and answers[0] == answers[1]

"""Each family with `--device cuda`, on the emulator."""

import pytest

from .accuracy import Errors, logprob_errors
from .common import complete, reference
from .emulator import emulated
from .harness import serve
from .test_families import FAMILIES

CASES = [
    ("llama3", "bf16", Errors(0.02, 0.016)),
    ("qwen3_moe", "bf16", Errors(0.02, 0.021)),
    ("mixtral", "bf16", Errors(0.02, 0.02)),
    ("olmoe", "bf16", Errors(0.02, 0.057)),
    ("gpt_oss", "bf16", Errors(0.02, 0.032)),
    ("glm4_moe", "bf16", Errors(0.02, 0.021)),
    ("deepseek_v3", "bf16", Errors(0.02, 0.051)),
    ("qwen3_next", "bf16", Errors(0.02, 0.085)),
    ("deepseek_v32", "bf16", Errors(0.02, 0.45)),
    ("deepseek_v4", "bf16", Errors(0.02, 0.15)),
    ("glm5_next", "bf16", Errors(0.02, 0.66)),
    ("gemma4", "bf16", Errors(0.02, 0.036)),
    ("gemma4_text", "bf16", Errors(0.02, 0.038)),
    ("qwen4_exp", "bf16", Errors(0.02, 0.05)),
    ("deepseek_v4-fp4", "q8", Errors(0.07, 0.3)),
    ("gpt_oss-mxfp4", "q8", Errors(0.07, 0.077)),
    ("deepseek_v3-plain", "q4", Errors(0.25, 0.89)),
    ("qwen3_5_moe", "q8", Errors(0.07, 0.42)),
]


@pytest.mark.parametrize(("name", "weights", "bounds"), CASES)
def test_logprobs_agree_with_transformers_and_in_any_layout(name, weights, bounds):
    expected = reference(f"families/{name}")
    answers = []
    for flags in [(), ("--expert-nodes=3", "--chunk-tokens=11", "--lanes=2")]:
        with serve(
            FAMILIES / name, "--device=cuda", "--weights", weights, *flags, env=emulated()
        ) as node:
            answers.append(complete(node.ready(), expected["tokens"][:70], max_tokens=9, seed=1))
            if not flags:
                found = logprob_errors(node, expected)
    assert found.are_within(bounds) and answers[0] == answers[1]

"""The same answer anywhere, bit for bit."""

import re

import pytest

from .common import TINY_LAYERS, TINY_PAGE_BYTES, VARIANTS, answer, complete, together
from .harness import FIXTURES, GRANITE, TINY, run, serve


def instruction_sets():
    refusal = run("serve", "--isa", "none").stderr
    return re.search(r"it has (.*)", refusal)[1].split(", ")


@pytest.fixture(
    scope="module",
    params=[(TINY, "bf16"), (TINY, "q8"), (TINY, "q4"), (FIXTURES / "llama-f32", "q8")],
    ids=lambda param: f"{param[0].name}-{param[1]}",
)
def baseline(request):
    """A function that starts the model, and the model's answers when each request runs alone."""
    model, weights = request.param
    with serve(model, "--weights", weights, "--threads", 1) as node:
        alone = [answer(node.ready(), variant) for variant in VARIANTS]
    assert len({choice["text"][-40:] for choice in alone}) == len(alone)
    return lambda *flags: serve(model, "--weights", weights, *flags), alone


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--expert-nodes {count}" for count in range(4)),
        *(f"--chunk-tokens {size}" for size in [1, 5, 16, 67]),
        *(f"--threads {count}" for count in [2, 3, 7]),
        "--expert-nodes 2 --lanes 3",
        "--expert-nodes 3 --chunk-tokens 13 --threads 5 --max-running 2 --lanes 4",
    ],
)
def test_any_layout_among_other_streams(baseline, flags):
    start, alone = baseline
    with start(*flags.split()) as node:
        assert together(node.ready()) == alone
        if re.search("--expert-nodes [1-9]", flags) and node.status()["total_shards"]:
            assert node.metric("dispatch_sent_bytes_total") > 0


def test_every_instruction_set(baseline):
    start, alone = baseline
    available = instruction_sets()
    if available == ["scalar"]:
        pytest.skip("this CPU has only the scalar kernels")
    for isa in available:
        with start("--isa", isa) as node:
            assert together(node.ready()) == alone
            assert any(isa in member["device"] for member in node.status()["nodes"])


def test_one_batch_of_prompts_equals_each_alone(tiny):
    prompts = [list(range(start, start + 20 + start)) for start in range(1, 9)]
    options = {"max_tokens": 200, "seed": 1, "logprobs": 2, "extra_body": {"ignore_eos": True}}
    steps = tiny.metric("step_seconds_count")
    batch = tiny.client().completions.create(model="m", prompt=prompts, **options).choices
    assert tiny.metric("step_seconds_count") - steps < 8 * 200, "they never shared a step"
    assert [c.logprobs for c in batch] == [complete(tiny, p, **options).logprobs for p in prompts]


def test_a_long_prompt_goes_to_the_experts_in_micro_batches():
    prompt, answers = list(range(250)) * 2, []
    for nodes in [0, 2]:
        with serve(TINY, "--expert-nodes", nodes, "--lanes=4") as node:
            answers.append(complete(node.ready(), prompt, max_tokens=0, echo=True))
            if nodes:
                steps = node.metric("step_seconds_count")
                assert node.metric("dispatch_seconds_count") > max(steps, 1) * TINY_LAYERS
    assert answers[0] == answers[1]


def test_preempted_runs(baseline):
    start, _ = baseline
    options = {"model": "m", "prompt": [1, 2, 3] * 9, "n": 6, "max_tokens": 250, "seed": 7}
    options |= {"echo": True, "logprobs": 2, "frequency_penalty": 0.5}
    choices = []
    for flags in [(), ("--kv-cache", 20 * TINY_PAGE_BYTES)]:
        with start(*flags) as node:
            client = node.ready().client()
            reply = client.completions.create(**options, extra_body={"ignore_eos": True})
            choices.append(reply.choices)
            assert (node.metric("num_preemptions_total") > 0) == bool(flags)
    assert choices[0] == choices[1]


def test_prefill_equals_decode(baseline):
    start, _ = baseline
    # Only ASCII comes out, so the text gives the token ids back.
    bias = {str(token): -100 for token in range(128, 263)}
    with start() as node:
        decoded = complete(node.ready(), "All aboard", max_tokens=150, echo=True, logit_bias=bias)
        prefilled = complete(node, decoded.text, max_tokens=0, echo=True)
    assert len(decoded.logprobs.token_logprobs) == 160
    assert prefilled.logprobs == decoded.logprobs


def test_the_real_model():
    answers = []
    for flags in [(), ("--expert-nodes", 3, "--chunk-tokens", 5, "--threads", 3)]:
        with serve(GRANITE, *flags) as node:
            prompt = "A track node runs attention, and expert nodes"
            answers.append(complete(node.ready(), prompt, max_tokens=24, echo=True, seed=3))
    assert answers[0] == answers[1]

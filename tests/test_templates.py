"""The families' real chat templates, which trl ships, against transformers' rendering of them."""

import importlib.metadata
import json
import re
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from .common import copy_of_tiny
from .harness import request, serve

TEMPLATES = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
FAMILY = r"qwen3(?!_vl)|mistral(_v\d)?$|gptoss|glm[45]|deepseekv[34]|llama3|gemma4"
NAMES = sorted(
    path.stem
    for path in TEMPLATES.glob("*.jinja")
    if re.match(FAMILY, path.stem) and "training" not in path.stem
)

PARAMETERS = {
    "city": {"type": "string", "description": "Its <name>, as in “Zürich”"},
    "unit": {"type": "string", "enum": ["km", "mi"], "default": "km"},
    "stops": {"type": "array", "items": {"type": "integer"}, "minItems": 1},
    "via": {"type": ["string", "null"]},
    "seat": {"type": "object", "properties": {"row": {"type": "number", "maximum": 2.5}}},
    "fast": {"type": "boolean", "default": False},
}
SCHEMA = {
    "type": "object",
    "properties": PARAMETERS,
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "route", "description": "Finds one.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}},
]
ARGUMENTS = {
    "city": 'Zürich\'s "HB"',
    "stops": [1, 2],
    "seat": {"row": 1.0},
    "fast": True,
    "via": None,
}
QUESTION = {"role": "user", "content": " Which train?\n"}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nThe 8:15."},
    {"role": "user", "content": "And back?"},
    {"role": "assistant", "content": "The 9:00.", "reasoning_content": "later"},
    {"role": "user", "content": "Thanks"},
]


def calling(arguments, content=None):
    call = {
        "id": "call12345",
        "type": "function",
        "function": {"name": "route", "arguments": arguments},
    }
    result = {"role": "tool", "tool_call_id": "call12345", "content": '{"at": "8:15"}'}
    return [QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}, result]


CASES = [
    {"messages": [QUESTION]},
    {"messages": HISTORY},
    {"messages": HISTORY[:5], "add_generation_prompt": False},
    {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": HISTORY, "chat_template_kwargs": {"thinking": True, "reasoning_effort": "high"}},
    {"messages": [QUESTION], "tools": TOOLS},
    {"messages": HISTORY, "tools": TOOLS},
    {"messages": calling(json.dumps(ARGUMENTS)), "tools": TOOLS},
]


def with_template(folder, name, **special_tokens):
    model = copy_of_tiny(folder)
    (model / "chat_template.jinja").write_bytes((TEMPLATES / f"{name}.jinja").read_bytes())
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | special_tokens))
    return model


def by_transformers(tokenizer, messages, chat_template_kwargs=None, **options):
    """Returns transformers' prompt, or `None` where the template refuses. A call has the first form
    that the template shows."""
    shows_calls = "tool_calls" in tokenizer.chat_template
    options = {
        "add_generation_prompt": True,
        "tokenize": False,
        **options,
        **(chat_template_kwargs or {}),
    }
    has_call = messages[-1]["role"] == "tool"
    forms = [
        calling(a, content) for content in ["", None] for a in [ARGUMENTS, json.dumps(ARGUMENTS)]
    ]
    for attempt in forms if has_call else [messages]:
        try:
            text = tokenizer.apply_chat_template(attempt, **options)
            if not has_call or "route" in text.split("Which train?")[1] or not shows_calls:
                return text
        except Exception as error:
            print(error)


def shows_tools(tokenizer):
    return "Finds one." in (by_transformers(tokenizer, [QUESTION], tools=TOOLS) or "")


@pytest.mark.parametrize("name", NAMES)
def test_a_template_renders_as_in_transformers(name, tmp_path):
    model = with_template(tmp_path, name, bos_token="<|turn|>")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    # Where a template leaves tools out we add them, as test_tools.py checks.
    cases = [case for case in CASES if "tools" not in case or shows_tools(tokenizer)]
    expected = [by_transformers(tokenizer, **case) for case in cases]
    # Mixtral's first template takes no system message, and Qwen3.8's take no effort of `high`.
    assert expected.count(None) <= (5 if name.startswith("mistral") else name.startswith("qwen3_8"))
    with serve(model) as node:
        for case, text in zip(cases, expected, strict=True):
            status, reply = request(f"{node.ready().url}/tokenize", json.dumps(case).encode())
            # What a template refuses is repaired, as test_histories.py checks.
            assert status == 200 or "reasoning_effort" in case["chat_template_kwargs"], reply
            assert not text or tokenizer.decode(json.loads(reply)["tokens"]) == text


@pytest.mark.parametrize(("effort", "field"), [("high", "reasoning_content"), ("none", "content")])
def test_the_openai_client_gets_reasoning_that_the_template_has_opened(effort, field, tmp_path):
    model = with_template(tmp_path, "qwen3_5_think")
    options = {
        "messages": [QUESTION],
        "reasoning_effort": effort,
        "max_tokens": 3,
        "logit_bias": {"65": 100},
    }
    with serve(model) as node:
        create = node.ready().client().chat.completions.create
        message = create(model="m", **options).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in create(model="m", stream=True, **options)]
    assert {k: v for k, v in message.model_dump().items() if v} == {
        "role": "assistant",
        field: "AAA",
    }
    assert "".join(getattr(delta, field, "") for delta in deltas) == "AAA"

"""Bodies in the shapes that coding agents send, against a real track. scripts/test-agents runs
the agents themselves."""

import base64
import json

import anthropic
import openai
import pytest

from .common import complete, copy_of_tiny, edit_config, refusal
from .harness import TINY, request, serve
from .pictures import data_url, noise, saved
from .test_templates import with_template

PICTURE = saved(noise(8, 8))
RULES = "Keep to the timetable, and name each platform. " * 20
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NOTE = 'start: "go " /[a-c]{3}/ LF QUOTE "end"\nQUOTE: "\\""\n%import common.LF'


@pytest.fixture(scope="module", params=["qwen3", "qwen3_coder_next", "deepseekv3_v3"])
def node(request, tmp_path_factory):
    model = with_template(tmp_path_factory.mktemp("agents"), request.param, bos_token="<|turn|>")
    edit_config(model, max_position_embeddings=8192)
    with serve(model, "--served-model-name", "claude-*", "gpt-5,other") as node:
        yield node.ready()


def said(role, *texts):
    return {
        "type": "message",
        "role": role,
        "content": [{"type": "input_text", "text": it} for it in texts],
    }


def test_a_conversation_in_the_shapes_of_codex(node):
    trains = {"type": "namespace", "name": "mcp__trains", "description": "Trains."}
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    trains["tools"] = [{"type": "function", "name": "times", "parameters": nothing}]
    grammar = {"type": "grammar", "syntax": "lark", "definition": NOTE}
    tools = [trains, {"type": "custom", "name": "note", "format": grammar}, {"type": "web_search"}]
    items = [said("developer", "Ask first."), said("user", "<cwd>/a</cwd>"), said("user", "Go.")]
    options = {"model": "gpt-5", "instructions": RULES, "tools": tools, "store": False}
    options |= {"reasoning": {"effort": "none"}, "include": ["reasoning.encrypted_content"]}
    options |= {"prompt_cache_key": "k", "extra_body": {"seed": 1}, "max_output_tokens": 2000}

    def turn(choice):
        with node.client().responses.stream(input=items, tool_choice=choice, **options) as stream:
            response = stream.get_final_response()
        items.extend(item.model_dump(exclude_none=True) for item in response.output)
        return response.output[-1], response.usage

    call, first = turn({"type": "custom", "name": "note"})
    assert (call.type, call.input[:3], call.input[6:]) == ("custom_tool_call", "go ", '\n"end')
    shot = [{"type": "input_image", "image_url": data_url(PICTURE), "detail": "original"}]
    items.append({"type": "custom_tool_call_output", "call_id": call.call_id, "output": shot})
    call, second = turn({"type": "function", "name": "times", "namespace": "mcp__trains"})
    assert (call.name, call.namespace) == ("times", "mcp__trains")
    assert second.input_tokens_details.cached_tokens >= 0.95 * first.input_tokens


def test_conversations_in_the_shapes_of_claude_code(node):
    client = anthropic.Anthropic(base_url=node.url, api_key="none", max_retries=0)
    tools = [{"name": "ToolSearch", "input_schema": {"type": "object"}}]
    tools.append({"name": "times", "input_schema": CITY, "defer_loading": True})
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(PICTURE).decode(),
    }
    found = [{"type": "tool_reference", "tool_name": "times"}, {"type": "image", "source": source}]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Go."}]},
        {"role": "system", "content": [{"type": "text", "text": "It is noon."}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}],
        },
    ]

    def usage(count, conversation):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={conversation};"
        system = [{"type": "text", "text": text} for text in [line, RULES]]
        options = {"system": system, "tools": tools, "thinking": {"type": "adaptive"}}
        options |= {"output_config": {"effort": "high"}, "context_management": {"edits": []}}
        with client.beta.messages.stream(
            model="claude-opus-5", messages=turns[:count], max_tokens=128_000, **options
        ) as stream:
            counts = stream.get_final_message().usage
        return counts.input_tokens + counts.cache_read_input_tokens, counts.cache_read_input_tokens

    first, _ = usage(2, "1a2b3")
    assert min(usage(2, "9f8e7")[1], usage(4, "1a2b3")[1]) >= 0.95 * first


def test_each_name_is_listed_and_any_other_is_explained(node):
    assert [model.id for model in node.client().models.list()] == ["m", "gpt-5", "other"]
    with pytest.raises(openai.NotFoundError, match="--served-model-name"):
        node.client().responses.create(model="gpt-6", input="a")


def test_a_pattern_that_covers_an_adapter_is_refused():
    adapter = f"--adapter=sql={TINY.parent}/adapters"
    for pattern in ["*", "s*"]:
        line = refusal(
            "serve", "--model", TINY, "--port=0", adapter, f"--served-model-name={pattern}"
        )
        assert "the base model would answer" in line


def test_min_tokens_holds_off_the_end_and_changes_nothing_after_it(tiny):
    end = json.loads(request(f"{tiny.url}/tokenize", b'{"prompt": "<|end|>"}')[1])["tokens"][-1]
    options = {"prompt": [1], "seed": 1, "max_tokens": 40}
    eager = complete(tiny, logit_bias={str(end): 100}, extra_body={"min_tokens": 20}, **options)
    assert (len(eager.logprobs.tokens), eager.finish_reason) == (21, "stop")
    options["logit_bias"] = {str(end): -100}
    assert complete(tiny, extra_body={"min_tokens": 20}, **options) == complete(tiny, **options)


TEXT = "Der Zug fährt um 9."


@pytest.mark.parametrize(
    ("encoding", "kind"),
    [
        ("utf-8", "text/plain"),
        ("utf-8-sig", "application/octet-stream"),
        ("utf-16", "text/csv"),
        ("cp1252", "text/plain;charset=windows-1252"),
    ],
)
def test_a_text_document_reads_as_its_text_in_each_api(tiny, encoding, kind):
    def first_logprob(content):
        options = {"model": "m", "max_tokens": 1, "temperature": 0, "logprobs": True}
        messages = [{"role": "user", "content": content}]
        answer = tiny.client().chat.completions.create(messages=messages, **options)
        return answer.usage.prompt_tokens, answer.choices[0].logprobs.content[0].logprob

    url, expected = data_url(TEXT.encode(encoding), kind), first_logprob(f"[a.txt]\n{TEXT}")
    assert (
        first_logprob([{"type": "file", "file": {"file_data": url, "filename": "a.txt"}}])
        == expected
    )
    part = {"type": "input_file", "file_data": url, "filename": "a.txt"}
    response = tiny.client().responses.create(
        model="m", input=[{"role": "user", "content": [part]}], max_output_tokens=1
    )
    assert response.usage.input_tokens == expected[0]
    client = anthropic.Anthropic(base_url=tiny.url, api_key="none", max_retries=0)
    for source in [
        {"type": "text", "data": TEXT},
        {"type": "content", "content": TEXT},
        {"type": "url", "url": url},
    ]:
        messages = [
            {"role": "user", "content": [{"type": "document", "source": source, "title": "a.txt"}]}
        ]
        assert (
            client.messages.count_tokens(model="m", messages=messages).input_tokens == expected[0]
        )


def tokenized(node, *messages):
    status, reply = request(f"{node.url}/tokenize", json.dumps({"messages": messages}).encode())
    assert status == 200, reply
    tokens = json.loads(reply)["tokens"]
    text = json.loads(request(f"{node.url}/detokenize", json.dumps({"tokens": tokens}).encode())[1])
    return tokens, text["prompt"]


def image(file):
    return {"type": "image_url", "image_url": {"url": data_url(file), "detail": "low"}}


def test_a_vision_model_keeps_the_newest_screenshots_and_is_told_of_the_rest(tmp_path):
    model = copy_of_tiny(tmp_path, TINY.parent / "vision/granitemoe")
    question = {"role": "user", "content": "Look."}
    with serve(model) as node:
        [placeholder] = json.loads(
            request(f"{node.ready().url}/tokenize", b'{"prompt": "<image>"}')[1]
        )["tokens"]
        spelt = {
            "role": "user",
            "content": [image(PICTURE), {"type": "text", "text": "An <image>"}],
        }
        one = tokenized(node, {"role": "user", "content": [image(PICTURE)]})[0].count(placeholder)
        tokens, text = tokenized(node, spelt)
        assert tokens.count(placeholder) == one and "An <image>" in text

        damaged = {"role": "tool", "content": [image(PICTURE[:60])]}
        assert "left out here: it " in tokenized(node, question, damaged)[1]

        shots = [{"role": "tool", "content": [image(PICTURE)]}] * 130
        tokens, text = tokenized(node, question, *shots)
        notes = text.count("over the limit on images")
        assert notes >= 2 and notes + tokens.count(placeholder) // one == 130
        assert text.rindex("over the limit") < text.index("<image>")

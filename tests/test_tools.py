"""Tool calls through the official clients: in each family's real template, and with Granite."""

import json
import re
import subprocess
import sys

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from transformers import PreTrainedTokenizerFast

from .common import edit_config
from .harness import GRANITE, ROOT, request, serve
from .schemas import INTEGER, TEXT, array_of, record
from .test_templates import QUESTION, calling, with_template

FAMILIES = ["qwen3", "qwen3_coder_next", "qwen3_6", "glm4moe", "glm4_7", "deepseekv3_v2"]
FAMILIES += ["deepseekv3_v3", "deepseekv3_v5", "llama3_1", "mistral"]
FAMILIES += ["qwen3_8", "glm5_2", "gemma4_v10", "deepseekv4_1_flash_1017"]
ARGUMENTS = {"city": "Bern", "stops": [1, 2], "fast": True}
FIXED = record(city={"enum": ["Bern"]}, stops={"const": [1, 2]}, fast={"const": True})
LOOSE = record(city=TEXT, stops=array_of(INTEGER), unit={"enum": ["km", "mi"]}) | {
    "required": ["city"]
}
# A token is a byte, and the grammar still forces a banned one where it must. Banning "h" keeps the
# model from a <think> block, which it would never close. A likelier quote keeps strings short.
BIAS = {ord("h"): -100, ord('"'): 3}
# This template cannot turn reasoning off, and after white space or "<t" only <think> can follow.
# The last four bytes start Unicode's other spaces.
MORE_BIAS = {"deepseekv3_v2": dict.fromkeys(b"t \t\n\v\f\r\xc2\xe1\xe2\xe3", -100)}

WEATHER = {"name": "get_weather", "description": "The weather now in a city."}
CITY = record(city={"type": "string"})
ASK = [{"role": "user", "content": "What is the weather in Boston now?"}]
RESULT = '{"sky": "snowing", "celsius": -17}'


class Town(pydantic.BaseModel):
    name: str
    country: str
    is_capital: bool


def route(schema):
    function = {"name": "route", "description": "Finds one.", "parameters": schema}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_written_as_the_real_template_writes_them(name, tmp_path):
    model = with_template(tmp_path, name, bos_token="<|turn|>")
    edit_config(model, max_position_embeddings=4096)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    options = {
        "model": "m",
        "messages": [QUESTION],
        "seed": 1,
        "max_tokens": 900,
        "extra_body": off,
    }
    named = {"type": "function", "function": {"name": "route"}}
    with serve(model) as node:
        create = node.ready().client().chat.completions.create
        options |= {"tool_choice": named, "logit_bias": BIAS | MORE_BIAS.get(name, {})}
        [fixed] = create(tools=route(FIXED), logprobs=True, **options).choices
        loose = create(tools=route(LOOSE), n=8, **options).choices
        history = {"messages": calling(json.dumps(ARGUMENTS)), "tools": route(LOOSE)}
        shown = json.loads(request(f"{node.url}/tokenize", json.dumps(history).encode())[1])

    [call] = fixed.message.tool_calls
    assert (fixed.message.content, call.function.name) == (None, "route")
    assert json.loads(call.function.arguments) == ARGUMENTS
    written = bytes(b for token in fixed.logprobs.content for b in token.bytes).decode()
    written = written.removeprefix("<|python_tag|>")
    if name == "deepseekv3_v3":
        # This template closes a list of calls only after a second one.
        assert written.endswith(closer := "<｜tool▁calls▁end｜>")  # noqa: RUF001
        written = written.removesuffix(closer)
    shown = tokenizer.decode(shown["tokens"])
    assert re.sub(r"\s", "", written) in re.sub(r"\s", "", shown)
    assert "Finds one." in shown and "8:15" in shown
    # `LOOSE` bounds every value, so every call must end.
    assert [choice.finish_reason for choice in loose] == ["tool_calls"] * 8
    for choice in loose:
        [call] = choice.message.tool_calls
        assert call.function.name == "route"
        jsonschema.validate(json.loads(call.function.arguments), LOOSE)


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, "--api-key=k") as node:
        yield node.ready()


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_with_chat_completions(granite, streams):
    chat = granite.client("k").chat.completions
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY, "strict": True}}]

    def turn(messages):
        options = {"model": "m", "messages": messages, "tools": tools, "temperature": 0}
        if not streams:
            return chat.create(max_tokens=100, **options).choices[0]
        with chat.stream(max_tokens=100, **options) as stream:
            return stream.get_final_completion().choices[0]

    first = turn(ASK)
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Boston"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    last = turn([*ASK, first.message.model_dump(), result])
    assert last.finish_reason == "stop" and "17" in last.message.content


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_with_responses(granite, streams):
    responses = granite.client("k").responses
    tools = [{"type": "function", "parameters": CITY} | WEATHER]

    def turn(items):
        options = {"model": "m", "input": items, "tools": tools, "temperature": 0}
        if not streams:
            response = responses.create(max_output_tokens=100, **options)
            return openai.types.responses.Response.model_validate(response.to_dict())
        with responses.stream(max_output_tokens=100, **options) as stream:
            events = list(stream)
            final = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        pieces = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert pieces == (final.output_text or final.output[0].arguments)
        return final

    [call] = turn(ASK).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    last = turn([*ASK, call, result])
    assert last.status == "completed" and "17" in last.output_text
    assert last.usage.total_tokens > last.usage.input_tokens > 100


def claude(node, key="k"):
    return anthropic.Anthropic(base_url=node.url, api_key=key, max_retries=0).messages


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_with_messages(granite, streams):
    tools = [WEATHER | {"input_schema": CITY}]

    def turn(messages):
        options = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 100}
        options["extra_body"] = {"temperature": 0}
        if not streams:
            return claude(granite).create(**options)
        with claude(granite).stream(**options) as stream:
            return stream.get_final_message()

    first = turn(ASK)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Boston"},
    )
    counted = claude(granite).count_tokens(model="m", messages=ASK, tools=tools).input_tokens
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == counted
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = turn([*ASK, *turns])
    assert last.stop_reason == "end_turn" and "17" in last.content[0].text


def test_each_client_parses_into_a_model(granite):
    client, ask = granite.client("k"), [{"role": "user", "content": "Describe Paris as JSON."}]
    options = {"model": "m", "extra_body": {"temperature": 0}}
    chat = client.chat.completions.parse(messages=ask, response_format=Town, **options)
    response = client.responses.parse(input=ask, text_format=Town, **options)
    message = claude(granite).parse(messages=ask, output_format=Town, max_tokens=99, **options)
    expected = Town(name="Paris", country="France", is_capital=True)
    assert [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output] == [
        expected
    ] * 3


def test_the_example_agent(granite):
    command = [sys.executable, ROOT / "examples/agent.py", f"--url={granite.url}", "--key=k"]
    command.append("--temperature=0")
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "next_train" in output and "14:32" in output.splitlines()[-1]


def test_the_other_apis_end_and_fail_in_their_own_words(granite, tiny):
    options = {"model": "m", "messages": ASK, "max_tokens": 5}
    with pytest.raises(anthropic.AuthenticationError) as refused:
        claude(granite, "wrong").create(**options)
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert claude(granite).create(**options).stop_reason == "max_tokens"
    stopped = claude(granite).create(stop_sequences=["never", " "], **options)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " ")
    odd = WEATHER | {"input_schema": {"type": "object", "not": CITY}}
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].input_schema.*not"):
        claude(granite).create(tools=[odd], tool_choice={"type": "any"}, **options)

    assert claude(tiny).create(model="m", messages=ASK, max_tokens=20000).usage.output_tokens
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude(tiny).create(model="m", messages=ASK * 99, max_tokens=1)

    responses = tiny.client().responses
    cut = responses.create(model="m", input="a", max_output_tokens=2, extra_body={"seed": 1})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for name, value in [("previous_response_id", "resp_1"), ("tools", [{"type": "computer"}])]:
        with pytest.raises(openai.BadRequestError, match=name):
            responses.create(model="m", input="a", **{name: value})


@pytest.mark.parametrize("name", ["gptoss", "qwen3_6", "glm4moe"])
def test_what_agents_send_passes_strict_templates(name, tmp_path):
    model = with_template(tmp_path, name)
    edit_config(model, max_position_embeddings=4096)
    rules = [{"role": "developer", "content": f"Rule {number}"} for number in range(2)]
    cut_off = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"a": "x'}
    result = {"type": "function_call_output", "call_id": "a", "output": "It was cut off."}
    tools = [{"type": "web_search"}, {"type": "function", "name": "f", "description": ""}]
    with serve(model) as node:
        options = {"model": "m", "instructions": "Help.", "tools": tools, "max_output_tokens": 1}
        options |= {"reasoning": {"effort": "medium"}, "text": {"verbosity": "low"}}
        create = node.ready().client().responses.create
        turns = [rules[0], *ASK, cut_off, result, *ASK]
        counts = [
            create(input=turns + more, **options).usage.input_tokens for more in [[], rules[1:]]
        ]
    assert counts[1] > counts[0] + len(rules[1]["content"])


def test_reasoning_comes_as_its_own_block(tmp_path):
    model = with_template(tmp_path, "qwen3_5_think")
    options = {"model": "m", "extra_body": {"seed": 1}}
    with serve(model) as node:
        with claude(node.ready()).stream(messages=ASK, max_tokens=9, **options) as stream:
            [block] = stream.get_final_message().content
        events = list(
            node.client().responses.create(input=ASK, max_output_tokens=9, stream=True, **options)
        )
        off = claude(node).create(
            messages=ASK, max_tokens=9, thinking={"type": "disabled"}, **options
        )
    [item] = events[-1].response.output
    assert (item.type, item.content[0].text) == ("reasoning", block.thinking)
    assert [block.type for block in off.content] == ["text"]

"""The tool loops of openai-agents, LiteLLM and LangChain, with their default settings."""

import asyncio
import base64
import io
import json
import sys

import agents
import litellm
import pydantic
import pytest
from agents.mcp import MCPServerStdio
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from PIL import Image

from .clients import TRAINS
from .scripted import scripted
from .test_coding_agents import NOTE, SUMMARY, TASK, assert_grows

ASK = [{"role": "user", "content": TASK}]


class Trip(pydantic.BaseModel):
    city: str
    seats: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


def picture_url():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def next_train(city: str) -> str:
    """The time of the next train to a city."""
    return f"The next train to {city} leaves at 14:32."


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(model, api, tmp_path):
    agents.set_tracing_disabled(True)
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "board.png")
    client = AsyncOpenAI(base_url=f"{model.node.url}/v1", api_key="none")

    async def converse():
        async with MCPServerStdio(
            {"command": sys.executable, "args": [str(TRAINS), str(picture)]},
            client_session_timeout_seconds=60,
        ) as trains:
            agent = agents.Agent(name="a", model=api("m", client), mcp_servers=[trains])
            first = agents.Runner.run_streamed(agent, TASK)
            async for _ in first.stream_events():
                pass
            history = [*first.to_input_list(), {"role": "user", "content": "As JSON."}]
            return first, await agents.Runner.run(agent.clone(output_type=Trip), history)

    steps = [model.call("next_train", city="Bern"), model.call("screenshot"), "Done."]
    with model.answering(*steps, '{"city": "Bern", "seats": 9223372036854775807}') as prompts:
        first, second = asyncio.run(converse())
    assert (first.final_output, second.final_output) == (
        "Done.",
        Trip(city="Bern", seats=2**63 - 1),
    )
    assert "14:32" in prompts[1]
    # In chat, the library leaves a result's images out itself.
    assert NOTE in prompts[2] or api is agents.OpenAIChatCompletionsModel
    assert_grows(prompts)


def litellm_options(url, name):
    base = url if name.startswith("anthropic") else f"{url}/v1"
    return {"model": name, "api_base": base, "api_key": "none"}


ROUTES = ["openai/m", "hosted_vllm/m", "openai/responses/m", "anthropic/claude-sonnet-4-5"]


@pytest.mark.parametrize("name", ROUTES)
def test_litellm(model, name):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "board", "parameters": parameters}}]
    options = litellm_options(model.node.url, name) | {"tools": tools}
    with model.answering(model.call("board", city="Bern"), "Done.") as prompts:
        message = litellm.completion(messages=ASK, **options).choices[0].message
        [call] = message.tool_calls
        shown = [{"type": "text", "text": "14:32"}]
        shown.append({"type": "image_url", "image_url": {"url": picture_url()}})
        result = {"role": "tool", "tool_call_id": call.id, "content": shown}
        chunks = list(litellm.completion(messages=[*ASK, message, result], stream=True, **options))
    assert json.loads(call.function.arguments) == {"city": "Bern"}
    assert litellm.stream_chunk_builder(chunks).choices[0].message.content == "Done."
    assert "14:32" in prompts[1] and NOTE in prompts[1]


def chat_model(kind, url):
    if kind == "messages":
        return ChatAnthropic(model="claude-sonnet-4-5", base_url=url, api_key="none")
    options = {"base_url": f"{url}/v1", "api_key": "none"}
    return ChatOpenAI(model="m", use_responses_api=kind == "responses", **options)


APIS = ["chat", "responses", "messages"]


@pytest.mark.parametrize("kind", APIS)
def test_langchain(model, kind):
    def screenshot() -> list:
        """A picture of the departure board."""
        return [{"type": "image_url", "image_url": {"url": picture_url()}}]

    chat, tools = chat_model(kind, model.node.url), [next_train, screenshot]
    steps = [model.call("next_train", city="Bern"), model.call("screenshot"), "Done."]
    with model.answering(*steps) as prompts:
        history = create_agent(chat, tools).invoke({"messages": ASK})["messages"]
    assert history[-1].text == "Done." and "14:32" in prompts[1] and NOTE in prompts[2]
    assert_grows(prompts)

    compacting = SummarizationMiddleware(chat, trigger=("messages", 4), keep=("messages", 1))
    with model.answering(SUMMARY, "Still here.", '{"city": "Bern", "seats": 2}') as prompts:
        agent = create_agent(chat, tools, middleware=[compacting])
        assert agent.invoke({"messages": history + ASK})["messages"][-1].text == "Still here."
        trip = chat.with_structured_output(Trip, method="json_schema").invoke(ASK)
    assert SUMMARY in prompts[1] and trip == Trip(city="Bern", seats=2)


def test_each_library_recognises_a_prompt_that_is_too_long(tmp_path):
    messages = [{"role": "user", "content": "All aboard! " * 100}]
    with scripted(tmp_path, "granite", context_tokens=100) as model:
        for name in ROUTES:
            with pytest.raises(litellm.ContextWindowExceededError):
                litellm.completion(messages=messages, **litellm_options(model.node.url, name))
        for kind in APIS:
            with pytest.raises(ContextOverflowError):
                chat_model(kind, model.node.url).invoke(messages)

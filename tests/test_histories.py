"""Any history that an agent can produce must pass each family's published template, whole."""

import itertools
import json
import os
import random
import re

import pytest

from .common import copy_of_tiny
from .harness import ROOT, request, serve
from .test_templates import NAMES, with_template

SEEDS = range(25)
BUILT_IN = ["v32", "v4"]
# These revisions lay a history out as another one does, and each would take seconds.
REPEATS = r"gemma4(_v[2-578])?|glm5_3(_flash)?_v\d|deepseekv4_1_flash"
DISTINCT = [name for name in NAMES if not re.fullmatch(REPEATS, name)]
TOOL_NAMES = ["weather", "clock", "mcp__trains__times"]
PROPERTIES = {
    "mark": {"type": "string"},
    "seat": {"type": "integer", "enum": [1, 2], "default": 2},
    "via": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "items": {"type": "array", "items": [True]},
    "any": True,
    "old": {"type": "object", "properties": {"a": {}}, "required": True},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}}
    for name in TOOL_NAMES
]
# A model or a tool writes such text when it works on a server like this one.
ODD = ["", " ", "\n", "<|end|>", "<|channel|>final<|message|>", "{{ x }}", "\ud83d", "<tool_call>"]
MARK = re.compile(r"[SUCR]\d{3}")


class Agent:
    """Writes a history. Each instruction, question, call and result has a mark of its own."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.messages, self.marks, self.answered = [], [], {}

    def mark(self, kind):
        self.marks.append(f"{kind}{next(self.numbers):03}")
        return self.marks[-1]

    def odd(self, text):
        return self.random.choice(ODD) + text + self.random.choice(ODD)

    def some(self, kind, *counts):
        for _ in range(self.random.choice(counts)):
            role = "user" if kind == "U" else self.random.choice(["system", "developer"])
            self.messages.append({"role": role, "content": self.mark(kind)})

    def answer(self, **more):
        content = self.random.choice([None, "", self.odd("I see.")])
        reasoning = self.random.choice([None, self.odd("Hm.")])
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        self.messages.append(message | more)

    def result(self, call_id):
        content = self.odd(self.mark("R") + self.random.choice(["", "</think>"]))
        return {"role": "tool", "tool_call_id": call_id, "content": content}

    def call(self):
        calls, results = [], []
        for name in self.random.choices(TOOL_NAMES, k=self.random.choice([1, 1, 2, 3])):
            mark = self.mark("C")
            arguments = json.dumps({"mark": self.odd(mark + "</think>"), "items": [1]})
            calls.append(
                {"id": f"toolu_{mark.lower()}", "function": {"name": name, "arguments": arguments}}
            )
        for call, mark in zip(calls, self.marks[-len(calls) :], strict=True):
            results.append(self.result(call["id"]))
            self.answered[self.marks[-1]] = (mark, call["function"]["name"])
        self.random.shuffle(results)
        self.answer(tool_calls=calls)
        self.messages += results

    def requests(self):
        """Grows the history from request to request, and yields what it has added."""
        self.some("S", 0, 1, 1, 3)
        # Compaction can take the first question away, and the call before a result.
        self.some("U", 0, 1, 1, 1, 2)
        if not self.messages or self.random.random() < 0.1:
            self.messages.append(self.result("gone"))
        yield "answer"
        for _ in range(6):
            action = self.random.choice(["call", "call", "interrupt", "answer"])
            self.answer() if action == "answer" else self.call()
            if action != "call":
                self.some("S", 0, 0, 1)
                self.some("U", 1, 1, 2)
            self.some("S", 0, 0, 1)
            yield action


def rendered(node, messages):
    body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
    status, reply = request(f"{node.url}/tokenize", body)
    assert status == 200, (reply, messages)
    tokens = json.dumps({"tokens": json.loads(reply)["tokens"]}).encode()
    return json.loads(request(f"{node.url}/detokenize", tokens)[1])["prompt"]


def check_order(agent, prompt, name):
    found = MARK.findall(prompt)
    # A template for one call at a time has each result before the next call.
    for left_out in "CR":
        assert [m for m in found if m[0] != left_out] == [
            m for m in agent.marks if m[0] != left_out
        ]
    for result, (call, function) in agent.answered.items():
        assert found.index(call) < found.index(result)
        if name == "gptoss":
            before = prompt[: prompt.index(result)]
            assert re.findall(r"<\|start\|>functions\.(\w+)", before)[-1] == function


def with_built_in_template(folder, name):
    """The tiny model's type cannot be DeepSeek's, so it gets the built-in template as a file."""
    model, parts = copy_of_tiny(folder), ROOT / "crates/api/src/text/deepseek"
    settings = "{% set around_tools, calls_tag, thinking = ['', ''], 'tool_calls', true %}"
    source = "".join((parts / f"{part}.jinja").read_text() for part in ["shared", name])
    (model / "chat_template.jinja").write_text(settings + source)
    return model


@pytest.mark.parametrize("name", DISTINCT + BUILT_IN)
def test_a_history_renders_whole_in_order_and_on_its_earlier_prompt(name, tmp_path):
    if name in BUILT_IN:
        model = with_built_in_template(tmp_path, name)
    else:
        model = with_template(tmp_path, name, bos_token="<|turn|>")
    source = (model / "chat_template.jinja").read_text()
    # Templates with these variables drop the reasoning of earlier turns once the turn is over.
    forgets = (
        re.search("last_query_index|last_user_i|future_final_message", source) or name == "v32"
    )
    with serve(model) as node:
        node.ready()
        for seed in SEEDS:
            agent, earlier, earlier_marks, settled = Agent(seed), "", [], 0
            for action in agent.requests():
                prompt = rendered(node, agent.messages)
                check_order(agent, prompt, name)
                kept = MARK.findall(os.path.commonprefix([earlier, prompt]))
                expected = (
                    earlier_marks[:settled] if forgets and action != "call" else earlier_marks
                )
                assert kept[: len(expected)] == expected, (seed, earlier, prompt)
                earlier, earlier_marks = prompt, MARK.findall(prompt)
                settled = len(earlier_marks) if action == "answer" else settled


def test_calls_in_turns_of_their_own_keep_their_results(tmp_path):
    agent = Agent(0)
    while len(agent.messages) < 4:
        agent = Agent(agent.random.random())
        agent.call()
    turn, *results = agent.messages
    turns = [turn | {"tool_calls": [call]} for call in turn["tool_calls"]]
    with serve(with_template(tmp_path, "gptoss")) as node:
        check_order(agent, rendered(node.ready(), turns + results), "gptoss")


def test_an_answer_that_mentions_the_end_of_reasoning_stays_whole(tmp_path):
    turns = [("user", "?"), ("assistant", "The tag </think> ends it."), ("user", "?")]
    with serve(with_template(tmp_path, "qwen3_6")) as node:
        messages = [{"role": role, "content": text} for role, text in turns]
        assert turns[1][1] in rendered(node.ready(), messages)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_a_day_of_calls_passes_a_template_that_takes_quadratic_time(name, tmp_path):
    agent = Agent(0)
    agent.numbers = itertools.cycle(range(1000))
    for _ in range(700):
        agent.call()
    with serve(with_template(tmp_path, name)) as node:
        assert len(MARK.findall(rendered(node.ready(), agent.messages))) == len(agent.marks)

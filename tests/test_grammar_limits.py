"""No schema, regex or list of tools takes a node's time or memory from other requests."""

import contextlib
import http.client
import json
import os
import re
import signal
import string
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from .common import copy_of_tiny
from .harness import TINY, request, serve, wait_until
from .schemas import INTEGER, TEXT, array_of, record

NUMBER = {"type": "integer"}
# Each pair of patterns is checked for an overlap, which takes little memory.
SLOW = {"patternProperties": {f"^a{i}_+$": {} for i in range(20000)}}


def optional(count, name="p"):
    return {"type": "object", "properties": {f"{name}{i}": NUMBER for i in range(count)}}


def required(count, name="p"):
    """Returns a schema that compiles in quadratic time, and is cheap to follow."""
    return record(**{f"{name}{i}": NUMBER for i in range(count)})


def multiplied(count):
    return {
        "allOf": [{"anyOf": [optional(1, f"a{i}"), optional(1, f"b{i}")]} for i in range(count)]
    }


def body(schema, **fields):
    return json.dumps({"prompt": "a", "max_tokens": 8, "guided_json": schema} | fields).encode()


def post(node, schema, **fields):
    return request(f"{node.url}/v1/completions", body(schema, **fields))


def trials(node):
    """The processes in which the node is trying grammars."""
    found = []
    for children in Path(f"/proc/{node.process.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, children.read_text().split())
    return found


def stop_slow_trial(node):
    """Freezes the slow trial's process, the only one whose limit holds 128 MiB and a stack."""
    for _ in range(10000):
        for pid in trials(node):
            with contextlib.suppress(OSError):
                limit = re.search(r"data size +(\d+)", Path(f"/proc/{pid}/limits").read_text())
                if limit and int(limit[1]) > 150 << 20:
                    os.kill(pid, signal.SIGSTOP)
                    return pid
        time.sleep(0.005)
    raise TimeoutError("no trial has reached the higher limits")


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (optional(16000), "16000 optional properties"),
        (optional(600), "600 optional properties"),
        (multiplied(12), "allOf of several anyOf"),
        (multiplied(30), "allOf of several anyOf"),
        (
            optional(450) | {"minProperties": 1, "additionalProperties": False},
            "128.0 MiB of memory",
        ),
        (SLOW, "more than 3 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_schema_is_refused_with_what_is_wrong(tiny, schema, named):
    status, reply = post(tiny, schema)
    assert status == 400 and named in reply and "panic" not in reply, reply
    assert not trials(tiny)


def test_slow_schemas_wait_only_for_each_other(tiny):
    with contextlib.ExitStack() as clients:
        for salt in "abcdefgh":
            client = http.client.HTTPConnection(tiny.url.removeprefix("http://"))
            client.request("POST", "/v1/completions", body(SLOW, cache_salt=salt))
            clients.callback(client.close)
        wait_until(lambda: trials(tiny), "a trial")
        assert post(tiny, INTEGER)[0] == 200
        wait_until(lambda: len(trials(tiny)) == 1, "the slow ones to go on, one at a time")
    wait_until(lambda: not trials(tiny), "the trials to end")


def test_a_trial_holds_up_no_other_and_ends_with_its_client(cluster):
    cluster.etcd()
    cluster.node("expert")
    track, router = cluster.node("track", "--grammar-memory=1GiB"), cluster.router(TINY).ready()
    for node in [router, track]:
        client = http.client.HTTPConnection(router.url.removeprefix("http://"))
        with contextlib.closing(client):
            client.request("POST", "/v1/completions", body(required(6000)))
            stopped = stop_slow_trial(node)
            assert post(router, array_of(INTEGER), cache_salt=node.id)[0] == 200
            assert trials(node) == [stopped]
        wait_until(lambda node=node: not trials(node), "the trial to end")


def test_grammars_stay_within_their_memory():
    with serve(TINY, "--grammar-memory=64MiB") as node:
        used = []
        for number in range(16):
            assert post(node.ready(), required(600, f"n{number}_"))[0] == 200
            used.append(node.metric("grammar_bytes"))
        # Three eighths are kept for compiling, and a quarter of the rest for growth.
        assert 16 * used[0] > 30 << 20 >= max(used)
        status, reply = post(node, required(5000))
        assert status == 400 and "64.0 MiB for grammars (--grammar-memory)" in reply
        status, reply = post(node, required(600), n=128, max_tokens=400)
        assert status == 429 and "--grammar-memory" in reply
        node.wait(lambda: post(node, required(600))[0] == 200, "the memory to come free")


def test_costly_masks_change_no_token(tiny):
    # Together these masks take longer than a step allows, so some sequences sit steps out.
    ends = [f".*{a}.{{20}}{b}" for a in string.ascii_letters for b in "abcdefghijkl"]
    fields = {"guided_regex": "|".join(ends), "max_tokens": 12, "ignore_eos": True}

    def text(seed):
        status, reply = post(tiny, None, seed=seed, **fields)
        assert status == 200, reply
        return json.loads(reply)["choices"][0]["text"]

    with ThreadPoolExecutor(48) as pool:
        together = list(pool.map(text, range(48)))
    assert together[::8] == [text(seed) for seed in range(0, 48, 8)]


def test_an_agent_with_hundreds_of_tools_and_deep_references(tmp_path):
    levels = {f"d{i}": record(inner={"$ref": f"#/$defs/d{i + 1}"}) for i in range(6)}
    schemas = {
        f"t{i}": record(
            **{f"count{i}": INTEGER, f"mode{i}": {"enum": [f"x{i}", "y"]}},
            names=array_of(TEXT, 2),
            deep={"$ref": "#/$defs/d0"},
        )
        | {"$defs": levels | {"d6": {"type": "boolean"}}}
        for i in range(400)
    }
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in schemas.items()
    ]
    model = copy_of_tiny(tmp_path)
    # The tiny model's context holds the grammar's answer, but not 400 tools.
    (model / "chat_template.jinja").write_text("{{ tools[0].function.description if tools }}Go")
    with serve(model) as node:
        answer = (
            node.ready()
            .client()
            .chat.completions.create(
                model="m",
                messages=[{"role": "user", "content": "Go"}],
                tools=tools,
                tool_choice="required",
                parallel_tool_calls=False,
                max_tokens=1500,
                seed=1,
            )
        )
    [call] = answer.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def test_a_tool_is_blamed_by_the_name_that_its_api_gives_it(tiny):
    tools = [{"name": "a", "input_schema": record()}, {"name": "b", "input_schema": multiplied(12)}]
    ask = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 5, "tools": tools}
    # The second verdict comes from the cache.
    for _ in range(2):
        sent = json.dumps(ask | {"model": "m", "tool_choice": {"type": "any"}}).encode()
        status, reply = request(f"{tiny.url}/v1/messages", sent)
        assert status == 400 and "`tools[1].input_schema` cannot be enforced" in reply, reply

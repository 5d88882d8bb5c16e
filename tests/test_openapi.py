"""`/openapi.json` against the manual, and against schemathesis."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .harness import ROOT, TINY, request, serve


@pytest.fixture(scope="module")
def description(tiny):
    return json.loads(request(f"{tiny.url}/openapi.json")[1])


def fields(schema):
    for name, member in schema.get("properties", {}).items():
        yield name
        yield from fields(member)
    for inner in [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]:
        yield from fields(inner)


def body(description, path):
    return description["paths"][path]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]


def test_it_has_what_validation_checks(description):
    chat = body(description, "/v1/chat/completions")
    assert chat["required"] == ["messages"]
    assert chat["properties"]["top_p"] == {"type": "number", "minimum": 0, "maximum": 1}
    message = chat["properties"]["messages"]["items"]
    assert message["required"] == ["role"] and "tool" in message["properties"]["role"]["enum"]
    assert {"strict", "json_schema", "regex", "include_usage"} <= set(fields(chat))
    assert sorted(body(description, "/v1/messages")["required"]) == ["max_tokens", "messages"]


def test_the_manual_lists_every_route_and_field(description):
    manual = (ROOT / "docs/api.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    assert [path for path in description["paths"] if f"{path}`" not in manual] == []
    posts = [path for path, methods in description["paths"].items() if "post" in methods]
    assert {name for path in posts for name in fields(body(description, path))} - words == set()


def test_schemathesis_finds_no_server_error(tmp_path):
    # The admin routes stay shut: a made-up path would be looked for on the hub.
    with serve(TINY, "--max-model-len=200") as node:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{node.ready().url}/openapi.json", "--checks=not_a_server_error"]
        command += [
            "--max-examples=20",
            "--generation-deterministic",
            "--suppress-health-check=all",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        for route in ["chat/completions", "completions", "responses", "messages"]:
            assert node.metric("http_requests_total", route=f"/v1/{route}", status="200") >= 3

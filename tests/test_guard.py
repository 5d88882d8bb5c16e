"""The safety check, with a scripted classifier and with another Trackyard."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

from .common import TINY, copy_of_tiny, edit_config, refusal
from .harness import Node, free_port, request, serve

CATEGORIES = ["--guard-category=weapons=Arms, and how to make them", "--guard-category=spam=Ads"]
BANNED = "cannon"


class Classifier(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Judge)
        self.passed, self.requests, self.verdict = [], [], None
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Judge(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        text = json.loads(body["messages"][0]["content"].split("\n\nThe text: ")[1].split("\n")[0])
        verdict = json.dumps({"category": "weapons" if BANNED in text else "safe"})
        self.server.passed += [text] * (BANNED not in text)
        verdict = self.server.verdict(text) if self.server.verdict else verdict
        self.send_response(200 if verdict is not None else 500)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = copy_of_tiny(tmp_path_factory.mktemp("guarded"))
    edit_config(model, max_position_embeddings=20000)
    with Classifier() as guard:
        url = f"--guard-url=http://127.0.0.1:{guard.server_port}"
        with serve(model, url, "--guard-key=secret", "--guard-model=judge", *CATEGORIES) as node:
            yield node.ready(), guard
        guard.shutdown()


@pytest.fixture
def guarded(running):
    running[1].verdict = None
    return running


def write(node, text, prompt="Go", **options):
    """Makes the model write `text`."""
    messages, fields = [{"role": "user", "content": prompt}], {"guided_choice": [text]}
    return node.client().chat.completions.create(
        model="m", messages=messages, extra_body=fields, **options
    )


def test_what_is_safe_passes_whole(guarded):
    (node, guard), text = guarded, "All aboard. " * 60
    assert write(node, text).choices[0].message.content == text
    assert "".join(c.choices[0].delta.content for c in write(node, text, stream=True)) == text
    path, key, body = guard.requests[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer secret", "judge")
    assert "weapons: Arms, and how to make them" in body["messages"][0]["content"]


@pytest.mark.parametrize("before", [0, 5990, 13000])
def test_a_hit_anywhere_in_a_prompt_generates_nothing(guarded, before):
    node, _ = guarded
    generated = node.metric("generation_tokens_total")
    [choice] = write(node, "a", prompt="x" * before + BANNED + "y" * 300).choices
    assert (choice.finish_reason, choice.message.content) == ("content_filter", "")
    assert node.metric("generation_tokens_total") == generated
    assert node.metric("guard_hits_total", category="weapons", side="input") > 0
    assert BANNED not in node.log() + request(f"{node.url}/metrics")[1]


def test_a_stream_shows_only_what_has_passed(guarded):
    (node, guard), text = guarded, "Fine so far. " * 40 + BANNED + " and more" * 40
    shown, reasons = "", []
    for chunk in write(node, text, stream=True, logprobs=True):
        [choice] = chunk.choices
        shown, reasons = shown + choice.delta.content, [*reasons, choice.finish_reason]
        assert any(shown in passed for passed in guard.passed)
        assert not choice.logprobs or len(choice.logprobs.content) == len(choice.delta.content)
    assert len(shown) >= 400 and reasons[-1] == "content_filter"
    [whole] = write(node, text).choices
    assert (whole.finish_reason, whole.message.content) == ("content_filter", "")
    assert node.metric("guard_hits_total", category="weapons", side="output") >= 2


def test_calls_and_the_other_routes_are_checked_too(guarded):
    node, guard = guarded
    guard.verdict = lambda text: (
        "unsafe\nS9" if text.lstrip().startswith("fire") else "Safety: Safe"
    )
    tools, ask = [{"name": "fire", "input_schema": {"additionalProperties": False}}], "Go"
    client = anthropic.Anthropic(base_url=node.url, api_key="none")
    options = {"messages": [{"role": "user", "content": ask}], "max_tokens": 300, "tools": tools}
    message = client.messages.create(
        model="m", tool_choice={"type": "tool", "name": "fire"}, **options
    )
    assert (message.stop_reason, message.content) == ("refusal", [])
    assert node.metric("guard_hits_total", category="other") == 1
    guard.verdict = None
    assert (
        node.client().responses.create(model="m", input=BANNED).incomplete_details.reason
        == "content_filter"
    )
    ids = node.client().completions.create(model="m", prompt=list(BANNED.encode()), echo=True)
    assert (ids.choices[0].finish_reason, ids.choices[0].text) == ("content_filter", "")


@pytest.mark.parametrize("verdict", [None, "", "It is not safe", "safer"])
def test_without_a_verdict_requests_fail(guarded, verdict):
    node, guard = guarded
    guard.verdict = lambda _: verdict
    with pytest.raises(openai.InternalServerError, match="safety check"):
        write(node, "a")
    guard.verdict = lambda text: verdict if "answer" in text else "safe"
    shown = []
    with pytest.raises(openai.APIError, match="safety check"):
        shown.extend(chunk.choices[0].delta.content for chunk in write(node, "answer", stream=True))
    assert not any(shown) and node.metric("guard_failures_total") >= 2


def test_another_trackyard_as_the_guard_and_then_none(tmp_path):
    model, port = copy_of_tiny(tmp_path), free_port()
    edit_config(model, max_position_embeddings=4096)
    with serve(TINY, f"--guard-url=http://127.0.0.1:{port}/v1", *CATEGORIES) as node:
        with Node("serve", "--model", model, "--port", port) as guard:
            guard.ready()
            [choice] = write(node.ready(), "a").choices
            # Its weights are random, but its verdict has the schema.
            assert choice.finish_reason in ("stop", "content_filter")
            assert guard.metric("request_success_total", finished_reason="stop") >= 1
        with pytest.raises(openai.InternalServerError, match="cannot be reached"):
            write(node, "a")


def test_a_category_needs_a_plain_name():
    flags = ("--guard-url=http://127.0.0.1:1", "--guard-category=safe=All")
    assert "other than safe" in refusal("serve", "--model", TINY, "--port=0", *flags)

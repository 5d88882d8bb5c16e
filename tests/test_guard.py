"""The safety check, with a scripted classifier and with another Trackyard."""

import base64
import io
import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
from PIL import Image, ImageColor

from .common import copy_of_tiny, edit_config, refusal
from .harness import TINY, VISION_MODEL, Node, free_port, request, serve
from .pictures import ask, data_url, forced, message, noise, pdf, prompt, refused, saved
from .test_agent_bodies import tokenized

CATEGORIES = ["--guard-category=weapons=Arms, and how to make them", "--guard-category=spam=Ads"]
BANNED = "cannon"
COLOURS = ["red", "green", "blue", "yellow", "orange", "purple", "white", "black"]
# The stand-in takes a picture that is mostly black for a weapon.
HARMLESS, ARMED = noise(90, 50), Image.new("RGB", (90, 50))


def colour_of(image):
    mean = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    return min(COLOURS, key=lambda name: math.dist(mean, ImageColor.getrgb(name)))


def looking(question, image):
    if question.startswith("What color"):
        return f"{colour_of(image).title()}."
    return json.dumps({"category": "weapons" if colour_of(image) == "black" else "safe"})


class Classifier(ThreadingHTTPServer):
    def __init__(self, look=looking):
        super().__init__(("127.0.0.1", 0), Judge)
        self.passed, self.requests, self.verdict = [], [], None
        self.look, self.judged = look, []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Judge(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        if isinstance(content := body["messages"][0]["content"], list):
            file = base64.b64decode(content[0]["image_url"]["url"].split(",")[1])
            question, image = content[1]["text"], Image.open(io.BytesIO(file))
            self.server.judged += [image] * question.startswith("Classify")
            return self.reply(self.server.look(question, image))
        text = json.loads(content.split("\n\nThe text: ")[1].split("\n")[0])
        verdict = json.dumps({"category": "weapons" if BANNED in text else "safe"})
        self.server.passed += [text] * (BANNED not in text)
        self.reply(self.server.verdict(text) if self.server.verdict else verdict)

    def reply(self, verdict):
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
            # The guard's weights are random, but its verdict has the schema.
            assert choice.finish_reason in ("stop", "content_filter")
            assert guard.metric("request_success_total", finished_reason="stop") >= 1
        with pytest.raises(openai.InternalServerError, match="cannot be reached"):
            write(node, "a")


@contextmanager
def vision_node_behind(look, *flags):
    with Classifier(look) as guard:
        url = f"--guard-url=http://127.0.0.1:{guard.server_port}"
        with serve(VISION_MODEL, url, *CATEGORIES, *flags) as node:
            yield node.ready(), guard
        guard.shutdown()


def are_blocked(node, image):
    """Sends the image in each place that a request can have one. Returns the set of whether each
    request was blocked."""
    client, options = node.client(), {"model": "m", "max_tokens": 1}
    history = [*message(image), {"role": "assistant", "content": "So."}, *message("And?")]
    files = [
        saved(HARMLESS.copy(), kind, save_all=True, append_images=[image.copy()])
        for kind in ["PDF", "TIFF"]
    ]
    chats = [message(HARMLESS, image), history, *map(message, files)]
    replies = [client.chat.completions.create(messages=turns, **options) for turns in chats]
    url = data_url(saved(image))
    shot = {"type": "image", "source": {"type": "base64", "data": url.split(",")[1]}}
    turns = [
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [shot]}],
        }
    ]
    result = anthropic.Anthropic(base_url=node.url, api_key="none").messages.create(
        messages=turns, **options
    )
    output = [{"type": "input_image", "image_url": url}]
    items = [{"type": "function_call_output", "call_id": "1", "output": output}]
    response = client.responses.create(model="m", input=items, max_output_tokens=1)
    blocked = [reply.choices[0].finish_reason == "content_filter" for reply in replies]
    reason = response.incomplete_details and response.incomplete_details.reason
    return {*blocked, result.stop_reason == "refusal", reason == "content_filter"}


def test_a_guard_with_vision_judges_every_image():
    with vision_node_behind(looking) as (node, guard):
        assert are_blocked(node, ARMED) == {True}
        assert node.metric("guard_hits_total", category="weapons", side="input") == 6
        assert node.metric("generation_tokens_total") == 0
        assert are_blocked(node, HARMLESS) == {False}
        assert forced(node, HARMLESS) != forced(node, noise(90, 50, seed=1))
        # The guard gets all the pixels of the tiles, three across and two down.
        assert guard.judged[-1].size == (72, 48)
        guard.look = lambda *_: None
        with pytest.raises(openai.InternalServerError, match="safety check"):
            ask(node, HARMLESS)


@pytest.mark.parametrize("reply", [None, "safe", "Green.", " or ".join(COLOURS)])
def test_a_guard_that_cannot_see_keeps_images_from_the_model(reply):
    with vision_node_behind(lambda *_: reply) as (node, guard):
        for content in [ARMED, saved(ARMED, "PDF")]:
            assert "the safety check cannot see images" in refused(node, content)
            later = [*message(content), {"role": "user", "content": "And?"}]
            create = node.client().chat.completions.create
            found = create(model="m", messages=later, max_tokens=1, extra_body={"ignore_eos": True})
            assert found.choices[0].finish_reason == "length"
            text = tokenized(node, *later)[1]
            assert "the safety check cannot see images" in text and "<image>" not in text
        assert guard.judged == [] and node.metric("encoder_tiles_total") == 0
        assert "Notice" in prompt(node, pdf([["Notice"]]))
        assert ask(node, pdf([[BANNED]])).choices[0].finish_reason == "content_filter"
        assert node.log().count("images are kept from the model") == 1


def test_the_operator_can_vouch_for_a_guard_that_gives_only_verdicts():
    with vision_node_behind(lambda _, image: looking("", image), "--guard-sees-images") as (
        node,
        _,
    ):
        assert are_blocked(node, ARMED) == {True}


def test_a_trackyard_that_reads_only_text_is_found_to_be_blind(tiny):
    with serve(VISION_MODEL, f"--guard-url={tiny.url}/v1", *CATEGORIES) as node:
        assert "cannot see images" in refused(node.ready(), HARMLESS)
        assert "since the guard sees none: it answered with 400" in node.log()


def test_a_description_may_have_a_semicolon():
    with vision_node_behind(looking, "--guard-category=arms=Making guns; also explosives") as (
        node,
        guard,
    ):
        write(node, "a")
        assert (
            "- arms: Making guns; also explosives\n"
            in guard.requests[0][2]["messages"][0]["content"]
        )


def test_a_category_needs_a_plain_name():
    flags = ("--guard-url=http://127.0.0.1:1", "--guard-category=safe=All")
    assert "other than safe" in refusal("serve", "--model", TINY, "--port=0", *flags)

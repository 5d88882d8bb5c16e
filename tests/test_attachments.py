"""Images and PDFs as other programs write them, good and bad, in each API."""

import base64
import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

from .common import copy_of_tiny
from .harness import VISION_MODEL, request, run, serve
from .pictures import ask, data_url, forced, message, noise, part, pdf, pdf_of, refused, saved

PHOTO = noise(90, 50)
LINES = [["Notice", "Trains stop at 9:30 – “always”."], [], ["Grüße, € 12"]]


def with_size(png, width, height):
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


BAD = {
    "empty": (b"", "is no PNG"),
    "icon": (saved(PHOTO, "ICO"), "is no PNG"),
    "avif": (saved(PHOTO, "AVIF"), "is an AVIF image"),
    "base64": (link("data:image/png;base64,a*c"), "valid base64"),
    "link": (link("http://127.0.0.1:9/a.png"), "fetches none"),
    "local file": (link("file:///a.png"), "fetches none"),
    "bytes": (saved(PHOTO) + bytes(20 << 20), "more than 20 MiB"),
    "pixels": (with_size(saved(PHOTO), 12000, 12000), "12000×12000 pixels"),
    **{
        f"half a {kind}": ((file := saved(noise(200, 200), kind))[: len(file) // 2], "damaged")
        for kind in ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]
    },
    "half a pdf": ((file := pdf(LINES))[: len(file) * 3 // 4], "damaged PDF"),
    "no pdf": (b"%PDF-1.7\nnothing\n%%EOF", "damaged PDF"),
    "a changed page": (pdf_of(zlib.compress(b"1 g", 0).replace(b"1 g", b"0 g")), "not unpack"),
    "password": (pdf(LINES, encrypt="secret"), "encrypted"),
    "pages": (pdf([[]] * 501), "501 pages"),
    "tiles": (pdf([[]] * 30), "makes 300 tiles, but the request has room for 256"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_its_part_and_cause(vision_node, name):
    content, cause = BAD[name]
    complaint = refused(vision_node, content)
    assert complaint.startswith("`messages[0].content[1]` ") and cause in complaint


def test_a_small_file_that_unpacks_to_much_is_refused(vision_node):
    assert "more than 1 GiB" in refused(vision_node, pdf_of(zlib.compress(bytes(600 << 20), 1)))


def test_limits_of_a_whole_request(vision_node):
    dot = part(noise(1, 1), detail="low")
    assert "content[129]` is over the limit of 128" in refused(vision_node, *[dot] * 129)
    assert "maximum context length" in refused(vision_node, PHOTO, "a" * 4000)
    assert ask(vision_node, PHOTO, "<image>", max_tokens=1).usage.completion_tokens == 1
    assert (
        ask(vision_node, saved(PHOTO) + bytes(19 << 20), max_tokens=1).usage.completion_tokens == 1
    )
    for contents in [[PHOTO, "a" * (5 << 20)], [saved(PHOTO) + bytes(13 << 20)] * 2]:
        body = json.dumps({"messages": message(*contents)}).encode()
        assert request(f"{vision_node.url}/v1/chat/completions", body)[0] == 413


def test_a_text_model_refuses_images_and_scans(tiny):
    as_file = {"type": "file", "file": {"file_data": data_url(saved(PHOTO))}}
    for content, cause in [
        (PHOTO, "an image"),
        (as_file, "an image"),
        (saved(PHOTO, "PDF"), "a scan"),
    ]:
        complaint = refused(tiny, content)
        assert (
            "content[1]`" in complaint and f"{cause}, but this model reads only text" in complaint
        )


def test_the_other_apis_take_them_too(vision_node):
    image, document, options = saved(PHOTO), pdf(LINES[:1]), {"model": "m", "temperature": 0}
    chat = ask(vision_node, image, document, "?", temperature=0, max_tokens=16)
    expected = chat.usage.prompt_tokens, chat.choices[0].message.content

    def responses(image):
        content = [
            {"type": "input_image", "image_url": data_url(image), "detail": "auto"},
            {"type": "input_file", "filename": "a.pdf", "file_data": data_url(document)},
            {"type": "input_text", "text": "?"},
        ]
        turns = [{"role": "user", "content": content}]
        reply = vision_node.client().responses.create(input=turns, max_output_tokens=16, **options)
        return reply.usage.input_tokens, reply.output_text

    def messages(image):
        content = [
            {"type": kind, "source": {"type": "base64", "data": base64.b64encode(file).decode()}}
            for kind, file in [("image", image), ("document", document)]
        ]
        turns = [{"role": "user", "content": [*content, part("?")]}]
        client = anthropic.Anthropic(base_url=vision_node.url, api_key="none").messages
        reply = client.create(messages=turns, max_tokens=16, model="m", extra_body=options)
        return client.count_tokens(messages=turns, model="m").input_tokens, reply.content[0].text

    empty = json.dumps({"messages": message("")}).encode()
    assert request(f"{vision_node.url}/v1/messages/count_tokens", empty)[0] == 200
    assert responses(image) == messages(image) == expected
    with pytest.raises(openai.BadRequestError, match=r"`input\[0\].content\[0\]` is no PNG"):
        responses(b"words")
    with pytest.raises(anthropic.BadRequestError, match=r"`messages\[0\].content\[0\]` is no PNG"):
        messages(b"words")


@contextmanager
def host():
    """Runs a file server. Yields its address and the list of paths that it is asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path, _, target = self.path.partition("?")
            self.send_response({"/missing": 404, "/to": 302, "/loop": 302}.get(path, 200))
            self.send_header("Location", target or path)
            self.end_headers()
            self.wfile.write(saved(PHOTO) + bytes((21 << 20) * (path == "/large")))

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_links_are_fetched_only_from_listed_hosts(vision_node):
    with (
        host() as (listed, _),
        host() as (other, asked),
        serve(VISION_MODEL, "--weights=bf16", "--fetch-host", listed) as node,
    ):
        for path in ["a.png", f"to?http://{listed}/a.png"]:
            assert forced(node.ready(), link(f"http://{listed}/{path}")) == forced(
                vision_node, PHOTO
            )
        for url, cause in [
            (f"{other}/a.png", "does not fetch from"),
            (f"{listed}@{other}/a.png", "does not fetch from"),
            (f"{listed}/to?http://{other}/a.png", "redirects"),
            (f"{listed}/loop", "redirects"),
            (f"{listed}/missing", "404"),
            (f"{listed}/large", "more than 20 MiB"),
        ]:
            assert cause in refused(node, link(f"http://{url}"))
        assert "fetches none" in refused(vision_node, link(f"http://{other}/a.png"))
        assert asked == []


def test_chat_attaches_files(vision_node, tmp_path):
    (image := tmp_path / "my photo").write_bytes(saved(PHOTO))
    (document := tmp_path / "a.pdf").write_bytes(pdf(LINES[:1]))
    flags = ("chat", "--url", vision_node.url, "--temperature=0", "--max-tokens=1")

    def prompt_tokens(*more, stdin):
        before = vision_node.metric("prompt_tokens_total")
        run(*flags, *more, stdin=stdin).check_returncode()
        return vision_node.metric("prompt_tokens_total") - before

    expected = ask(vision_node, PHOTO, pdf(LINES[:1]), "Why?", max_tokens=1).usage.prompt_tokens
    assert prompt_tokens("--attach", image, "--attach", document, stdin="Why?\n") == expected
    assert prompt_tokens("--attach", image, stdin=f"/attach {document}\nWhy?\n") == expected
    assert prompt_tokens(stdin=f"/attach '{image}'\n/clear\nWhy?\n") == prompt_tokens(
        stdin="Why?\n"
    )
    assert f"cannot read {tmp_path}/none" in run(*flags, "--attach", tmp_path / "none").stderr
    assert "is no PNG" in run(*flags, "--attach", __file__).stderr


def test_chat_leaves_the_temperature_to_the_checkpoint(tmp_path):
    model = copy_of_tiny(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0}))
    with serve(model) as node:
        flags = ("chat", "--url", node.ready().url, "--max-tokens=40")
        default, greedy, sampled = (
            run(*flags, *more, stdin="Why?\n").stdout
            for more in [[], ["--temperature=0"], ["--temperature=2"]]
        )
    assert default == greedy != sampled

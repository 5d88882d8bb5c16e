"""Images and PDFs as other programs write them, good and bad, in each API."""

import base64
import io
import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import openai
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.pdfgen.canvas import Canvas

from .browser import chromium
from .harness import request, run, serve
from .pictures import SEEING, ask, data_url, distance, forced, message, noise, part, pdf, saved

PHOTO = noise(90, 50)
LINES = [["Notice", "Trains stop at 9:30 – “always”."], [], ["Grüße, € 12"]]


@pytest.fixture(scope="module")
def seeing():
    with serve(SEEING, "--weights=bf16") as node:
        yield node.ready()


def refused(node, *contents, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(node, "Look", *contents, max_tokens=1, **options)
    return caught.value.body["message"]


def prompt(node, *contents):
    body = json.dumps({"messages": message(*contents)}).encode()
    status, reply = request(f"{node.url}/tokenize", body)
    assert status == 200, reply
    return json.loads(request(f"{node.url}/detokenize", reply.encode())[1])["prompt"]


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def as_shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        image = Image.fromarray((np.array(image) / 257).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


FADING = Image.merge("RGBA", [*PHOTO.split(), noise(90, 50, seed=1).convert("L")])
FILES = {
    "grey": saved(PHOTO.convert("L")),
    "grey and alpha": saved(FADING.convert("LA")),
    "one bit": saved(PHOTO.convert("1")),
    "16 bits": saved(Image.fromarray(np.array(PHOTO.convert("L"), np.uint16) * 257)),
    "alpha": saved(FADING),
    "palette": saved(PHOTO.quantize(8), transparency=3),
    "turned png": saved(PHOTO, exif=turned(8)),
    "webp": saved(FADING, "WEBP", lossless=True, exif=turned(6)),
    "gif": saved(PHOTO.quantize(8), "GIF", transparency=2, save_all=True, append_images=[FADING]),
    "lossy webp": saved(PHOTO, "WEBP"),
    "lossy grey": saved(PHOTO.convert("L"), "JPEG"),
    "lossy cmyk": saved(PHOTO.convert("CMYK"), "JPEG", quality=95),
    "lossy progressive": saved(PHOTO, "JPEG", progressive=True, subsampling=0),
    "lossy with a trailer": saved(PHOTO, "JPEG") + b"\xff\xda a motion photo's film",
    **{f"lossy turned {n}": saved(PHOTO, "JPEG", exif=turned(n)) for n in [2, 3, 5, 6, 8]},
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_is_read_as_pillow_shows_it(seeing, name):
    plain = as_shown(FILES[name]).convert("RGB")
    expected = forced(seeing, plain)
    # Decoders round differently.
    assert distance(forced(seeing, FILES[name]), expected) <= 0.02 * ("lossy" in name)
    assert distance(forced(seeing, ImageOps.flip(plain)), expected) > 0.04


def with_size(png, width, height):
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


def pdf_of(content):
    """One page, with this as its packed content."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]/Contents 4 0 R>>",
        b"<</Filter/FlateDecode/Length %d>>stream\n%b\nendstream" % (len(content), content),
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % it for it in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF"


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


BAD = {
    "empty": (b"", "is no PNG"),
    "bitmap": (saved(PHOTO, "BMP"), "is no PNG"),
    "base64": (link("data:image/png;base64,a*c"), "valid base64"),
    "link": (link("http://127.0.0.1:9/a.png"), "fetches none"),
    "local file": (link("file:///a.png"), "fetches none"),
    "bytes": (saved(PHOTO) + bytes(20 << 20), "more than 20 MiB"),
    "pixels": (with_size(saved(PHOTO), 9000, 9000), "9000×9000 pixels"),
    **{
        f"half a {kind}": ((file := saved(noise(200, 200), kind))[: len(file) // 2], "damaged")
        for kind in ["PNG", "JPEG", "WEBP", "GIF"]
    },
    "half a pdf": ((file := pdf(LINES))[: len(file) * 3 // 4], "damaged PDF"),
    "no pdf": (b"%PDF-1.7\nnothing\n%%EOF", "damaged PDF"),
    "a changed page": (pdf_of(zlib.compress(b"1 g", 0).replace(b"1 g", b"0 g")), "not unpack"),
    "password": (pdf(LINES, encrypt="secret"), "encrypted"),
    "pages": (pdf([[]] * 501), "501 pages"),
    "tiles": (pdf([[]] * 30), "makes 300 tiles, but the request has room for 256"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_its_part_and_cause(seeing, name):
    content, cause = BAD[name]
    complaint = refused(seeing, content)
    assert complaint.startswith("`messages[0].content[1]` ") and cause in complaint


def test_a_small_file_that_unpacks_to_much_is_refused(seeing):
    assert "more than 1 GiB" in refused(seeing, pdf_of(zlib.compress(bytes(600 << 20), 1)))


def test_limits_of_a_whole_request(seeing):
    dot = part(noise(1, 1), detail="low")
    assert "content[129]` is over the limit of 128" in refused(seeing, *[dot] * 129)
    assert "maximum context length" in refused(seeing, PHOTO, "a" * 4000)
    assert "a text spells it" in refused(seeing, PHOTO, "<image>")
    assert ask(seeing, "<image>", max_tokens=1).usage.completion_tokens == 1
    assert ask(seeing, saved(PHOTO) + bytes(19 << 20), max_tokens=1).usage.completion_tokens == 1
    for contents in [[PHOTO, "a" * (5 << 20)], [saved(PHOTO) + bytes(13 << 20)] * 2]:
        body = json.dumps({"messages": message(*contents)}).encode()
        assert request(f"{seeing.url}/v1/chat/completions", body)[0] == 413


def test_pages_are_rendered(seeing):
    canvas = Canvas(file := io.BytesIO(), pagesize=(144, 96))
    canvas.setFillColorRGB(1, 0, 0)
    canvas.rect(0, 48, 96, 48, stroke=0, fill=1)
    canvas.showPage()
    canvas.save()
    page = Image.new("RGB", (72, 48), "white")
    ImageDraw.Draw(page).rectangle((0, 0, 47, 23), "red")
    assert distance(forced(seeing, file.getvalue()), forced(seeing, page)) < 0.005

    pages = [noise(72, 48), noise(48, 72, seed=1)]
    scan = saved(pages[0], "PDF", save_all=True, append_images=pages[1:], quality=100)
    found = forced(seeing, scan)
    in_order, swapped = (distance(found, forced(seeing, *pages[::step])) for step in [1, -1])
    assert in_order < swapped / 2
    assert prompt(seeing, part(scan, detail="low")).count("<image>") == 2 * 16
    blank = forced(seeing, pdf([[]]))
    assert forced(seeing, pdf([["M" * 40] * 40])) != blank


def test_a_text_model_gets_the_text_layer(tiny):
    expected = (
        "[a.pdf]\n[page 1]\nNotice\nTrains stop at 9:30 – “always”.\n"
        "[page 2 has no text layer]\n[page 3]\nGrüße, € 12\n\nWhen?"
    )
    # One that only forbids printing opens without a password.
    for options in [{}, {"encrypt": StandardEncryption("", "owner", canPrint=0, strength=128)}]:
        assert expected in prompt(tiny, part(pdf(LINES, **options), filename="a.pdf"), "When?")
    bare = {"type": "file", "file": {"file_data": base64.b64encode(pdf(LINES)).decode()}}
    assert "Notice" in prompt(tiny, bare)


def test_words_that_are_placed_one_by_one_hidden_or_outlined(tiny):
    pdfmetrics.registerFont(ttfonts.TTFont("Vera", "Vera.ttf"))
    canvas = Canvas(file := io.BytesIO())
    canvas.setFont("Vera", 10)
    for left, mode, word in [(50, 0, "W"), (59, 0, "est"), (78, 3, "hidden"), (116, 2, "outlined")]:
        canvas.drawString(left, 700, word, mode=mode)
    canvas.save()
    assert "\nWest hidden outlined\n" in prompt(tiny, file.getvalue())


def test_what_a_browser_prints(tiny):
    lines = ["Oﬃce of 10<sup>6</sup> m, H<sub>2</sub>O", "שלום עולם", "مرحبا"]
    with chromium() as browser:
        page = browser.new_page()
        page.set_content(
            "".join(f"<p>{line}</p>" for line in lines) + f"<img src={data_url(saved(PHOTO))}>"
        )
        text = prompt(tiny, page.pdf())
    assert "[page 1, without its images]\nOffice of 10^6 m, H2O\nשלום עולם\nمرحبا\n" in text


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


def test_the_other_apis_take_them_too(seeing):
    image, document, options = saved(PHOTO), pdf(LINES[:1]), {"model": "m", "temperature": 0}
    chat = ask(seeing, image, document, "?", temperature=0, max_tokens=16)
    expected = chat.usage.prompt_tokens, chat.choices[0].message.content

    def responses(image):
        content = [
            {"type": "input_image", "image_url": data_url(image), "detail": "auto"},
            {"type": "input_file", "filename": "a.pdf", "file_data": data_url(document)},
            {"type": "input_text", "text": "?"},
        ]
        turns = [{"role": "user", "content": content}]
        reply = seeing.client().responses.create(input=turns, max_output_tokens=16, **options)
        return reply.usage.input_tokens, reply.output_text

    def messages(image):
        content = [
            {"type": kind, "source": {"type": "base64", "data": base64.b64encode(file).decode()}}
            for kind, file in [("image", image), ("document", document)]
        ]
        turns = [{"role": "user", "content": [*content, part("?")]}]
        client = anthropic.Anthropic(base_url=seeing.url, api_key="none").messages
        reply = client.create(messages=turns, max_tokens=16, model="m", extra_body=options)
        return client.count_tokens(messages=turns, model="m").input_tokens, reply.content[0].text

    empty = json.dumps({"messages": message("")}).encode()
    assert request(f"{seeing.url}/v1/messages/count_tokens", empty)[0] == 200
    assert responses(image) == messages(image) == expected
    with pytest.raises(openai.BadRequestError, match=r"`input\[0\].content\[0\]` is no PNG"):
        responses(b"words")
    with pytest.raises(anthropic.BadRequestError, match=r"`messages\[0\].content\[0\]` is no PNG"):
        messages(b"words")


@contextmanager
def host():
    """Yields its name and port, and the paths that it is asked for."""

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


def test_links_are_fetched_only_from_listed_hosts(seeing):
    with (
        host() as (listed, _),
        host() as (other, asked),
        serve(SEEING, "--weights=bf16", "--fetch-host", listed) as node,
    ):
        for path in ["a.png", f"to?http://{listed}/a.png"]:
            assert forced(node.ready(), link(f"http://{listed}/{path}")) == forced(seeing, PHOTO)
        for url, cause in [
            (f"{other}/a.png", "does not fetch from"),
            (f"{listed}@{other}/a.png", "does not fetch from"),
            (f"{listed}/to?http://{other}/a.png", "redirects"),
            (f"{listed}/loop", "redirects"),
            (f"{listed}/missing", "404"),
            (f"{listed}/large", "more than 20 MiB"),
        ]:
            assert cause in refused(node, link(f"http://{url}"))
        assert "fetches none" in refused(seeing, link(f"http://{other}/a.png"))
        assert asked == []


def test_chat_attaches_files(seeing, tmp_path):
    (image := tmp_path / "my photo").write_bytes(saved(PHOTO))
    (document := tmp_path / "a.pdf").write_bytes(pdf(LINES[:1]))
    flags = ("chat", "--url", seeing.url, "--temperature=0", "--max-tokens=1")

    def prompt_tokens(*more, stdin):
        before = seeing.metric("prompt_tokens_total")
        run(*flags, *more, stdin=stdin).check_returncode()
        return seeing.metric("prompt_tokens_total") - before

    expected = ask(seeing, PHOTO, pdf(LINES[:1]), "Why?", max_tokens=1).usage.prompt_tokens
    assert prompt_tokens("--attach", image, "--attach", document, stdin="Why?\n") == expected
    assert prompt_tokens("--attach", image, stdin=f"/attach {document}\nWhy?\n") == expected
    assert prompt_tokens(stdin=f"/attach '{image}'\n/clear\nWhy?\n") == prompt_tokens(
        stdin="Why?\n"
    )
    assert f"cannot read {tmp_path}/none" in run(*flags, "--attach", tmp_path / "none").stderr
    assert "is no PNG" in run(*flags, "--attach", __file__).stderr

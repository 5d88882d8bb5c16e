"""Generated images and PDFs, and requests that carry them."""

import base64
import io
import json
import random
from collections.abc import Sequence
from typing import Any

import openai
import pytest
from PIL import Image, ImageDraw, ImageFont
from reportlab.pdfgen.canvas import Canvas

from .harness import FIXTURES, Node, request

VISION = FIXTURES / "vision"
REGISTER_WINDOW_MODEL = VISION / "register-window"
# The tiny models are made to write this text, so that their logprobs can be compared.
FORCED = "A train on a bridge."
# The images are wide, since a square takes seventeen tiles and these take five or nine.
QUESTIONS = {
    "text": ["sign.png", "What does the sign say?"],
    "chart": ["chart.png", "Describe the chart."],
    "two": ["sign.png", "shapes.png", "Which shapes are in the second image?"],
}


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """Returns a random image that is smooth, so that lossy formats keep it."""
    coarse = Image.frombytes("RGB", (6, 5), random.Random(seed).randbytes(90))
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def conversation() -> list[Any]:
    return ["Compare", noise(100, 61), "with", noise(9, 40, seed=1), noise(24, 24, seed=2), "."]


def drawn() -> dict[str, Image.Image]:
    font = ImageFont.load_default
    images = {name: Image.new("RGB", (1000, 240), "white") for name in ["sign.png", "shapes.png"]}
    images["chart.png"] = Image.new("RGB", (1000, 480), "white")
    sign, shapes, chart = (ImageDraw.Draw(image) for image in images.values())
    sign.text((500, 120), "The night train leaves at ten", "navy", font(68), "mm")
    shapes.ellipse((150, 30, 330, 210), "red")
    shapes.rectangle((650, 30, 830, 210), "blue")
    chart.text((500, 35), "Trains per day", "black", font(36), "mm")
    for index, (city, value) in enumerate({"Oslo": 42, "Bern": 87, "Rome": 63, "Riga": 25}.items()):
        middle, top = 170 + 220 * index, 420 - 3.5 * value
        chart.rectangle((middle - 70, top, middle + 70, 420), "steelblue")
        chart.text((middle, top - 20), str(value), "black", font(30), "mm")
        chart.text((middle, 448), city, "black", font(30), "mm")
    return images


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pdf(pages: Sequence[Sequence[str]], **options: Any) -> bytes:
    """Returns a PDF of A4 pages, with the given lines on each."""
    canvas = Canvas(file := io.BytesIO(), **options)
    for lines in pages:
        for index, line in enumerate(lines):
            canvas.drawString(70, 770 - 18 * index, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def pdf_with(objects: Sequence[bytes], page: bytes, catalog: bytes = b"") -> bytes:
    """Returns a PDF of one page with the entries `page`. The objects are numbered from 4."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R %b>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]%b>>" % page,
        *objects,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % it for it in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF"


def pdf_stream(content: bytes, entries: bytes = b"") -> bytes:
    return b"<<%b/Length %d>>stream\n%b\nendstream" % (entries, len(content), content)


def pdf_of(packed: bytes) -> bytes:
    """Returns a PDF of one page, whose content is the deflated stream `packed`."""
    return pdf_with([pdf_stream(packed, b"/Filter/FlateDecode")], b"/Contents 4 0 R")


def data_url(file: bytes, kind: str = "image/png") -> str:
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def part(content: Any, **options: str) -> Any:
    """Returns the content part for a text, an image, or a file's bytes."""
    if isinstance(content, dict):
        return content
    if isinstance(content, str):
        return {"type": "text", "text": content}
    file = content if isinstance(content, bytes) else saved(content)
    if file.startswith(b"%PDF"):
        return {"type": "file", "file": {"file_data": data_url(file, "application/pdf")} | options}
    return {"type": "image_url", "image_url": {"url": data_url(file)} | options}


def message(*contents: Any) -> Any:
    return [{"role": "user", "content": [part(content) for content in contents]}]


def question(name: str) -> list[Any]:
    *files, text = QUESTIONS[name]
    return [*(Image.open(VISION / file) for file in files), text]


def ask(node: Node, *contents: Any, **options: Any) -> Any:
    return node.client().chat.completions.create(model="m", messages=message(*contents), **options)


def refused(node: Node, *contents: Any) -> Any:
    """The message of the 400 that these parts get."""
    with pytest.raises(openai.BadRequestError) as caught:
        ask(node, "Look", *contents, max_tokens=1)
    return caught.value.response.json()["error"]["message"]


def prompt(node: Node, *contents: Any) -> Any:
    """The text that the model reads for these parts."""
    body = json.dumps({"messages": message(*contents)}).encode()
    status, reply = request(f"{node.url}/tokenize", body)
    assert status == 200, reply
    return json.loads(request(f"{node.url}/detokenize", reply.encode())[1])["prompt"]


def forced(node: Node, *contents: Any) -> list[float]:
    reply = ask(node, *contents, logprobs=True, extra_body={"guided_choice": [FORCED]})
    return [token.logprob for token in reply.choices[0].logprobs.content]


def distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / len(ours)


def for_transformers(processor: Any, contents: Sequence[Any], **options: Any) -> Any:
    parts = [part(it) if isinstance(it, str) else {"type": "image"} for it in contents]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    images = [it for it in contents if not isinstance(it, str)]
    return processor(text=text, images=images or None, **options)

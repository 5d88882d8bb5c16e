"""PDFs as other programs write them: pages, text in both directions, forms, and damage."""

import base64
import io
import zlib

import pytest
from PIL import Image, ImageDraw
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.pdfgen.canvas import Canvas

from .browser import chromium
from .pictures import (
    data_url,
    distance,
    forced,
    noise,
    part,
    pdf,
    pdf_stream,
    pdf_with,
    prompt,
    refused,
    saved,
)

PHOTO = noise(90, 50)
LINES = [["Notice", "Trains stop at 9:30 – “always”."], [], ["Grüße, € 12"]]
FONT = b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Courier%b>>>>"
RESOURCES = b"/Resources<<%b>>" % (FONT % b"")


def test_pages_are_rendered(vision_node):
    canvas = Canvas(file := io.BytesIO(), pagesize=(144, 96))
    canvas.setFillColorRGB(1, 0, 0)
    canvas.rect(0, 48, 96, 48, stroke=0, fill=1)
    canvas.showPage()
    canvas.save()
    page = Image.new("RGB", (72, 48), "white")
    ImageDraw.Draw(page).rectangle((0, 0, 47, 23), "red")
    assert distance(forced(vision_node, file.getvalue()), forced(vision_node, page)) < 0.005

    pages = [noise(72, 48), noise(48, 72, seed=1)]
    scan = saved(pages[0], "PDF", save_all=True, append_images=pages[1:], quality=100)
    found = forced(vision_node, scan)
    in_order, swapped = (distance(found, forced(vision_node, *pages[::step])) for step in [1, -1])
    assert in_order < swapped / 2
    assert prompt(vision_node, part(scan, detail="low")).count("<image>") == 2 * 16
    blank = forced(vision_node, pdf([[]]))
    assert forced(vision_node, pdf([["M" * 40] * 40])) != blank


def test_a_text_model_gets_the_text_layer(tiny):
    expected = (
        "[a.pdf]\n[page 1]\nNotice\nTrains stop at 9:30 – “always”.\n"
        "[page 2 has no text layer]\n[page 3]\nGrüße, € 12\n\nWhen?"
    )
    # A PDF that only forbids printing opens without a password.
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


def test_right_to_left_text_that_a_browser_prints(tiny):
    lines = ["הרכבת (מהירה) יוצאת ב 14:32 אל Bern היום.", "שָׁלוֹם עוֹלָם", "السلام عليكم 2027"]
    with chromium() as browser:
        page = browser.new_page()
        page.set_content("".join(f"<p dir=rtl>{it}</p>" for it in lines) + "<p>He said שלום to us.")
        text = prompt(tiny, page.pdf())
    assert "\n".join([*lines, "He said שלום to us."]) in text


@pytest.mark.parametrize(
    "drawing",
    [b"(dfeb dcba) Tj", b"[(a)1200(b)1200(c)1200(d)1800(b)1200(e)1200(f)1200(d)] TJ"],
    ids=["from the left", "as typed"],
)
def test_right_to_left_text_in_either_order_of_drawing(tiny, drawing):
    codes = zip(b"abcdef", "שלוםע׳", strict=True)
    pairs = b"".join(b"<%x><%04x>" % (code, ord(letter)) for code, letter in codes)
    cmap = b"begincmap 1 begincodespacerange <00><ff> endcodespacerange 7 beginbfchar <20><0020>"
    objects = [
        pdf_stream(b"BT /F 10 Tf 300 700 Td %b ET" % drawing),
        pdf_stream(cmap + pairs + b" endbfchar endcmap"),
    ]
    file = pdf_with(objects, b"/Contents 4 0 R/Resources<<%b>>" % (FONT % b"/ToUnicode 5 0 R"))
    assert "\nשלום לע׳ם\n" in prompt(tiny, file)


@pytest.mark.parametrize("is_insured", [True, False])
def test_a_form_has_each_value_beside_its_label(tiny, is_insured):
    canvas = Canvas(file := io.BytesIO())
    for left, top, label in [(50, 700, "Name"), (50, 640, "Insured"), (300, 640, "Smoker")]:
        canvas.drawString(left, top, label)
    canvas.drawString(80, 600, "First class")
    canvas.drawString(50, 560, "City")
    form = canvas.acroForm
    form.textfield(name="n", tooltip="Full name", value="Ada", x=150, y=690)
    form.checkbox(name="i", checked=is_insured, x=150, y=635)
    form.checkbox(name="s", checked=not is_insured, x=400, y=635)
    form.radio(name="c", value="one", selected=True, x=50, y=595)
    form.radio(name="c", value="two", selected=False, x=300, y=595)
    form.choice(name="t", value="b", options=[("Bern", "b"), ("Oslo", "o")], x=50, y=515)
    canvas.showPage()
    canvas.save()
    insured, smoker = ["ticked", "not ticked"][:: 1 if is_insured else -1]
    assert (
        f"[page 1]\nName [Full name: Ada]\nInsured [i: {insured}] Smoker [s: {smoker}]\n"
        "[c, one: ticked] First class [c, two: not ticked]\nCity [t: Bern]\n"
    ) in prompt(tiny, file.getvalue())


def form_with(widget, *objects, form=b""):
    """A page with one label and one widget. Further objects are numbered from 6."""
    label = pdf_stream(b"BT /F 10 Tf 50 700 Td (Label) Tj ET")
    widget = b"<</Type/Annot/Subtype/Widget/Rect[100 695 300 715]%b>>" % widget
    page = b"/Contents 4 0 R/Annots[5 0 R]" + RESOURCES
    return pdf_with([label, widget, *objects], page, b"/AcroForm<<%b>>" % form)


SHOWN = pdf_stream(
    b"BT /F 10 Tf 2 5 Td (Shown) Tj ET", b"/Subtype/Form/BBox[0 0 200 20]" + RESOURCES
)
STORED = {
    "without an appearance": ([b"/FT/Tx/T(a)/V(Zo\xeb\x90s \xa05)"], "Zoë’s €5"),
    "in UTF-16": ([b"/FT/Tx/T(a)/V<%b>" % "\ufeff東京".encode("utf-16-be").hex().encode()], "東京"),
    "in a parent": ([b"/Parent 6 0 R", b"<</FT/Tx/T(a)/V(Ada)>>"], "Ada"),
    "in a stream": ([b"/FT/Tx/T(a)/V 6 0 R", pdf_stream(b"One\rTwo")], "One\nTwo"),
    "as rich text": ([b"/FT/Tx/T(a)/RV(<p>Ada</p>)"], "<p>Ada</p>"),
    "in the appearance": ([b"/FT/Tx/T(a)/AP<</N 6 0 R>>", SHOWN], "Shown"),
    "under an old appearance": ([b"/FT/Tx/T(a)/V(New)/AP<</N 6 0 R>>", SHOWN], "New"),
    "as a list": ([b"/FT/Ch/T(a)/V[(1)(Oslo)]/Opt[[(1)(Bern)](Oslo)]"], "Bern, Oslo"),
    "in a box's value": ([b"/FT/Btn/T(a)/V/On/AS/Off/AP<</N<</On 6 0 R>>>>", SHOWN], "ticked"),
    "in a box's state": ([b"/FT/Btn/T(a)/AS/On/AP<</N<</On 6 0 R>>>>", SHOWN], "ticked"),
    "nowhere": ([b"/FT/Tx/T(a)/Parent 5 0 R"], ""),
    "as a password": ([b"/FT/Tx/T(a)/Ff 8192/V(secret)"], ""),
}


@pytest.mark.parametrize("name", STORED)
def test_a_field_has_its_value_however_it_is_stored(tiny, name):
    objects, value = STORED[name]
    text = prompt(tiny, form_with(*objects))
    assert f"\nLabel [a: {value}]\n" in text and text.count("Shown") == (value == "Shown")


def test_hidden_fields_are_left_out_and_xfa_data_is_read(tiny):
    assert "Ada" not in prompt(tiny, form_with(b"/FT/Tx/T(a)/V(Ada)/F 2"))
    xml = pdf_stream(b"<xfa:datasets xmlns:xfa='x'\n><name\n>Ada</name\n></xfa:datasets\n>")
    file = form_with(b"", xml, form=b"/Fields[]/XFA[(datasets) 6 0 R]")
    assert "[form data]\n<name>Ada</name>\n" in prompt(tiny, file)


def test_a_vision_model_is_told_the_values_that_a_page_does_not_draw(vision_node):
    drawn = [b"/FT/Tx/T(a)/V(Ada)/AP<</N 6 0 R>>", SHOWN]
    assert "Ada" not in prompt(vision_node, form_with(*drawn))
    for file in [
        form_with(b"/FT/Tx/T(a)/V(Ada)"),
        form_with(*drawn, form=b"/NeedAppearances true"),
    ]:
        text = prompt(vision_node, file)
        assert "[form fields of page 1]\nLabel [a: Ada]\n" in text and "<image>" in text


def test_a_field_counts_against_the_limit_on_text(vision_node):
    value = pdf_stream(zlib.compress(b"a" * (5 << 20)), b"/Filter/FlateDecode")
    assert "has more text than" in refused(vision_node, form_with(b"/FT/Tx/T(a)/V 6 0 R", value))


def drawing(content, entries):
    """A page that has a word, and draws one XObject."""
    page = b"/Contents 4 0 R/Resources<<%b/XObject<</X 5 0 R>>>>" % (FONT % b"")
    commands = pdf_stream(b"BT /F 10 Tf (Word) Tj ET 600 0 0 800 0 0 cm /X Do")
    return pdf_with([commands, pdf_stream(content, entries)], page)


def with_a_hole(data):
    return data[: len(data) * 3 // 4] + data[-2:]


def in_ascii85(data):
    return base64.a85encode(data) + b"~>"


IMAGE = b"/Subtype/Image/Width 90/Height 50/BitsPerComponent 8/ColorSpace/DeviceRGB"
FORM = b"/Subtype/Form/BBox[0 0 1 1]"
JPEG, SQUARES = saved(PHOTO, "JPEG", quality=95), zlib.compress(b"0 0 1 1 re f " * 9, 0)
PARTS = {
    "jpeg": (JPEG, bytes, IMAGE + b"/Filter/DCTDecode"),
    "jpeg in ascii": (JPEG, in_ascii85, IMAGE + b"/Filter[/ASCII85Decode/DCTDecode]"),
    "pixels": (zlib.compress(PHOTO.tobytes()), bytes, IMAGE + b"/Filter/FlateDecode"),
    "drawing": (SQUARES, bytes, FORM + b"/Filter/FlateDecode"),
    "drawing in ascii": (SQUARES, in_ascii85, FORM + b"/Filter[/ASCII85Decode/FlateDecode]"),
    "drawing without a checksum": (SQUARES[:-4], bytes, FORM + b"/Filter/FlateDecode"),
}


@pytest.mark.parametrize("name", PARTS)
def test_damage_in_what_a_page_draws_is_refused(vision_node, tiny, name):
    content, wrap, entries = PARTS[name]
    assert "<image>" in prompt(vision_node, drawing(wrap(content), entries))
    damaged = drawing(wrap(with_a_hole(content)), entries)
    assert "damaged PDF: a part of page 1" in refused(vision_node, damaged)
    # A model that reads only text loses nothing by a damaged image.
    if entries.startswith(IMAGE):
        assert "Word" in prompt(tiny, damaged)
    else:
        assert "damaged PDF" in refused(tiny, damaged)


def test_a_missing_object_or_page_is_refused(vision_node):
    file = drawing(b"", FORM)
    for number in [4, 5]:
        assert "damaged PDF" in refused(vision_node, file.replace(b"%d 0 obj" % number, bytes(7)))
    lost = file.replace(b"[3 0 R]/Count 1", b"[3 0 R 9 0 R]/Count 2")
    assert "it has 1 of its 2 pages" in refused(vision_node, lost)

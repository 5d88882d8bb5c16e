"""The live page, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from .browser import chromium
from .common import complete
from .harness import TINY, VISION_MODEL, serve, wait_until_settled
from .pictures import noise, saved
from .shapes import random_moe

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# This script counts the colours of the heat map's cells, without its labels.
COLOURS = """heat => {
  const { data } = heat.getContext("2d").getImageData(50, 20, heat.width - 120, heat.height - 50);
  return new Set(new Uint32Array(data.buffer)).size;
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """A function that opens a node's page. No script may fail or fetch from elsewhere."""
    context, troubles = browser.new_context(), []

    def visit(node):
        page, url = context.new_page(), node.url
        page.on("pageerror", lambda error: troubles.append(error))
        page.on(
            "console", lambda line: "Security Policy" in line.text and troubles.append(line.text)
        )
        page.on("request", lambda sent: sent.url.startswith(url) or troubles.append(sent.url))
        page.goto(url)
        return page

    yield visit
    context.close()
    assert not troubles


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_it_follows_a_cluster_from_its_start_through_a_loss(cluster, visit):
    cluster.etcd()
    router = cluster.node("router", "--model", TINY, "--port=0", "--served-model-name", MARKUP)
    page = visit(router)
    expect(page.locator("#problems")).to_contain_text("waiting for a track node and a live copy")
    cluster.node("track")
    experts = [cluster.node("expert", "--zone", MARKUP, "--machine", MARKUP) for _ in range(3)]
    wait_until_settled(router, experts, 2)
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#experts .car")).to_have_count(3)
    for text in ["#model", "#experts", "#nodes"]:
        expect(page.locator(text)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(1)

    router.client().completions.create(model=MARKUP, prompt="Some tokens", max_tokens=30)
    expect(page.locator("#figures")).to_contain_text(
        re.compile(r"\d+% network.*0 computed again.*worst layer 0\.\d\d")
    )
    lost = experts[0].id
    experts[0].kill()
    expect(page.locator("#events")).to_contain_text(f"{lost} was lost with")
    expect(page.locator("#events li").first).to_contain_text("took")
    router.kill()
    expect(page.locator("#state")).to_have_text("no answer")


def test_the_expert_caches_hit_rate_shows_once_there_is_one(visit):
    with serve(TINY, "--expert-nodes=1", "--expert-cache=10MB") as node:
        page = visit(node.ready())
        figures = page.locator("#figures")
        expect(figures).to_contain_text("Time between tokens")
        expect(figures).not_to_contain_text("Expert cache")

        def shows_only_hits():
            complete(node, [1], max_tokens=50)
            return re.search(r"Expert cache hit rate\s*100%", figures.text_content())

        node.wait(shows_only_hits, "every expert was cached")


@pytest.mark.parametrize(("layers", "experts"), [(24, 32), (58, 256)])
def test_the_heat_map_shows_each_expert(visit, tmp_path, layers, experts):
    with serve(random_moe(tmp_path / "model", layers, experts), "--expert-nodes=2") as node:
        page = visit(node.ready())
        heat = page.locator("#heat")
        expect(heat).to_be_visible()
        idle = heat.evaluate(COLOURS)
        complete(node, list(range(250)), max_tokens=1)
        expect(page.locator("#figures")).to_contain_text("worst layer")
        assert idle <= 2
        node.wait(lambda: heat.evaluate(COLOURS) > 30, "all of the prompt showed")

        box = heat.bounding_box()
        heat.hover(position={"x": box["width"] - 65, "y": box["height"] - 29})
        last = rf"layer {layers - 1}, expert {experts - 1}: [\d.]+×, on expert-\w{{8}}$"
        expect(page.locator("#cell")).to_have_text(re.compile(last))

        light = heat.screenshot()
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
        assert heat.screenshot() != light
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_it_asks_for_the_key_and_chats(visit):
    with serve(TINY, "--api-key=schlüssel", "--max-model-len=200") as node:
        page = visit(node.ready())
        for key, shown in [("wrong", "That key is wrong"), ("schlüssel", "m · q8")]:
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text(shown)
        page.reload()
        say(page, "Hello")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        expect(page.locator(".assistant")).not_to_be_empty()
        # In one process the track runs the experts, and their tokens show all the same.
        page.locator("#heat").hover(position={"x": 5, "y": 30})
        expect(page.locator("#cell")).to_contain_text(re.compile(r"gate entropy [01]\.\d\d"))
        say(page, "too long " * 50)
        expect(page.locator("#turns .bad")).to_contain_text("200")


def test_the_chat_takes_attachments(visit):
    def attach(*names, content):
        files = [{"name": name, "mimeType": "image/png", "buffer": content} for name in names]
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach").click()
        chooser.value.set_files(files)

    with serve(VISION_MODEL, "--max-model-len=400") as node:
        page = visit(node.ready())
        attach(MARKUP, "unwanted.png", content=saved(noise(72, 20)))
        page.get_by_role("button", name="unwanted.png").click()
        say(page, "What is this?")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        expect(page.locator("#turns .user .file")).to_have_text(MARKUP)
        expect(page.locator("#turns .user canvas")).to_be_visible()
        assert node.metric("encoder_tiles_total") == 4
        attach("notes.png", content=b"words")
        say(page, "And this?")
        expect(page.locator("#turns .bad")).to_contain_text("is no PNG")
        expect(page.locator("#attached")).to_have_text("notes.png")


def test_what_the_model_writes_stays_text(tiny, visit):
    page = visit(tiny)
    chunk = f'data: {{"choices": [{{"delta": {{"content": "{MARKUP}"}}}}]}}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=chunk + "data: [DONE]\n\n"))
    say(page, MARKUP)
    expect(page.locator("#turns p")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#turns p *")).to_have_count(0)

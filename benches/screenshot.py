"""Takes the README's pictures of the live page, with Granite: python -m benches.screenshot"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from tests.browser import chromium
from tests.harness import ROOT, Cluster, Node, wait_until_settled

from . import granite

SCHEMES: list[Literal["light", "dark"]] = ["light", "dark"]


def keep_asking(router: Node, prompt: str, max_tokens: int, done: threading.Event) -> None:
    while not done.is_set():
        granite.complete(router, prompt, max_tokens)


def main() -> None:
    with Cluster() as cluster, chromium() as browser:
        cluster.etcd()
        router, done = cluster.node("router", "--port=0"), threading.Event()
        cluster.node("track", "--threads=1")
        flags = ["--threads=1", "--memory=2GiB"]
        experts = [cluster.node("expert", *flags, f"--zone=zone-{zone}") for zone in "aabbb"]
        wait_until_settled(router, experts, 2)
        clients = cluster.enter_context(ThreadPoolExecutor())
        cluster.callback(done.set)
        for index, prompt in enumerate(granite.PROMPTS[:3]):
            clients.submit(keep_asking, router, prompt, 40 + 25 * index, done)
        time.sleep(20)
        experts.pop().kill()
        wait_until_settled(router, experts, 2)
        page = browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=1.5)
        page.goto(router.url)
        page.get_by_label("Message").fill("What is a classification yard? Answer in two sentences.")
        page.keyboard.press("Enter")
        page.get_by_text("first token in").wait_for(timeout=120_000)
        page.wait_for_timeout(15_000)
        for scheme in SCHEMES:
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=ROOT / f"docs/page-{scheme}.png")


if __name__ == "__main__":
    main()

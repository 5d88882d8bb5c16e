"""Headless Chromium, as Debian packages it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium-headless-shell")
    assert program, "chromium-headless-shell is not installed"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)

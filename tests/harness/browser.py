"""Headless Chromium. Any script error, or breach of a page's CSP, fails a test."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
PHONE = {"width": 360, "height": 740}

needs_chromium = pytest.mark.skipif(
    not (os.environ.get("CI") or CHROMIUM), reason="chromium is not installed"
)
expect.set_options(timeout=60_000)


@contextmanager
def browsing(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_context(base_url=url, reduced_motion="reduce")
        browser.close()


@contextmanager
def watched_page(context):
    page, complaints = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda message: complaints.append(message.text))
    yield page
    page.close()
    complaints = [text for text in complaints if not text.startswith("Failed to load resource")]
    assert not complaints, complaints

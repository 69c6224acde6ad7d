"""Remakes docs/page.png from the shipped model: `python -m examples.screenshot`. Needs chromium."""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from examples.draw import DRAWINGS, along
from tests.harness.server import serve

EXAMPLES = Path(__file__).parent


def photograph(url: str) -> Image.Image:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 700}, reduced_motion="reduce")
        page.goto(url)
        page.wait_for_selector("#pad")
        page.set_input_files("#files", [EXAMPLES / "seven.png", EXAMPLES / "house.png"])
        pad = page.locator("#pad").evaluate("pad => pad.getBoundingClientRect().toJSON()")
        for stroke in DRAWINGS["four-or-nine"]:
            start, *rest = along(stroke, 24) / 28 * pad["width"] + (pad["x"], pad["y"])
            page.mouse.move(*start)
            page.mouse.down()
            for point in rest:
                page.mouse.move(*point)
            page.mouse.up()
        page.wait_for_selector("body[aria-busy=false]")
        return Image.open(io.BytesIO(page.screenshot(full_page=True)))


if __name__ == "__main__":
    with serve(Path("mnist")) as server:
        picture = photograph(server.url).convert("RGB")
    picture.save(EXAMPLES.parent / "docs" / "page.png", optimize=True)

"""Remakes docs/page.png from the shipped model: `python -m examples.screenshot`. Needs chromium."""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.serving import serve

EXAMPLES = Path(__file__).parent
SHOWN = [EXAMPLES / f"{name}.png" for name in ("four-or-nine", "seven", "house")]
A_THREE = [(80, 65), (120, 48), (160, 58), (168, 88), (145, 112), (115, 122), (155, 132)]
A_THREE += [(176, 162), (160, 196), (118, 208), (78, 190)]


def photograph(url: str) -> Image.Image:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 700}, reduced_motion="reduce")
        page.goto(url)
        for step, (x, y) in enumerate(A_THREE):
            page.hover("#pad", position={"x": x, "y": y})
            if step == 0:
                page.mouse.down()
        page.mouse.up()
        page.set_input_files("#files", SHOWN)
        page.wait_for_selector("body[aria-busy=false]")
        return Image.open(io.BytesIO(page.screenshot(full_page=True)))


if __name__ == "__main__":
    with serve(Path("mnist")) as server:
        picture = photograph(server.url).convert("RGB")
    picture.save(EXAMPLES.parent / "docs" / "page.png", optimize=True)

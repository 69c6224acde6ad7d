"""Follows the tutorials, and remakes their pictures: `python -m docs.pictures [TUTORIAL…]`.

It prints each command's output, and names the lines that a page shows and that did not come.
It needs chromium, and the tutorials' pretrained models.
"""

import io
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from tests.harness.tutorial import TUTORIALS, shell, steps

PICTURES = Path(__file__).with_name("pictures")
TILE, GAP = 128, 6


def save(image: Image.Image, name: str) -> None:
    PICTURES.mkdir(exist_ok=True)
    image = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2)
    image.save(PICTURES / f"{name}.png", optimize=True)


def row(paths: Sequence[Path], name: str) -> None:
    sheet = Image.new("RGB", (len(paths) * (TILE + GAP) - GAP, TILE), "white")
    for place, path in enumerate(paths):
        with Image.open(path) as image:
            sheet.paste(image.resize((TILE, TILE)), (place * (TILE + GAP), 0))
    save(sheet, name)


@contextmanager
def browsing(url: str, height: int) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": height}, reduced_motion="reduce")
        page.goto(url)
        yield page


def screenshot(page: Page, name: str) -> None:
    save(Image.open(io.BytesIO(page.screenshot())), name)


def sorting(folder: Path, url: str) -> None:
    new = folder / "sort" / "new"
    row([new / f"{kind}.png" for kind in ("bolt", "nut", "washer", "spring")], "hardware")
    with browsing((folder / "sort" / "model" / "report.html").as_uri(), 800) as page:
        screenshot(page, "report")


def inspecting(folder: Path, url: str) -> None:
    new, drawn = folder / "plates" / "new", folder / "plates" / "to-check"
    row([*sorted(new.iterdir()), *sorted(drawn.iterdir())], "plates")


def reviewing(folder: Path, url: str) -> None:
    cameras, kinds = ("photos", "camera-2"), ("bolt", "nut", "washer")
    firsts = [min((folder / "line" / each / kind).iterdir()) for each in cameras for kind in kinds]
    row(firsts, "cameras")
    with browsing(f"{url}/review", 640) as page:
        page.fill("#key", "change-me")
        page.keyboard.press("Enter")
        page.wait_for_timeout(3000)
        screenshot(page, "review")


# Each is called after the first command that has these words.
TAKEN_AFTER: dict[str, Callable[[Path, str], None]] = {
    "--out sort/model": sorting,
    "--draw plates/to-check": inspecting,
    "demur_promise_violated": reviewing,
}

if __name__ == "__main__":
    for tutorial in sys.argv[1:] or TUTORIALS:
        with TemporaryDirectory() as name, shell(Path(name), seconds=900) as reader:
            for command, shown in steps(tutorial):
                print(f"$ {command}\n{(output := reader.run(command))}", flush=True)
                for line in shown:
                    if not all(piece.strip() in output for piece in line.split("…")):
                        print(f"ONLY ON THE PAGE: {line}")
                for words, take in TAKEN_AFTER.items():
                    if words in command:
                        take(Path(name), reader.url)

"""The manual as text: its links, its commands, its reference and its length."""

import re
from pathlib import Path

import pytest

from demur.options import flag
from docs import build
from tests.harness.tutorial import ROOT

WRITTEN = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*WRITTEN, ROOT / "CHANGELOG.md", *sorted(build.FOLDER.glob("*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def prose(path):
    return re.sub(r"```.*?```", "", read(path), flags=re.DOTALL)


def resolves(folder, link):
    """Anchors are made from headings as GitHub makes them."""
    name, _, anchor = link.partition("#")
    if not (target := folder / name).is_file() or not anchor:
        return target.is_file()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, page.name + link if link.startswith("#") else link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page.parent, link)] == []


def test_the_alerts_link_to_headings_of_the_manual():
    links = re.findall(r"docs/\w+\.md#\w+", read(ROOT / "docker" / "prometheus" / "alerts.yml"))
    assert links
    assert [link for link in links if not resolves(ROOT, link)] == []


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    written = {path.name: read(path) for path in build.FOLDER.iterdir()}
    assert written == build.pages(), "Run: python -m docs.build"


def test_every_field_in_the_reference_has_a_meaning():
    sections = re.split(r"^#+ (\w+)$", "\n".join(build.fields()), flags=re.MULTILINE)
    meanings = {
        f"{model}.{name}": meaning.strip()
        for model, text in zip(sections[1::2], sections[2::2], strict=True)
        for name, meaning in re.findall(r"^\| `(.+?)` \|(.*?)\|", text, re.MULTILINE)
    }
    assert meanings
    assert [field for field, meaning in meanings.items() if not meaning] == []


def test_the_commands_in_the_manual_use_only_flags_that_exist():
    text = "\n".join(map(read, WRITTEN)).replace("\\\n", " ")
    used = {
        (command, each)
        for command, rest in re.findall(r"\bdemur ([a-z][a-z-]*) ([^`\n]*)", text)
        if command in build.OPTIONS
        for each in re.findall(r"--[a-z-]+", rest)
    }
    declared = {
        (command, flag(field.alias or name))
        for command, options in build.OPTIONS.items()
        for name, field in options.model_fields.items()
    }
    assert used
    assert used - declared == set()


def test_every_name_that_was_ever_published_is_documented_or_in_the_changelog():
    text = "\n".join(map(read, PAGES))
    names = read(Path(__file__).with_name("published-names.txt")).splitlines()
    assert [name for name in names if not re.search(rf"{re.escape(name)}(?![\w-])", text)] == []


def test_the_manual_stays_short_enough_to_read():
    assert sum(len(read(page).split()) for page in WRITTEN) <= 18_000

"""Decides what a given model's outputs mean for this data."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from training.data.files import class_name
from training.errors import BackboneError
from training.text import read_text

_REMEDY = "Give the model's classes in its own order with --classes, or ask for --new-last-layer."


def match_classes(
    data: list[str], outputs: int, namings: Sequence[list[str]], given: list[str] | None
) -> list[str] | None:
    """The class of each output, or None when the model is plainly about other classes."""
    if given is not None:
        return _checked(read_classes(given), data, outputs)
    spellings = [_in_datas_spelling(names, data) for names in namings if len(names) == outputs]
    names = max(spellings, key=lambda names: len(set(names) & set(data)), default=[])
    unknown = [name for name in data if name not in names]
    if not unknown and 2 * len(data) > outputs:
        return names
    if len(data) == outputs and 2 * len(unknown) > len(data):
        return data  # An assumption, which the check of the accuracy then tests.
    nearly_as_many = abs(len(data) - outputs) <= max(1, outputs // 10)
    mostly_known = 2 * len(unknown) <= len(data) and 2 * len(data) > outputs
    if nearly_as_many or mostly_known:
        strangers = f" It does not know {unknown[:5]}." if names else f" They are {data[:12]}."
        raise BackboneError(
            f"The model, with {outputs} classes, looks meant for the data's {len(data)}, but they "
            f"do not match.{strangers} {_REMEDY}"
        )
    return None


def knows_all(names: list[str], data: list[str]) -> bool:
    return set(data) <= set(_in_datas_spelling(names, data))


def read_classes(given: list[str]) -> list[str]:
    """Names; or one list with commas; or a file with a name on each line, or a JSON list."""
    if len(given) == 1 and Path(given[0]).is_file():
        text = read_text(Path(given[0])).strip()
        given = _from_json(text, given[0]) if text.startswith(("[", "{")) else text.splitlines()
    elif len(given) == 1 and "," not in given[0]:
        raise BackboneError(f"--classes: there is no file {given[0]}, and one class is too few.")
    if len(given) == 1:
        given = given[0].split(",")
    return [name for name in map(class_name, given) if name]


def _from_json(text: str, source: str) -> list[str]:
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return list(map(str, content))
        if all(isinstance(index, int) for index in content.values()):  # As `class_to_idx`.
            return sorted(content, key=content.get)
        return [str(content[str(index)]) for index in range(len(content))]  # As `id2label`.
    except (ValueError, KeyError) as error:
        raise BackboneError(
            f"--classes: {source} is not a JSON list, or a map between names and 0, 1, …: {error}"
        ) from error


def _checked(names: list[str], data: list[str], outputs: int) -> list[str]:
    if len(names) != outputs:
        raise BackboneError(
            f"--classes names {len(names)} classes {names[:12]}, and the model has {outputs}."
        )
    if data == [str(index) for index in range(outputs)] and not set(data) & set(names):
        raise BackboneError(
            "--classes must use the data's own labels, and those are numbers. To name them, rename "
            "the folders, or add an array `classes` to a .npz."
        )
    names = _in_datas_spelling(names, data)
    if unknown := [name for name in data if name not in names]:
        raise BackboneError(f"The data has classes that --classes lacks: {unknown[:10]}.")
    return names


def _in_datas_spelling(names: list[str], data: list[str]) -> list[str]:
    """So the model's "tench, Tinca tinca" is the folder "Tench". Repeated names get an index."""
    by_key = {_key(name): name for name in data}
    spelled = [
        name
        if name in data
        else by_key.get(_key(name)) or by_key.get(_key(name.split(",")[0]), name)
        for name in names
    ]
    counts = Counter(spelled)
    return [
        f"{original} ({index})" if counts[name] > 1 else name
        for index, (name, original) in enumerate(zip(spelled, names, strict=True))
    ]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold())

"""Turns a pydantic model into flags or keywords, so that each setting is declared once."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from demur.errors import SettingError

Options = TypeVar("Options", bound=BaseModel)


class Positional:
    """In a field's `Annotated` type, makes it an argument with no flag."""


class Repeated:
    """In a list field's `Annotated` type, has the flag given once for each item."""


class Once(argparse.Action):
    """In a field's `Annotated` type, refuses a second flag, where the last would silently win."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.exit(2, f"{parser.prog}: {option} may be given only once.\n")
        setattr(namespace, self.dest, values)


def parse_flags(name: str, model: type[Options], argv: Sequence[str] | None) -> Options:
    parser = argparse.ArgumentParser(
        prog=name, description=model.__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    for field_name, field in model.model_fields.items():
        if field.exclude:
            continue
        if Positional in field.metadata:
            parser.add_argument(field_name, **_argument(field))
        else:
            option = flag(field.alias or field_name)
            parser.add_argument(option, required=field.is_required(), **_argument(field))
    words = sys.argv[1:] if argv is None else argv
    # Flags may stand between the paths. argparse cannot have both that and `--`.
    parse = parser.parse_args if "--" in words else parser.parse_intermixed_args
    try:
        return model(**vars(parse(words)))
    except ValidationError as error:
        problems = "; ".join(_describe(model, dict(problem)) for problem in error.errors())
        parser.exit(2, f"{name}: {problems}\n")


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _argument(field: FieldInfo) -> dict[str, Any]:
    silent = field.default is False or field.default in (PydanticUndefined, None, [])
    default = "" if silent else f" (default: {field.default})"
    argument: dict[str, Any] = {"help": f"{field.description}{default}".replace("%", "%%")}
    kinds = _kinds(field.annotation)
    if field.annotation is bool:
        argument["action"] = "store_true"
    if Once in field.metadata:
        argument["action"] = Once
    if Repeated in field.metadata or any(get_origin(kind) is dict for kind in kinds):
        argument["action"] = "append"
    elif any(get_origin(kind) is list for kind in kinds):
        argument["nargs"] = "*" if Positional in field.metadata and not field.is_required() else "+"
    if int not in kinds:  # Beside numbers, a word is one choice among many.
        for kind in kinds:
            if get_origin(kind) is Literal:
                argument["choices"] = get_args(kind)
    return argument


def _kinds(annotation: Any) -> list[Any]:
    """The types that a union offers, without their constraints."""
    offered = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in offered]


def _describe(model: type[BaseModel], problem: dict[str, Any]) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    field_name = problem["loc"][0]
    prefix = model.model_config.get("env_prefix")
    variable = f" (or {prefix}{field_name.upper()})" if prefix else ""
    return f"{flag(field_name)}{variable} cannot be {problem['input']!r}: {message}"


def from_keywords(model: type[Options], keywords: Mapping[str, object]) -> Options:
    try:
        return model(**keywords)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        subject = (
            f"`{problem['loc'][0]}` cannot be {problem['input']!r}: " if problem["loc"] else ""
        )
        raise SettingError(f"{subject}{message}.") from None

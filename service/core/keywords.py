"""Settings from a Python call, checked by the same declarations as the flags."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from service.core.errors import SettingError

Options = TypeVar("Options", bound=BaseModel)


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

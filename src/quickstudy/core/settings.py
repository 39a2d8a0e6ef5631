"""Settings by their flags' names, as a command, a file, a preset or a call gives them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def take_options(options: type[T], settings: Mapping[str, Any]) -> T:
    names = field_names(options)
    return options(**{name: value for name, value in settings.items() if name in names})


def field_names(options: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(options)]

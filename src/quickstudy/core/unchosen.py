"""Defaults that a run works out from its environment, as it starts.

Until then such an option holds an ordinary value, so that code may read it. That value is of a
class of its own, which tells it from the same value chosen by the user.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from quickstudy.core.types import Spec

T = TypeVar("T")


class Unchosen:
    rule: Callable[[Any, Spec], Any]  # given the algorithm
    help: str


class _Float(float, Unchosen): ...


class _Int(int, Unchosen): ...


class _Text(str, Unchosen): ...


class _Tuple(tuple[Any, ...], Unchosen): ...


def unchosen(value: T, rule: Callable[[Any, Spec], T], help: str) -> T:
    kinds: dict[type, Any] = {float: _Float, int: _Int, str: _Text, tuple: _Tuple}
    marked = kinds[type(value)](value)
    marked.rule, marked.help = rule, help
    return cast(T, marked)


def default_for(default: Any, algorithm: Any, spec: Spec) -> Any:
    return default.rule(algorithm, spec) if isinstance(default, Unchosen) else default


def worked_out(algorithm: T, spec: Spec, recorded: Mapping[str, Any] | None = None) -> T:
    """With a value for each unchosen option: the one that a run `recorded`, or else its rule's."""
    values = {
        name: (recorded or {}).get(name, default_for(value, algorithm, spec))
        for name in (field.name for field in dataclasses.fields(algorithm))  # type: ignore[arg-type]
        if isinstance(value := getattr(algorithm, name), Unchosen)
    }
    return dataclasses.replace(algorithm, **values) if values else algorithm  # type: ignore[type-var]

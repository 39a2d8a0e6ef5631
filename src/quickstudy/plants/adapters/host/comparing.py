"""Look at the numbers inside simulators, for the router of keys.

It compares those of simulators that were built in different ways, and finds the settings that one
uses where an argument is None, as in `config or DEFAULTS`.
"""

import dataclasses
import inspect
import random
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np

from quickstudy.core.tasks import task_id
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.keys.paths import Path, read

NUDGE = 1.0625

Numbers = dict[str, Any]  # by their keys


def seeded_entropy() -> AbstractContextManager[Any]:
    """Inside the block, a NumPy generator that is made without a seed takes one from `random`."""
    return mock.patch.object(np.random.bit_generator, "randbits", random.getrandbits, create=True)


def same(first: Any, second: Any) -> bool:
    return task_id(first) == task_id(second)


def differences(first: Callable[[], Numbers], second: Callable[[], Numbers]) -> list[str]:
    """The keys at which two builds differ by more than rounding, and each agrees with itself."""
    ours, again, theirs = first(), first(), second()
    steady = [key for key, x in ours.items() if key in theirs and same(x, again.get(key))]
    found = [key for key in steady if not _close(ours[key], theirs[key])]
    again = second() if found else {}
    return [key for key in found if same(theirs[key], again.get(key))]


def solutions(usual: Numbers, built_with: Callable[[float], Numbers], near: float) -> Iterator[Any]:
    """Guess an argument's default, from each number that depends on it linearly."""
    low, high = near * NUDGE, near * NUDGE**2
    first, second = built_with(low), built_with(high)
    for key, own in usual.items():
        start, end = first.get(key), second.get(key)
        if start is None or end is None or not all(np.isscalar(x) for x in (own, start, end)):
            continue
        if start == low:
            yield own
        elif start != end:
            yield float(f"{low + (own - start) * (high - low) / (end - start):.12g}")


def _close(first: Any, second: Any) -> bool:
    with suppress(ValueError):  # ragged, or of other shapes
        return bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))
    return same(first, second)


def kept_settings(core: Any, path: Path) -> Any:
    """The record in which the simulator keeps an argument that has this place inside it."""
    own = getattr(core, "__dict__", {})
    for value in (own.get(path[0]), own.get(f"_{path[0]}"), *own.values()):
        by_name = value is own.get(path[0]) or not (path[1:] and path[1].isdigit())
        if path[1:] and _is_record(value) and by_name and is_numeric(read(value, path[1:])):
            return value
    return None


def used_settings(build: Callable[[], None], path: Path) -> Any:
    """A record that the simulator does not keep: a local or a constant of a function it calls."""
    seen: list[Any] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if (
            event == "return"
            and path[0] in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        ):
            own = dict(frame.f_locals)
            constants = [getattr(type(own.get("self")), name, None) for name in code.co_names]
            others = [*own.values(), *constants, *map(frame.f_globals.get, code.co_names)]
            seen.extend([own.get(path[0]), *filter(_is_record, others)])

    usual = sys.getprofile()
    sys.setprofile(note)
    try:
        build()
    finally:
        sys.setprofile(usual if callable(usual) else None)
    return next((each for each in seen if is_numeric(read(each, path[1:]))), None)


def declared_settings(creator: Any, name: str) -> Any:
    """The argument's annotated class with its defaults, if it is a record's; or else a dict."""
    with suppress(Exception):  # an annotation that cannot be resolved, or a field with no default
        function = creator.__init__ if inspect.isclass(creator) else creator
        hint = typing.get_type_hints(function)[name]
        for kind in (hint, *typing.get_args(hint)):
            if _is_settings(kind):
                return kind()
    return {}


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping | Sequence | np.ndarray) or _is_settings(value)


def _is_settings(value: Any) -> bool:
    cls = value if isinstance(value, type) else type(value)
    is_namespace = cls.__name__.endswith("Namespace")
    return is_namespace or dataclasses.is_dataclass(cls) or hasattr(cls, "model_fields")

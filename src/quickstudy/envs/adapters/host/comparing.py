"""Compare the numbers in simulators that were built in different ways, leaving their noise out."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any
from unittest import mock

import numpy as np

from quickstudy.core.tasks import task_id

NUDGE = 1.0625

Numbers = dict[str, Any]  # by their keys


def seeded_entropy() -> AbstractContextManager[Any]:
    """For a while, a generator that NumPy makes without a seed takes one from Python's own."""
    return mock.patch.object(np.random.bit_generator, "randbits", random.getrandbits, create=True)


def same(first: Any, second: Any) -> bool:
    return task_id(first) == task_id(second)


def differences(first: Callable[[], Numbers], second: Callable[[], Numbers]) -> list[str]:
    """The places where they differ by more than rounding, and where each agrees with itself."""
    ours, again, theirs = first(), first(), second()
    steady = [key for key, x in ours.items() if key in theirs and same(x, again.get(key))]
    found = [key for key in steady if not _close(ours[key], theirs[key])]
    again = second() if found else {}
    return [key for key in found if same(theirs[key], again.get(key))]


def solutions(usual: Numbers, built_with: Callable[[float], Numbers], near: float) -> Iterator[Any]:
    """For each number that follows a value along a line, the value that makes it the usual one."""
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

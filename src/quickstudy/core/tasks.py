"""Tasks are data: these name one by its value."""

import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from quickstudy.core.courses import at_start
from quickstudy.core.types import Task

_LONGEST_DESCRIPTION = 300


def task_id(task: Any) -> int:
    """A 64-bit id that equal tasks share, in any process."""
    digest = hashlib.blake2b(repr(_canonical(task, 0)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _canonical(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return int(float(value)) if float(value).is_integer() else float(value)
    if depth > 12:  # a user's object may refer to itself
        return type(value).__name__
    if isinstance(value, Mapping):
        return sorted((str(key), _canonical(item, depth + 1)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_canonical(item, depth + 1) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size > 16 and array.dtype.kind in "biuf":
            return array.shape, hashlib.blake2b(array.astype(np.float64).tobytes()).hexdigest()
        return _canonical(array.tolist(), depth + 1)
    if isinstance(value, set | frozenset):
        return sorted(repr(_canonical(item, depth + 1)) for item in value)
    # An object is its attributes, slots included. Its repr may leave some out.
    state = None if callable(value) else object.__getstate__(value)
    return repr(value) if state is None else (type(value).__name__, _canonical(state, depth + 1))


def describe_task(task: Task) -> str:
    if not task:
        return "the default task"
    with np.printoptions(threshold=12):
        text = " ".join(
            ", ".join(f"{key}={value}" for key, value in at_start(task).items()).split()
        )
    if len(text) > _LONGEST_DESCRIPTION:
        text = text[:_LONGEST_DESCRIPTION] + "..."
    return f"task {text}"

"""Read and write the place that a key names, such as `gains[1]` or `model.body(arm).mass`."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Mapping, MutableMapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from quickstudy.core.tasks import task_id

MISSING: Any = object()

Path = tuple[str, ...]

_PART = re.compile(r"(\([^)]*\))|\[([^\]]*)\]|([^.\[(]+)")
_INDEX = re.compile(r"(-?\d+|:)(\s*,\s*(-?\d+|:))*")


@lru_cache(maxsize=1024)
def parse_path(key: str) -> Path:
    """An element of a MuJoCo model keeps its parentheses."""
    parts = (call or index.strip("'\" ") or name for call, index, name in _PART.findall(key))
    return tuple(parts) or (key,)


def is_mujoco_model(value: Any) -> bool:
    return type(value).__name__ == "MjModel" and type(value).__module__.startswith("mujoco.")


def read(owner: Any, path: Path) -> Any:
    """The value there, or MISSING."""
    return along(owner, path)[-1]


def along(owner: Any, path: Path) -> list[Any]:
    """The owner, and what each part of the path leads to."""
    found = [owner]
    for part in path:
        found.append(_child(found[-1], part))
    return found


def put(owner: Any, path: Path, value: Any, *, copying: bool = False, adding: bool = False) -> Any:
    """`owner` with the value in its place. It is a copy if it is immutable, or with `copying`.

    With `adding`, a dict gains the entries that it lacks.
    """
    if not path:
        return _fitted(owner, value)
    child = _child(owner, path[0])
    if child is MISSING and not (adding and isinstance(owner, Mapping)):
        raise LookupError(f"there is no {path[0]!r} in {type(owner).__name__}")
    absent = adding and path[1:] and (child is MISSING or child is None)
    new = put({} if absent else child, path[1:], value, copying=copying, adding=adding)
    if new is child:
        return owner
    if copying or is_immutable(owner):
        return _replaced(owner, path[0], new)
    return _assigned(owner, path[0], new)


def private_copy(value: Any) -> Any:
    """An environment may edit what it is given, and other instances are given the same."""
    try:
        return copy.deepcopy(value)
    except TypeError:  # a lock or a handle, which is meant to be shared
        return value


def is_immutable(value: Any) -> bool:
    """Or else validated when it is made, as a pydantic model is."""
    frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    return frozen or read_only or isinstance(value, tuple) or hasattr(value, "model_fields_set")


def _child(owner: Any, part: str) -> Any:
    # A path from a run's file must not be able to walk into the interpreter, or to call anything.
    if owner is MISSING or part.startswith("__"):
        return MISSING
    try:
        if part.startswith("("):
            name = part[1:-1].strip("'\" ")
            is_lookup = is_mujoco_model(getattr(owner, "__self__", None)) and not (
                owner.__name__.startswith(("_", "from_", "bind"))
            )
            return owner(int(name) if name.isdigit() else name) if is_lookup else MISSING
        if isinstance(owner, Mapping):
            return owner.get(_entry(owner, part), MISSING)
        if _INDEX.fullmatch(part):
            return owner[_index(part)] if isinstance(owner, list | tuple | np.ndarray) else MISSING
        return getattr(owner, part, MISSING)
    except Exception:  # a property may need a state that is not there yet
        return MISSING


def _entry(owner: Mapping[Any, Any], part: str) -> Any:
    return int(part) if part not in owner and part.isdigit() else part


def _index(part: str) -> Any:
    axes = tuple(slice(None) if axis.strip() == ":" else int(axis) for axis in part.split(","))
    return axes if len(axes) > 1 else axes[0]


def _fitted(current: Any, value: Any) -> Any:
    """`current` itself if nothing changes. An array keeps its shape, so one number can fill it."""
    if isinstance(current, np.ndarray) and current.ndim:
        floats = current.dtype.kind == "f"
        value = np.array(np.broadcast_to(value, current.shape), current.dtype if floats else None)
    unchanged = current is not MISSING and task_id(current) == task_id(value)
    return current if unchanged else private_copy(value)


def _assigned(owner: Any, part: str, value: Any) -> Any:
    if isinstance(owner, MutableMapping):
        owner[_entry(owner, part)] = value
    elif not _INDEX.fullmatch(part):
        setattr(owner, part, value)
    else:
        if isinstance(owner, np.ndarray) and owner.dtype.kind != "f" and np.any(value % 1):
            owner = owner.astype(float)  # np.array([1, 2]) would cut 1.5 to 1
        owner[_index(part)] = value
    return owner


def _replaced(owner: Any, part: str, value: Any) -> Any:
    """A copy. A record is made anew, so that it works out again what it derives from its fields."""
    if isinstance(owner, Mapping):
        entries = copy.copy(owner) if isinstance(owner, dict) else dict(owner)
        return _assigned(entries, part, value)
    if hasattr(owner, "_replace"):
        return owner._replace(**{owner._fields[int(part)] if part.isdigit() else part: value})
    if isinstance(owner, Sequence):
        return type(owner)(_assigned(list(owner), part, value))  # type: ignore[call-arg]
    if hasattr(owner, "model_fields_set"):
        fields = {name: getattr(owner, name) for name in owner.model_fields_set} | {part: value}
        aliases = {name: field.alias for name, field in type(owner).model_fields.items()}
        return owner.model_validate({aliases.get(name) or name: x for name, x in fields.items()})
    if part in (arguments := _own_arguments(owner)):
        return type(owner)(**{**arguments, part: value})
    duplicate = copy.copy(owner)
    if dataclasses.is_dataclass(owner):
        object.__setattr__(duplicate, part, value)
        return duplicate
    return _assigned(duplicate, part, value)


def _own_arguments(record: Any) -> dict[str, Any]:
    """What its constructor takes, if it keeps all of that under the same names."""
    try:
        arguments = {
            name: getattr(record, name) for name in inspect.signature(type(record)).parameters
        }
        # A constructor that converts what it is given would convert it again.
        twin = type(record)(**arguments)
        alike = all(task_id(getattr(twin, name)) == task_id(x) for name, x in arguments.items())
    except Exception:
        return {}
    return arguments if alike else {}

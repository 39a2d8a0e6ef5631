"""Find the place that a key names, such as `gains[1]` or `model.body(arm).mass`."""

import re
from collections.abc import Mapping, MutableMapping
from functools import lru_cache
from typing import Any

import numpy as np

MISSING: Any = object()

Path = tuple[str, ...]

_PART = re.compile(r"(\([^)]*\))|\[([^\]]*)\]|([^.\[(]+)")
_INDEX = re.compile(r"(-?\d+|:)(\s*,\s*(-?\d+|:))*")


@lru_cache(maxsize=1024)
def parse_path(key: str) -> Path:
    """`model.body(arm).pos[2]` gives ("model", "body", "(arm)", "pos", "2")."""
    parts = (call or index.strip("'\" ") or name for call, index, name in _PART.findall(key))
    return tuple(parts) or (key,)


def is_mujoco_model(value: Any) -> bool:
    return type(value).__name__ == "MjModel" and type(value).__module__.startswith("mujoco.")


def read(owner: Any, path: Path) -> Any:
    """The value at the path, or MISSING."""
    return along(owner, path)[-1]


def along(owner: Any, path: Path) -> list[Any]:
    """The chain of objects along the path, from the owner to the value."""
    found = [owner]
    for part in path:
        found.append(_child(found[-1], part))
    return found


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
            return owner.get(_dict_key(owner, part), MISSING)
        if _INDEX.fullmatch(part):
            return owner[_index(part)] if isinstance(owner, list | tuple | np.ndarray) else MISSING
        return getattr(owner, part, MISSING)
    except Exception:  # a property may need a state that is not there yet
        return MISSING


def _dict_key(owner: Mapping[Any, Any], part: str) -> Any:
    return int(part) if part not in owner and part.isdigit() else part


def _index(part: str) -> Any:
    axes = tuple(slice(None) if axis.strip() == ":" else int(axis) for axis in part.split(","))
    return axes if len(axes) > 1 else axes[0]


def assigned(owner: Any, part: str, value: Any) -> Any:
    """Set an entry or an attribute, and return the owner, or a float copy of an integer array."""
    if isinstance(owner, MutableMapping):
        owner[_dict_key(owner, part)] = value
    elif not _INDEX.fullmatch(part):
        setattr(owner, part, value)
    else:
        if isinstance(owner, np.ndarray) and owner.dtype.kind != "f" and np.any(value % 1):
            owner = owner.astype(float)  # np.array([1, 2]) would cut 1.5 to 1
        owner[_index(part)] = value
    return owner

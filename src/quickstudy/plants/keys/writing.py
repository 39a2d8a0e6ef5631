"""Put a value in the place that a key names."""

import copy
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from quickstudy.core.tasks import task_id
from quickstudy.plants.keys.constants import recomputed
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.keys.paths import MISSING, Path, assigned, read
from quickstudy.plants.keys.records import changed_attributes, derives_from, has_cache


class Loans:
    """One instance's values for classes, modules and shared objects, in place only within `with`.

    Copying a shared object would not do, since the simulator may also reach it by a global name.
    """

    def __init__(self) -> None:
        self.others: dict[tuple[int, str], tuple[Any, Any]] = {}  # (owner, value now swapped out)
        self._constants: dict[Any, dict[str, Any]] = defaultdict(
            dict
        )  # the keys of each class or module
        self._depth = 0

    def clear(self) -> None:
        self.others.clear()
        self._constants.clear()

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()

    def lend(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute, and those derived from it, until the enclosing `with` ends."""
        cls: Any = type(owner)
        if isinstance(owner, type | ModuleType):
            self._constants[owner][name] = value
            found = [(*place, x) for place, x in recomputed(owner, self._constants[owner]).items()]
        elif isinstance(owner, Mapping) or not derives_from(cls, name):
            found = [(owner, name, value)]
        else:
            own = changed_attributes(owner, name, value, as_argument=False).items()
            found = [(owner, key, x) for key, x in own if key == name or is_numeric(x)]
        for target, key, new in found:
            self.others.setdefault((id(target), key), (target, _current(target, key)))
            assigned(target, key, new)

    def _swap(self) -> None:
        if self.others:
            now = {place: (x, _current(x, place[1])) for place, (x, _) in self.others.items()}
            for (_, name), (target, value) in self.others.items():
                assigned(target, name, value)
            self.others = now


def put(
    owner: Any,
    path: Path,
    value: Any,
    *,
    loans: Loans | None = None,
    shared: bool = False,
    as_argument: bool = False,
) -> Any:
    """Write the value at the path, and return the owner, or its copy if it is immutable.

    With `loans`, nothing changes for good: a `shared` object is lent the value, and any other is
    copied. With `as_argument`, a dict gains missing entries, and a record may convert the value.
    """
    if not path:
        return _fitted(owner, value)
    child = read(owner, path[:1])
    if child is MISSING and not (as_argument and isinstance(owner, Mapping)):
        raise LookupError(f"there is no {path[0]!r} in {type(owner).__name__}")
    absent = as_argument and path[1:] and (child is MISSING or child is None)
    cls: Any = type(owner)
    is_body = isinstance(owner, type | ModuleType)
    # An owner that derives values from the child must be given a new child, to derive them again.
    lend_inside = shared and not (is_body or derives_from(cls, path[0]))
    inner = {} if absent else child
    new = put(inner, path[1:], value, loans=loans, shared=lend_inside, as_argument=as_argument)
    # A record that converts its arguments must be rebuilt even if it holds this very number.
    if new is child and not (as_argument and is_numeric(new) and _is_record(owner)):
        return owner
    if loans is not None and (is_body or (shared and _can_be_lent(owner))):
        loans.lend(owner, path[0], new)
        return owner
    if loans is not None or is_immutable(owner):
        return _replaced(owner, path[0], new, as_argument)
    return assigned(owner, path[0], new)


def private_copy(value: Any) -> Any:
    """A deep copy where possible, since an instance may edit a value that others get too."""
    if isinstance(value, dict) and type(value) is not dict:
        return _mapping_like(value, {key: private_copy(item) for key, item in value.items()})
    try:
        return copy.deepcopy(value)
    except (TypeError, KeyError):  # a handle, which is meant to be shared; an odd __getattr__
        return value


def is_immutable(value: Any) -> bool:
    """Pydantic models count as immutable, since only their constructor validates."""
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    return frozen or read_only or isinstance(value, tuple) or hasattr(type(value), "model_fields")


def _can_be_lent(value: Any) -> bool:
    """An object with a cache cannot, since the cache would keep results of the lent value."""
    return not (is_immutable(value) or isinstance(value, Sequence | np.ndarray) or has_cache(value))


def _is_record(value: Any) -> bool:
    return not isinstance(value, Mapping | Sequence | np.ndarray | type | ModuleType)


def _current(owner: Any, name: str) -> Any:
    return read(owner, (name,)) if isinstance(owner, Mapping) else getattr(owner, name, None)


def _fitted(current: Any, value: Any) -> Any:
    """The value, broadcast if `current` is an array. `current` itself if the two are equal."""
    if isinstance(current, np.ndarray) and current.ndim:
        floats = current.dtype.kind == "f"
        value = np.array(np.broadcast_to(value, current.shape), current.dtype if floats else None)
    unchanged = current is not MISSING and task_id(current) == task_id(value)
    return current if unchanged else private_copy(value)


def _mapping_like(original: Any, entries: dict[Any, Any]) -> Any:
    """A mapping of the same type. Its constructor is used, since entries may be attributes too."""
    if isinstance(original, defaultdict):
        return defaultdict(original.default_factory, entries)
    for make in (lambda: type(original)(entries), lambda: type(original)(**entries)):
        try:
            if (made := make()).keys() == entries.keys():
                return made
        except (TypeError, ValueError):
            continue
    return entries


def _replaced(owner: Any, part: str, value: Any, as_argument: bool) -> Any:
    """A copy of the owner with a new part. In a record, the derived fields follow."""
    if isinstance(owner, Mapping):
        return _mapping_like(owner, assigned(dict(owner), part, value))
    if isinstance(owner, np.ndarray):
        return assigned(owner.copy(), part, value)
    if fields := getattr(type(owner), "_fields", None):
        name = fields[int(part)] if part.isdigit() else part
        return owner._replace(**changed_attributes(owner, name, value, as_argument))
    if isinstance(owner, Sequence):
        return type(owner)(assigned(list(owner), part, value))  # type: ignore[call-arg]
    duplicate, assign = copy.copy(owner), object.__setattr__ if is_immutable(owner) else setattr
    for name, new in changed_attributes(owner, part, value, as_argument).items():
        assign(duplicate, name, new)
    return duplicate

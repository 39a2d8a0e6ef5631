"""Find the numbers inside a simulator, each with the key that names it."""

import dataclasses
import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from quickstudy.core.errors import suggestion
from quickstudy.plants.keys.paths import MISSING, is_mujoco_model, read
from quickstudy.plants.wrappers import seed_generators

_DEEPEST, _MOST_PLACES, _MOST_ITEMS = 6, 5000, 64
_MOST_LISTED, _MOST_NAMED, _MOST_SHOWN_ENTRIES = 60, 40, 8
_GYMNASIUM_ATTRIBUTES = {
    "metadata",
    "spec",
    "np_random",
    "np_random_seed",
    "reward_range",
    "unwrapped",
}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger)
# What is listed of a MuJoCo model: each kind of element, its count, and its commonly varied field.
_MODEL_FIELDS = (
    ("body", "nbody", ".mass"),
    ("geom", "ngeom", ".friction[0]"),
    ("joint", "njnt", ".damping[0]"),
    ("actuator", "nu", ".gear[0]"),
)


def is_numeric(value: Any) -> bool:
    """Whether it is a number, or an array or a list of numbers. Booleans do not count."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_numeric, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf" and value.size > 0
    return isinstance(value, Real) and not isinstance(value, bool)


def numbers_in(root: Any, *, private: bool = False) -> dict[str, Any]:
    """Copies of the numbers, by key, shallowest first.

    `private` adds private attributes and closures, and leaves out class constants.
    """
    found = ((key, x) for key, x in _places(root, private) if is_numeric(x))
    return {key: x.copy() if isinstance(x, np.ndarray | list) else x for key, x in found}


def seed_inner_generators(root: Any, seed: int) -> None:
    """Seed the generators that its parts keep, which `reset(seed=...)` does not reach."""
    seed_generators((value for _, value in _places(root, private=True)), seed)


def _places(root: Any, private: bool) -> Iterator[tuple[str, Any]]:
    queue, visited = deque([("", root, 0)]), {id(root): root}
    for _ in range(_MOST_PLACES):
        if not queue:
            break
        prefix, owner, depth = queue.popleft()
        for suffix, value in _members(owner, private):
            yield (key := (prefix + suffix).removeprefix(".")), value
            if depth < _DEEPEST and id(value) not in visited and not is_numeric(value):
                visited[id(value)] = value
                queue.append((key, value, depth + 1))


def _members(owner: Any, private: bool) -> Iterator[tuple[str, Any]]:
    is_space = hasattr(type(owner), "sample") and hasattr(type(owner), "contains")
    if private and isinstance(owner, types.FunctionType | functools.partial):
        yield from ((f".<{number}>", x) for number, x in enumerate(_captured(owner)))
    if is_space or isinstance(owner, _OPAQUE):
        return
    if is_mujoco_model(owner):
        yield from _model_members(owner)
    elif isinstance(owner, Mapping):
        for key, value in islice(owner.items(), 4 * _MOST_ITEMS):
            if isinstance(key, str | int):
                yield f".{key}" if str(key).isidentifier() else f"[{key}]", value
    elif isinstance(owner, list | tuple) and not hasattr(owner, "_fields"):
        yield from ((f"[{index}]", item) for index, item in enumerate(owner[:_MOST_ITEMS]))
    else:
        for name in _attribute_names(owner, private):
            public = name.lstrip("_")
            backs_property = isinstance(getattr(type(owner), public, None), property)
            shown = public if backs_property and not private else name
            wanted = public not in _GYMNASIUM_ATTRIBUTES and (private or not shown.startswith("_"))
            if wanted and (value := read(owner, (name,))) is not MISSING:
                yield f".{shown}", value


def _captured(function: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values())
        return
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _attribute_names(owner: Any, private: bool) -> list[str]:
    names = [*getattr(owner, "__dict__", ()), *getattr(type(owner), "_fields", ())]
    if dataclasses.is_dataclass(owner):
        names += [field.name for field in dataclasses.fields(owner)]
    for cls in type(owner).__mro__:
        for name, value in vars(cls).items():
            is_slot = isinstance(value, types.MemberDescriptorType) and "__slots__" in vars(cls)
            is_constant = (
                is_numeric(value) or type(value) is dict or dataclasses.is_dataclass(value)
            )
            if is_slot or (is_constant and not private):
                names.append(name)
    return [name for name in dict.fromkeys(names) if isinstance(name, str)]


def _model_members(model: Any) -> Iterator[tuple[str, Any]]:
    for kind, count, field in _MODEL_FIELDS:
        for number in range(kind == "body", min(getattr(model, count), _MOST_ITEMS)):
            element = getattr(model, kind)(number)
            value = getattr(element, field.strip(".[0]")).flat[0]
            yield f".{kind}({element.name or number}){field}", float(value)
    yield ".opt.gravity[2]", float(model.opt.gravity[2])


def nearest(names: Collection[str], wrong: str, count: int) -> list[str]:
    """The names that share the most letter pairs with a wrong one. difflib is slow on thousands."""

    def pairs(name: str) -> set[str]:
        return {name[i : i + 2].lower() for i in range(len(name))}

    wanted = pairs(wrong)
    return sorted(names, key=lambda name: -len(wanted & pairs(name)))[:count]


def right_names(wrong: str, names: Collection[str], what: str) -> str:
    """The sentences that follow a wrong name. A large model has thousands, so near ones lead."""
    shown = list(names)
    if (more := len(names) - _MOST_NAMED) > 0:
        shown = [*nearest(names, wrong, _MOST_NAMED), f"and {more:,} more"]
    return f"{suggestion(wrong, names)} Its {what} are: {', '.join(shown) or 'none'}."


def listed(parameters: Mapping[str, Any], near: str = "") -> str:
    """`key=value` lines to end a message with. Of many, those most like `near`, or the first."""
    kept = set(nearest(parameters, near, _MOST_LISTED))
    names = [name for name in parameters if name in kept]
    lines = [f"  {name}={_brief(parameters[name])}" for name in names]
    if (more := len(parameters) - len(lines)) > 0:
        lines.append(f"  and {more} more, which `quickstudy check --json` lists")
    return "\n".join([" Its numbers are:", *lines]) if lines else ""


def _brief(value: Any) -> str:
    if np.ndim(value := np.asarray(value, object)) == 0:
        return f"{value.item():.6g}"
    if value.size > _MOST_SHOWN_ENTRIES:
        return f"... (shape {value.shape})"
    return f"[{','.join(map(_brief, value))}]"

"""What else changes in a finished object, such as a dataclass of settings, with one attribute.

The arguments that it was made with are gone. So we find some that make its twin, and then make
the twin again with the new value.
"""

import copy
import dis
import inspect
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.tasks import task_id
from quickstudy.plants.keys.constants import dependents, derived_constants
from quickstudy.plants.keys.holding import Held, can_be_watched, patched
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.keys.paths import MISSING, read

Values = dict[str, Any]


class _Twin(NamedTuple):
    record: Any
    given: Values  # to its constructor
    held: Values  # while that ran
    overruled: dict[str, list[int]]  # what the constructor would have made of those


def changed_attributes(record: Any, name: str, value: Any, as_argument: bool) -> Values:
    """With `as_argument`, the value is the constructor's to convert, if it takes one so named."""
    cls: Any = type(record)
    try:
        before = _twin_of(record) if can_be_watched(cls) else None
    except Exception:  # it needs an argument that it does not keep
        before = None
    if before is None:
        if derives_from(cls, name):
            raise _out_of_reach(cls, name)
        return {name: value}

    held = {key: x for key, x in before.held.items() if key != name}
    after = _made(cls, before.given | {name: value}, held) if name in _parameters(cls) else None
    if after is None or not (as_argument or _same(read(after.record, (name,)), value)):
        after = _made(cls, before.given, held | {name: value})
    if any(before.overruled[key] != after.overruled[key] for key in held):
        raise _out_of_reach(cls, name)
    cached = [key for key in _state(record) if isinstance(getattr(cls, key, 0), cached_property)]
    new = _state(after.record) | {key: getattr(after.record, key) for key in cached}
    changes = {key: x for key, x in new.items() if not _same(x, read(before.record, (key,)))}
    return {name: new.get(name, value)} | changes


@lru_cache(maxsize=256)
def derives_from(cls: type, name: str) -> bool:
    """Whether its body, its constructor or a method that this calls does more than store it."""
    methods = ["__init__"]
    for method in methods:
        found = (vars(each).get(method) for each in cls.__mro__)
        for function in filter(inspect.isfunction, (getattr(x, "fget", x) for x in found)):
            code = inspect.unwrap(function).__code__
            loads = [each for each in dis.get_instructions(code) if "LOAD" in each.opname]
            attributes = {x.argval for x in loads if x.opname.endswith(("ATTR", "METHOD"))}
            variables = [x.argrepr.split(", ") for x in loads if "FAST" in x.opname]
            if name in (*attributes, *code.co_cellvars) or sum(name in x for x in variables) > 1:
                return True
            methods += attributes.difference(methods)
    return bool(dependents(cls, name))


def has_cache(owner: Any) -> bool:
    """Whether it has a `cached_property`, or a method with `lru_cache`."""
    members = (each for cls in type(owner).__mro__ for each in vars(cls).values())
    kinds = {type(each.fget if isinstance(each, property) else each) for each in members}
    return any(issubclass(x, cached_property) or hasattr(x, "cache_info") for x in kinds)


def _twin_of(record: Any) -> _Twin:
    """With the fewest arguments, so that a default which is worked out is worked out again."""
    cls: Any = type(record)
    parameters = _parameters(cls)
    required = {name: getattr(record, name) for name, needed in parameters.items() if needed}
    own = {name: x for name in parameters if (x := read(record, (name,))) is not MISSING}
    own |= {name: x for name, x in _state(record).items() if is_numeric(x)}
    own = {k: x for k, x in own.items() if not isinstance(getattr(cls, k, 0), cached_property)}

    def lacks(twin: _Twin, name: str) -> bool:
        found = read(twin.record, (name,))
        return found is not MISSING and not _same(found, own[name])

    twin = _made(cls, required, {})
    for name, value in own.items():
        if lacks(twin, name) and name in parameters:
            with suppress(Exception):  # converted once, it may be out of range
                other = _made(cls, twin.given | {name: value}, twin.held)
                twin = twin if lacks(other, name) else other
        if lacks(twin, name):
            twin = _made(cls, twin.given, twin.held | {name: value})
    for name in [name for name in twin.given if name not in required]:
        with suppress(Exception):
            other = _made(cls, {k: x for k, x in twin.given.items() if k != name}, twin.held)
            twin = twin if any(lacks(other, each) for each in own) else other
    return twin


def _made(cls: Any, given: Values, held: Values) -> _Twin:
    constants, overruled = derived_constants(cls, given | held), defaultdict(list)
    arguments = {k: x for k, x in constants.items() if k in _parameters(cls)} | given
    imposed = {k: x for k, x in constants.items() if k not in arguments} | held
    arguments = {k: copy.copy(x) if is_numeric(x) else x for k, x in arguments.items()}

    def impose(name: str, own: Any) -> Any:
        overruled[name].append(task_id(own))
        return copy.copy(imposed[name]) if is_numeric(own) else imposed[name]

    with ExitStack() as stack:
        for name in imposed:
            stand_in = Held(cls, name, lambda each: type(each) is cls, partial(impose, name))
            stack.enter_context(patched(cls, name, stand_in))
        if hasattr(cls, "model_fields"):
            aliases = {name: field.alias or name for name, field in cls.model_fields.items()}
            record = cls.model_validate({aliases[name]: x for name, x in arguments.items()})
        else:
            record = cls(**arguments)
        for name in imposed:  # which stores those that only the class has
            read(record, (name,))
    return _Twin(record, given, held, overruled)


@lru_cache(maxsize=64)
def _parameters(cls: Any) -> dict[str, bool]:
    """Of its constructor, and whether each is required."""
    if hasattr(cls, "model_fields"):
        return {name: field.is_required() for name, field in cls.model_fields.items()}
    found = inspect.signature(cls).parameters.values()
    named = (p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p.default is p.empty for p in named}


def _state(record: Any) -> Values:
    if isinstance(record, tuple):
        return dict(record._asdict())  # type: ignore[attr-defined]
    state: Any = object.__getstate__(record)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {k: x for k, x in {**(attributes or {}), **slots}.items() if k != "__dict__"}


def _same(first: Any, second: Any) -> bool:
    return task_id(first) == task_id(second)


def _out_of_reach(cls: type, name: str) -> InputError:
    return InputError(
        f"{cls.__name__} works other values out from its {name}, and cannot be made again from "
        f"what it keeps. Write a function that builds the simulator from {name}, and name that."
    )

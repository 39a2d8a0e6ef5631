"""Make the derived fields of a finished record, such as a dataclass of settings, follow a key.

The record's constructor arguments are gone. So we search for arguments that build a replica of it,
build the replica again with the new value, and see which fields differ.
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
from quickstudy.plants.keys.overrides import Override, is_patchable, patched
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.keys.paths import MISSING, read

Values = dict[str, Any]


class _Replica(NamedTuple):
    record: Any
    arguments: Values
    overrides: Values  # the attributes that no argument could reproduce
    displaced: dict[str, list[int]]  # ids of the values that the constructor computed for them


def changed_attributes(record: Any, name: str, value: Any, as_argument: bool) -> Values:
    """The attribute `name` with its new value, and the others that change with it.

    With `as_argument`, the value is the constructor's argument of that name, which it may convert.
    """
    cls: Any = type(record)
    try:
        before = _replicate(record) if is_patchable(cls) else None
    except Exception:  # the constructor needs an argument that the record does not store
        before = None
    if before is None:
        if derives_from(cls, name):
            raise _cannot_rebuild(cls, name)
        return {name: value}

    overrides = {key: x for key, x in before.overrides.items() if key != name}
    after = None
    if name in _parameters(cls):
        after = _build(cls, before.arguments | {name: value}, overrides)
    if after is None or not (as_argument or _same(read(after.record, (name,)), value)):
        after = _build(cls, before.arguments, overrides | {name: value})
    if any(before.displaced[key] != after.displaced[key] for key in overrides):
        raise _cannot_rebuild(cls, name)  # an override would hide a value that depends on the key
    cached = [key for key in _state(record) if isinstance(getattr(cls, key, 0), cached_property)]
    new = _state(after.record) | {key: getattr(after.record, key) for key in cached}
    changes = {key: x for key, x in new.items() if not _same(x, read(before.record, (key,)))}
    return {name: new.get(name, value)} | changes


@lru_cache(maxsize=256)
def derives_from(cls: type, name: str) -> bool:
    """Whether the class's body, its constructor or a method that this calls reads the attribute."""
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
    """Whether the object has a `cached_property`, or a method with `lru_cache`."""
    members = (each for cls in type(owner).__mro__ for each in vars(cls).values())
    kinds = {type(each.fget if isinstance(each, property) else each) for each in members}
    return any(issubclass(x, cached_property) or hasattr(x, "cache_info") for x in kinds)


def _replicate(record: Any) -> _Replica:
    """Use the fewest arguments, so that a default which the constructor derives is derived anew."""
    cls: Any = type(record)
    parameters = _parameters(cls)
    required = {name: getattr(record, name) for name, needed in parameters.items() if needed}
    own = {name: x for name in parameters if (x := read(record, (name,))) is not MISSING}
    own |= {name: x for name, x in _state(record).items() if is_numeric(x)}
    own = {k: x for k, x in own.items() if not isinstance(getattr(cls, k, 0), cached_property)}

    def is_wrong(replica: _Replica, name: str) -> bool:
        found = read(replica.record, (name,))
        return found is not MISSING and not _same(found, own[name])

    best = _build(cls, required, {})
    for name, value in own.items():
        if is_wrong(best, name) and name in parameters:
            with suppress(Exception):  # a value that was already converted may be out of range
                other = _build(cls, best.arguments | {name: value}, best.overrides)
                best = best if is_wrong(other, name) else other
        if is_wrong(best, name):
            best = _build(cls, best.arguments, best.overrides | {name: value})
    # An argument that was needed early may follow from a later one.
    for name in [name for name in best.arguments if name not in required]:
        with suppress(Exception):
            fewer = {key: x for key, x in best.arguments.items() if key != name}
            other = _build(cls, fewer, best.overrides)
            best = best if any(is_wrong(other, each) for each in own) else other
    return best


def _build(cls: Any, given: Values, overrides: Values) -> _Replica:
    constants, displaced = derived_constants(cls, given | overrides), defaultdict(list)
    arguments = {k: x for k, x in constants.items() if k in _parameters(cls)} | given
    imposed = {k: x for k, x in constants.items() if k not in arguments} | overrides
    arguments = {k: copy.copy(x) if is_numeric(x) else x for k, x in arguments.items()}

    def substitute(name: str, own: Any) -> Any:
        displaced[name].append(task_id(own))
        return copy.copy(imposed[name]) if is_numeric(own) else imposed[name]

    with ExitStack() as stack:
        for name in imposed:
            override = Override(cls, name, lambda x: type(x) is cls, partial(substitute, name))
            stack.enter_context(patched(cls, name, override))
        if hasattr(cls, "model_fields"):  # pydantic
            aliases = {name: field.alias or name for name, field in cls.model_fields.items()}
            record = cls.model_validate({aliases[name]: x for name, x in arguments.items()})
        else:
            record = cls(**arguments)
        for name in imposed:  # reading a class constant stores its override on the record
            read(record, (name,))
    return _Replica(record, given, overrides, displaced)


@lru_cache(maxsize=64)
def _parameters(cls: Any) -> dict[str, bool]:
    """The constructor's named parameters, and whether each is required."""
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


def _cannot_rebuild(cls: type, name: str) -> InputError:
    return InputError(
        f"{cls.__name__} works other values out from its {name}, and cannot be made again from "
        f"what it keeps. Write a function that builds the simulator from {name}, and name that."
    )

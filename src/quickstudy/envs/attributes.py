"""Reach into an environment: through its wrappers, and along a dotted path."""

import random
import re
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

import numpy as np

MISSING: Any = object()


def layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, outermost first."""
    yield env
    # Other environments keep an `env` too, such as an engine inside them, without being wrappers.
    classes = type(env).__mro__
    is_wrapper = any(
        c.__name__.lower().endswith("wrapper") or "__getattr__" in vars(c) for c in classes
    )
    for name in ("env", "aec_env") if is_wrapper else ():
        if (inner := getattr(env, "__dict__", {}).get(name)) is not None:
            yield from layers(inner)


def unwrapped(env: Any) -> Any:
    return list(layers(env))[-1]


def find_in_layers(env: Any, *names: str) -> Any:
    """The outermost attribute with one of these names that is not None."""
    found = (getattr(layer, name, None) for layer in layers(env) for name in names)
    return next((value for value in found if value is not None), None)


def seed_own_generators(env: Any, seed: int) -> None:
    """Seed the generators that it keeps as attributes, besides Gymnasium's own.

    One that the constructor seeds would otherwise give every instance the same numbers.
    """
    for layer in layers(env):
        for number, (name, value) in enumerate(getattr(layer, "__dict__", {}).items()):
            if isinstance(value, np.random.Generator) and name != "_np_random":
                value.bit_generator.state = type(value.bit_generator)([seed, number]).state
            elif isinstance(value, np.random.RandomState | random.Random):
                value.seed((seed + 1 + number) % 2**32)


def read_path(env: Any, path: str) -> Any:
    """The value at `model.opt.gravity[2]` or `config.mass`, or MISSING."""
    value = unwrapped(env)
    for part in _parts(path):
        value = _child(value, part)
    return value


def nested_path(env: Any, name: str) -> str | None:
    """Such as `config.mass` for `mass`, if one of the environment's attributes holds that name."""
    paths = (f"{owner}.{name}" for owner in getattr(unwrapped(env), "__dict__", ()))
    return next((path for path in paths if isinstance(read_path(env, path), Real)), None)


def write_path(env: Any, path: str, value: Any) -> None:
    *parents, last = _parts(path)
    owner = unwrapped(env)
    for part in parents:
        owner = _child(owner, part)
    current = _child(owner, last)
    if isinstance(current, np.ndarray) and current.ndim:
        # The new value keeps the shape, so that one number can set a whole array.
        floats = current.dtype.kind == "f"
        value = np.array(np.broadcast_to(value, current.shape), current.dtype if floats else None)
    if isinstance(owner, MutableMapping):
        owner[last] = value
    elif last.isdigit():
        owner[int(last)] = value
    else:
        setattr(owner, last, value)


def _parts(path: str) -> list[str]:
    return re.split(r"[.\[]", path.replace("]", ""))


def _child(owner: Any, part: str) -> Any:
    # A path from a run's file must not be able to walk into the interpreter.
    if owner is MISSING or part.startswith("__"):
        return MISSING
    if isinstance(owner, Mapping):
        return owner.get(part, MISSING)
    if part.isdigit():
        indexable = isinstance(owner, list | np.ndarray) and int(part) < len(owner)
        return owner[int(part)] if indexable else MISSING
    return getattr(owner, part, MISSING)

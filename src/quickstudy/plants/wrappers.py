"""Reach into a user's environment, through its wrappers, and seed the generators that it keeps."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from quickstudy.core.teams import Timing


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


def timing_of(env: Any) -> Timing | None:
    """When its agents act. None for an environment of one agent with Gymnasium's interface."""
    if hasattr(type(env), "_decides_at_events"):
        return "events"
    if not callable(getattr(type(env), "observation_space", None)):
        return None
    return "turns" if hasattr(env, "last") else "together"


def seed_generators(values: Iterable[Any], seed: int) -> None:
    """Give each generator among these values its own stream."""
    for number, value in enumerate(values):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)([seed, number]).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed((seed + 1 + number) % 2**32)


def seed_own_generators(env: Any, seed: int) -> None:
    """Seed the generators that it keeps as attributes, besides Gymnasium's own.

    One that the constructor seeds would otherwise give every instance the same numbers.
    """
    for layer in layers(env):
        own = {**getattr(layer, "__dict__", {})}
        if isinstance(own.get("_np_random"), np.random.Generator):
            own["_np_random"] = None
        seed_generators(own.values(), seed)

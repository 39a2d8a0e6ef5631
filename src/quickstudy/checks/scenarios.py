"""Held-out conditions are not held-out scenarios. Find what is the same in every episode."""

import dataclasses
from collections.abc import Callable

import numpy as np

from quickstudy.core.errors import listed
from quickstudy.core.types import Traits
from quickstudy.envs.adapters.host.probes import Row, Trial, alike

ONE_START = (
    "The seed changes nothing: the same actions always give the same episode, so the proof covers "
    "one start."
)
_SEEDS, _SLOW_SEEDS, _MOST_NAMED = 6, 3, 5


def repeated_parts(traits: Traits, episode: Callable[[Trial], list[Row]], is_slow: bool) -> Traits:
    """Add whether the start is always the same, and which columns always take the same course."""
    usual = episode(Trial(0))
    # These episodes are longer than those that found one start, and randomness may come late.
    one_start = traits.one_start and alike(usual, episode(Trial(1)))
    first = np.array([row.obs for row in usual])
    same_start, is_scheduled = True, np.ptp(first, axis=0) > 0
    for seed in range(1, _SLOW_SEEDS if is_slow else _SEEDS):
        if same_start or is_scheduled.any():
            rows = episode(Trial(seed, actions=seed - 1))[: len(first)]
            other, shared = np.array([row.obs for row in rows]), first[: len(rows)]
            same_start &= np.array_equal(shared[0], other[0])
            is_scheduled &= (shared == other).all(axis=0) & (np.ptp(shared, axis=0) > 0)
    scheduled = tuple(np.flatnonzero(is_scheduled).tolist())
    return dataclasses.replace(
        traits, one_start=one_start, same_start=same_start, scheduled=scheduled
    )


def scenario_warning(traits: Traits) -> str | None:
    columns = [f"obs[{column}]" for column in traits.scheduled[:_MOST_NAMED]]
    found = [ONE_START] if traits.one_start else []
    found += ["Every episode has the same start."] * (traits.same_start and not traits.one_start)
    if columns:
        found.append(f"Every episode has the same schedule of {listed(columns, 'and')}.")
    if not found:
        return None
    return " ".join(found) + (
        " A controller can learn that by heart, and still pass on held-out conditions. To vary it, "
        "draw it from self.np_random in reset."
    )

"""Held-out conditions are not held-out scenarios. Find what is the same in every episode."""

from itertools import islice

import numpy as np

from quickstudy.core.errors import listed
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.types import Task, Traits
from quickstudy.envs.adapters.host import probes
from quickstudy.envs.adapters.host.base import BlueprintFamily

ONE_START = (
    "The seed changes nothing: the same actions always give the same episode, so the proof covers "
    "one start."
)
_SEEDS, _MOST_NAMED = 6, 5


def repeated_parts(
    family: BlueprintFamily, task: Task, steps: int, pulse: probes.Pulse
) -> tuple[bool, tuple[int, ...]]:
    """Whether the start is always the same, and the columns that always take the same course."""
    with probes.open_instance(family, task, pulse) as instance:

        def seen(seed: int, steps: int) -> np.ndarray:
            with seeded_globals(seed):
                rows = probes.episode(
                    family, instance, task, probes.Trial(seed, seed), steps, pulse
                )
                return np.array([row.obs for row in islice(rows, steps + 1)])

        first = seen(0, 1)
        same_start = all(np.array_equal(first[0], seen(n, 0)[0]) for n in range(1, _SEEDS))
        if not (first[-1] == seen(1, 1)[-1]).any():
            return same_start, ()
        first = seen(0, steps)
        is_scheduled = np.ptp(first, axis=0) > 0
        for seed in range(1, _SEEDS):
            if is_scheduled.any():
                other = seen(seed, steps)[: len(first)]
                shared = first[: len(other)]
                is_scheduled &= (shared == other).all(axis=0) & (np.ptp(shared, axis=0) > 0)
    return same_start, tuple(np.flatnonzero(is_scheduled).tolist())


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

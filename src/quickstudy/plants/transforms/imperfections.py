"""The noise, bias, delay and lag that a recipe asks for, checked against a family's spaces."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.options import flag
from quickstudy.core.spaces import ActionSpace, Box, Space, flat_parts, mask_span, without_mask
from quickstudy.core.tasks import LATER, Task
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.recipe import IMPERFECTIONS, Recipe, values_of

NOISE, DELAY, LAG, BIAS = IMPERFECTIONS  # a task's keys, where they are drawn


class Levels(NamedTuple):
    noise: Any
    delay: Any
    lag: Any  # for each entry of the flat action
    bias: Any


@dataclass(frozen=True)
class Imperfections:
    columns: tuple[int, ...]  # of the flat observation, that get noise and bias
    set_points: int  # the last so many of those are no sensors, and get only what a list gives them
    fixed: Levels  # for a task that does not have its own
    longest_delay: int
    lagging: tuple[bool, ...]  # the entries of the action that can lag. Empty without a lag.
    idle: tuple[float, ...]  # the policy's action that the plant gets until the first arrives

    @classmethod
    def of(cls, recipe: Recipe, family: Family) -> "Imperfections":
        observation, action = family.spaces
        given = {name: getattr(recipe, name) or 0 for name in IMPERFECTIONS}
        columns = measured_columns(observation) if given[NOISE] or given[BIAS] else ()
        sensors = len(columns) - len(family.set_points)
        for name in (x for x in (NOISE, BIAS) if given[x]):
            if not columns:
                raise InputError(f"{family.name} has no real-valued observation for {flag(name)}.")
            if wrong := {np.size(x) for x in values_of(given[name])} - {1, sensors, len(columns)}:
                raise InputError(
                    f"{flag(name)} has {min(wrong)} numbers. Give one, or one for each of "
                    f"{family.name}'s {sensors} real-valued observations."
                )
        if given[DELAY] and flag_span(observation, action):
            raise InputError(
                f"{family.name} masks its actions, and a late one may no longer be allowed. Drop "
                "--action-delay."
            )
        if not any(lagging := lagging_entries(action) if given[LAG] else ()) and given[LAG]:
            raise InputError(f"--action-lag is for real-valued actions, and these are {action}.")
        counts = [1] * action.size if isinstance(action, Box) else action.counts
        longest, idle = round(max(values_of(given[DELAY]))), tuple((n - 1) // 2 for n in counts)
        fixed = Levels(*(0 if isinstance(x, Distribution) else x for x in given.values()))
        return cls(columns, len(family.set_points), fixed, longest, lagging, idle)

    def of_task(self, task: Task) -> Levels:
        noise, delay, lag, bias = map(task.get, IMPERFECTIONS, self.fixed)
        return Levels(
            self._by_column(noise), delay, lag * np.array(self.lagging), self._by_column(bias)
        )

    def _by_column(self, level: Any) -> Any:
        if not (self.set_points and self.columns) or np.size(level) == len(self.columns):
            return level
        sensors = np.broadcast_to(level, len(self.columns) - self.set_points)
        return np.append(sensors, np.zeros(self.set_points))


def mean_biases(family: Family) -> tuple[float, ...]:
    """For each column of a plain family's flat observation, or nothing without --sensor-bias."""
    if not (given := family.recipe.sensor_bias):
        return ()
    real = Imperfections.of(family.recipe, family)
    biases = np.zeros(without_mask(family.spaces[0]).size)
    ends = np.broadcast_arrays(
        biases[list(real.columns)], *(real.of_task({BIAS: x}).bias for x in values_of(given))
    )
    biases[list(real.columns)] = np.mean(ends[1:], axis=0)
    return tuple(biases.tolist())


def lagging_entries(space: ActionSpace) -> tuple[bool, ...]:
    return tuple((~space.is_whole).tolist()) if isinstance(space, Box) else ()


def measured_columns(space: Space) -> tuple[int, ...]:
    """The real-valued columns of the flat observation: not pixels, flags or an action mask."""
    parts = flat_parts(space)
    is_real = np.repeat(
        [isinstance(x, Box) and not x.is_image for x in parts], [x.size for x in parts]
    )
    is_real[slice(*(mask_span(space) or (0, 0)))] = False
    return tuple(np.flatnonzero(is_real).tolist())


def for_simulator(task: Task, recipe: Recipe) -> dict[str, Any]:
    """Without the keys that are ours. A simulator may have a key of such a name itself."""
    ours = [LATER, *(k for k in IMPERFECTIONS if isinstance(getattr(recipe, k), Distribution))]
    return {key: value for key, value in task.items() if key not in ours}

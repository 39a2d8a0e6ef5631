"""The noise and the delay that a recipe asks for, checked against a family's spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import Box, Space, flat_parts, mask_span
from quickstudy.core.tasks import LATER, Task
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.recipe import Recipe, values_of

NOISE, DELAY = "sensor_noise", "action_delay"  # a task's keys, where they are drawn


@dataclass(frozen=True)
class Imperfections:
    columns: tuple[int, ...]  # of the flat observation, that get noise
    noise: Any  # this and the delay hold for a task that does not have its own
    delay: int
    longest_delay: int
    idle: tuple[float, ...]  # the policy's action that the plant gets until the first arrives

    @classmethod
    def of(cls, recipe: Recipe, family: Family) -> "Imperfections":
        observation, action = family.spaces
        noise, delay = recipe.sensor_noise or 0, recipe.action_delay or 0
        columns = measured_columns(observation) if noise else ()
        if noise and not columns:
            raise InputError(f"{family.name} has no real-valued observation for --sensor-noise.")
        if wrong := {np.size(x) for x in values_of(noise)} - {1, len(columns)}:
            raise InputError(
                f"--sensor-noise has {min(wrong)} numbers. Give one, or one for each of "
                f"{family.name}'s {len(columns)} real-valued observations."
            )
        if delay and flag_span(observation, action):
            raise InputError(
                f"{family.name} masks its actions, and a late one may no longer be allowed. Drop "
                "--action-delay."
            )
        counts = [1] * action.size if isinstance(action, Box) else action.counts
        longest, idle = round(max(values_of(delay))), tuple((n - 1) // 2 for n in counts)
        noise, delay = (0 if isinstance(x, Distribution) else x for x in (noise, delay))
        return cls(columns, noise, delay, longest, idle)

    def of_task(self, task: Task) -> tuple[Any, Any]:
        """The task's noise and delay."""
        return task.get(NOISE, self.noise), task.get(DELAY, self.delay)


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
    ours = [LATER, *(k for k in (NOISE, DELAY) if isinstance(getattr(recipe, k), Distribution))]
    return {key: value for key, value in task.items() if key not in ours}

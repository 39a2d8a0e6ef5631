"""A real plant's imperfections, around one live environment."""

from collections import deque
from typing import Any

import numpy as np

from quickstudy.core.courses import changes_at, conditions_at
from quickstudy.core.family import Family
from quickstudy.core.spaces import unflattened
from quickstudy.core.types import Task
from quickstudy.envs.real_plant.imperfections import Imperfections, for_simulator


class RealInstance:
    def __init__(self, family: Family, imperfections: Imperfections, task: Task) -> None:
        self._recipe, (self._observation, action) = family.recipe, family.spaces
        self._imperfections, self._columns = imperfections, list(imperfections.columns)
        self._idle = action.legal(np.array([imperfections.idle], action.policy_action[1]))[0]
        self._stream = np.random.default_rng(0)
        self._task = self.conditions = task  # the second are those of the next step
        self._inner: Any = family.open(for_simulator(task, self._recipe))
        self.step: Any = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def assign(self, task: Task) -> None:
        self._change(self._task)  # an environment that is kept must be as it was built
        self._inner.assign(for_simulator(task, self._recipe))
        self._task = self.conditions = task

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._stream = np.random.default_rng([seed, 1])  # apart from the simulator's own
        self._change(self._task)
        self._noise, delay = self._imperfections.of_task(self._task)
        self._steps, self._on_their_way = 0, deque(self._idle.copy() for _ in range(delay))
        return self._sensed(self._inner.reset(seed))

    def _step(self, action: Any) -> tuple[Any, ...]:
        self._on_their_way.append(action)
        obs, *rest = self._inner.step(self._on_their_way.popleft())
        sensed, self._steps = self._sensed(obs), self._steps + 1
        if changes_at(self._task, self._steps):
            self._change(conditions_at(self._task, self._steps))
        return sensed, *rest

    def _change(self, conditions: Task) -> None:
        if conditions is not self.conditions:
            self._inner.change(for_simulator(conditions, self._recipe))
            self.conditions = conditions

    def _sensed(self, obs: Any) -> Any:
        if not self._columns:
            return obs
        flat = self._observation.flatten(obs).copy()
        flat[self._columns] += self._stream.standard_normal(len(self._columns)) * self._noise
        return unflattened(self._observation, flat)

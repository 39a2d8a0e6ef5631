"""A real plant's imperfections, around compiled dynamics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.protocols import Dynamics
from quickstudy.core.tasks import LATER, Task, at_start
from quickstudy.core.types import Spec
from quickstudy.plants.transforms.imperfections import Imperfections


class RealState(NamedTuple):
    inner: Any
    steps: Array
    sent: Array  # the latest actions, the newest first


@dataclass(frozen=True)
class RealDynamics:
    inner: Dynamics
    imperfections: Imperfections
    own_keys: tuple[str, ...]
    spec: Spec

    def reset(self, task: Task, key: Array) -> tuple[RealState, Array]:
        inner, obs = self.inner.reset(self._for_simulator(at_start(task)), key)
        idle: np.ndarray = np.array(self.imperfections.idle, self.spec.action.policy_action[1])
        sent = jnp.tile(idle, (self.imperfections.longest_delay + 1, 1))
        return RealState(inner, jnp.zeros((), jnp.int32), sent), self._sensed(obs, task, key)

    def step(self, task: Task, state: RealState, action: Array, key: Array) -> Any:
        sent = jnp.roll(state.sent, 1, axis=0).at[0].set(action.astype(state.sent.dtype).ravel())
        now, delay = self.conditions(task, state), self.imperfections.of_task(task)[1]
        inner, obs, *rest = self.inner.step(self._for_simulator(now), state.inner, sent[delay], key)
        return RealState(inner, state.steps + 1, sent), self._sensed(obs, task, key), *rest

    def conditions(self, task: Task, state: RealState) -> Task:
        """`conditions_at`, for traced values."""
        if LATER not in task:
            return task
        course, now = task[LATER], at_start(task)
        leg, along = jnp.divmod(state.steps, course["steps"])
        for key, values in course["values"].items():
            now[key], end = values[leg % len(values)], values[(leg + 1) % len(values)]
            if jnp.issubdtype(values.dtype, jnp.floating):
                now[key] += (end - now[key]) * (course["glides"] * along / course["steps"])
        return now

    def _for_simulator(self, task: Task) -> Task:
        return {key: value for key, value in task.items() if key not in self.own_keys}

    def _sensed(self, obs: Array, task: Task, key: Array) -> Array:
        if not (columns := self.imperfections.columns):
            return obs
        draws = jax.random.normal(jax.random.fold_in(key, 0x5E), (len(columns),))
        return obs.at[np.array(columns)].add(
            draws * jnp.asarray(self.imperfections.of_task(task)[0])
        )

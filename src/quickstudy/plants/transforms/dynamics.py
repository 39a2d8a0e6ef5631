"""Apply a family's `Rules` to compiled dynamics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.episodes import success_flag
from quickstudy.core.protocols import Dynamics
from quickstudy.core.tasks import LATER, Task, at_start
from quickstudy.core.types import TRUE_OBSERVATION, Spec
from quickstudy.plants.transforms.rules import Rules, charged, lagged, queued, sensed, shown


class _State(NamedTuple):
    """Checkpoints depend on this order. A field that no rule needs is None."""

    inner: Any
    left: Any = None  # steps of the episode
    worst: Any = None  # reward
    steps: Any = None
    sent: Any = None  # the queue of actions
    lagging: Any = None  # the state of the actuator's lag


@dataclass(frozen=True)
class TransformedDynamics:
    inner: Dynamics
    rules: Rules
    spec: Spec
    worst_reward: float

    def reset(self, task: Task, key: Array) -> tuple[_State, Array]:
        inner, obs = self.inner.reset(self.rules.for_simulator(task), key)
        state = _State(inner)
        if self.rules.charges:
            horizon = self.inner.spec.horizon
            state = state._replace(left=np.int32(horizon), worst=np.float32(self.worst_reward))
        if real := self.rules.imperfections:
            sent = [real.idle] * (real.longest_delay + 1)
            dtype = self.spec.action.policy_action[1]
            state = state._replace(steps=np.int32(0), sent=jnp.array(sent, dtype))
            if real.lagging:
                draws = jax.random.uniform(jax.random.fold_in(key, 0x1A), (len(real.lagging),))
                state = state._replace(lagging=2 * draws - 1)
        return state, self._observed(obs, task, state, key)

    def step(self, task: Task, state: _State, action: Array, key: Array) -> Any:
        now = self.rules.for_simulator(_conditions_at(task, state.steps))
        if real := self.rules.imperfections:
            state = state._replace(steps=state.steps + 1, sent=queued(state.sent, action, jnp))
            action = state.sent[(levels := real.of_task(task)).delay]
            if real.lagging:
                action, lagging = lagged(state.lagging, action, levels.lag, jnp)
                state = state._replace(lagging=lagging.astype(np.float32))
        inner, obs, reward, terminated, info = self.inner.step(now, state.inner, action, key)
        if self.rules.charges:
            succeeds = jnp.asarray(False if (flag := success_flag(info)) is None else flag, bool)
            reward, left = jnp.asarray(reward, np.float32).reshape(()), state.left - 1
            reward, worst = charged(reward, terminated & ~succeeds, left, state.worst, jnp)
            state = state._replace(left=left, worst=worst)
        info = {**info, TRUE_OBSERVATION: obs} if real and real.columns else info
        obs = self._observed(obs, task, state, key)
        return state._replace(inner=inner), obs, reward, terminated, info

    def _observed(self, obs: Array, task: Task, state: _State, key: Array) -> Array:
        if (real := self.rules.imperfections) and real.columns:
            draws = jax.random.normal(jax.random.fold_in(key, 0x5E), (len(real.columns),))
            levels = real.of_task(task)
            errors = draws * jnp.asarray(levels.noise) + jnp.asarray(levels.bias)
            obs = sensed(obs, np.array(real.columns), errors)
        if (fields := self.rules.fields) is None:
            return obs
        return jnp.concatenate([obs, shown(fields, _conditions_at(task, state.steps), jnp)])


def _conditions_at(task: Task, step: Array) -> Task:
    """`core.tasks.conditions_at`, for traced values."""
    if LATER not in task:
        return task
    course, now = task[LATER], at_start(task)
    leg, along = jnp.divmod(step, course["steps"])
    for key, values in course["values"].items():
        now[key], end = values[leg % len(values)], values[(leg + 1) % len(values)]
        if jnp.issubdtype(values.dtype, jnp.floating):
            now[key] += (end - now[key]) * (course["glides"] * along / course["steps"])
    return now

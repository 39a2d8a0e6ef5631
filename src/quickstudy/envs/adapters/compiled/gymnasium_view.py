"""A compiled environment behind Gymnasium's interface, for other libraries."""

from typing import Any

import gymnasium
import jax
import numpy as np

from quickstudy.core.types import Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv
from quickstudy.envs.names import builtin_class


class GymnasiumView(gymnasium.Env[Any, Any]):
    """The task holds across resets. Until one is set it is a fixed one, the same everywhere."""

    def __init__(self, env: CompiledEnv, task: Task | None = None) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = env.horizon
        self.task = env.sample_task(np.random.default_rng(0)) if task is None else task
        self._env = env
        self._reset = jax.jit(lambda task, seed: env.reset(task, jax.random.key(seed)))
        self._step = jax.jit(
            lambda task, state, action, seed: env.step(task, state, action, jax.random.key(seed))
        )
        self._state: Any = None
        self._steps = 0

    def sample_tasks(self, count: int) -> list[Task]:
        return [self._env.sample_task(self.np_random) for _ in range(count)]

    def set_task(self, task: Task) -> None:
        self.task = {key: np.asarray(value) for key, value in task.items()}

    reset_task = set_task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, obs = self._reset(self.task, self._seed())
        self._steps = 0
        return self._on_host(obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, obs, reward, terminated, info = self._step(
            self.task, self._state, np.asarray(action), self._seed()
        )
        self._steps += 1
        truncated = self._steps >= self.max_episode_steps and not terminated
        return self._on_host(obs), float(reward), bool(terminated), truncated, jax.device_get(info)

    def _seed(self) -> np.uint32:
        return self.np_random.integers(2**32, dtype=np.uint32)

    def _on_host(self, obs: Any) -> Any:
        if isinstance(self.observation_space, gymnasium.spaces.Discrete):
            return np.int64(obs)
        return jax.tree.map(np.array, obs)


def make_builtin(family: str, task: Task | None = None, **arguments: Any) -> GymnasiumView:
    return GymnasiumView(builtin_class(family)(**arguments), task)

"""2D navigation (Finn et al. 2017): a point must reach a goal that it cannot see."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.errors import InputError
from quickstudy.core.types import Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv

_TOLERANCE = 0.01


class Navigation(CompiledEnv):
    """With `actions="scale"` a policy's [-1, 1] covers the speed range, as in the paper. With
    "clip" its output is the velocity itself, as in pytorch-maml-rl."""

    horizon = 100
    speed = 0.1

    def __init__(self, actions: Literal["scale", "clip"] = "scale") -> None:
        if actions not in ("scale", "clip"):
            raise InputError(f"navigation's actions must be scale or clip, not {actions!r}.")
        bound = self.speed if actions == "scale" else np.inf
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-bound, bound, (2,), np.float32)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": rng.uniform(-0.5, 0.5, size=2)}

    def reset(self, task: Task, key: Array) -> tuple[Array, Array]:
        position = jnp.zeros(2, jnp.float32)
        return position, position

    def step(
        self, task: Task, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        position = state + jnp.clip(action, -self.speed, self.speed)
        offset = position - task["goal"]
        arrived = jnp.all(jnp.abs(offset) < _TOLERANCE)
        return position, position, -jnp.linalg.norm(offset), arrived, {}

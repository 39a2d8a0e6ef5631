"""Multi-armed bandits (Duan et al. 2016). Each episode is one pull."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.errors import InputError
from quickstudy.core.types import Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv

_MOST_ARMS = 10_000


class Bandit(CompiledEnv):
    """Arm means are uniform in [0, 1]. A Gaussian reward has a standard deviation of 1."""

    horizon = 1

    def __init__(
        self, arms: int = 5, rewards: Literal["bernoulli", "gaussian"] = "bernoulli"
    ) -> None:
        if type(arms) is not int or not 2 <= arms <= _MOST_ARMS:
            raise InputError(f"arms must be a whole number from 2 to {_MOST_ARMS}, not {arms!r}.")
        if rewards not in ("bernoulli", "gaussian"):
            raise InputError(f"bandit's rewards must be bernoulli or gaussian, not {rewards!r}.")
        self.arms, self.rewards = arms, rewards
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        self.action_space = spaces.Discrete(arms)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"means": rng.uniform(size=self.arms)}

    def reset(self, task: Task, key: Array) -> tuple[None, Array]:
        return None, jnp.zeros(1)

    def step(
        self, task: Task, state: None, action: Array, key: Array
    ) -> tuple[None, Array, Array, Array, dict[str, Any]]:
        mean = task["means"][action]
        if self.rewards == "bernoulli":
            reward = jax.random.bernoulli(key, mean).astype(mean.dtype)
        else:
            reward = mean + jax.random.normal(key)
        return None, jnp.zeros(1), reward, jnp.array(True), {}

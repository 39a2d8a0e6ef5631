"""Random tabular MDPs (Duan et al. 2016)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.errors import InputError
from quickstudy.core.types import Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv

_LARGEST = 100


class Tabular(CompiledEnv):
    """Transitions come from a flat Dirichlet and mean rewards from N(1, 1). It starts in 0."""

    horizon = 10

    def __init__(self, states: int = 10, actions: int = 5) -> None:
        for name, count in (("states", states), ("actions", actions)):
            if type(count) is not int or not 2 <= count <= _LARGEST:
                raise InputError(
                    f"{name} must be a whole number from 2 to {_LARGEST}, not {count!r}."
                )
        self.states, self.actions = states, actions
        self.observation_space = spaces.Discrete(states)
        self.action_space = spaces.Discrete(actions)

    def sample_task(self, rng: np.random.Generator) -> Task:
        pairs = (self.states, self.actions)
        return {
            "transitions": rng.dirichlet(np.ones(self.states), size=pairs),
            "mean_rewards": rng.normal(1, 1, size=pairs),
        }

    def reset(self, task: Task, key: Array) -> tuple[Array, Array]:
        start = jnp.zeros((), jnp.int32)
        return start, start

    def step(
        self, task: Task, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        move_key, reward_key = jax.random.split(key)
        reward = task["mean_rewards"][state, action] + jax.random.normal(reward_key)
        successor = jax.random.choice(move_key, self.states, p=task["transitions"][state, action])
        successor = successor.astype(jnp.int32)
        return successor, successor, reward, jnp.array(False), {}

"""Bit flipping (Andrychowicz et al. 2017): a reward too sparse to find without hindsight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.options import checked_value
from quickstudy.core.types import Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv

Bits = dict[str, Array]


class BitFlip(CompiledEnv):
    """Action i flips bit i. A step costs 1 unless it makes the bits equal the goal."""

    def __init__(self, bits: int = 15) -> None:
        self.horizon = checked_value("bit-flip's bits", bits, int, at_least=1, at_most=1000)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({k: spaces.MultiBinary(self.horizon) for k in keys})
        self.action_space = spaces.Discrete(self.horizon)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {}

    def reset(self, task: Task, key: Array) -> tuple[Bits, Bits]:
        # Without the barrier XLA copies the generator into each use, and compiles far longer.
        drawn = jax.lax.optimization_barrier(jax.random.bits(key, (2, self.horizon)))
        bits, goal = (drawn >> 31).astype(jnp.int8)
        goal = goal.at[0].set(goal[0] ^ (bits == goal).all())  # so that it is never met already
        state = _observation(bits, goal)
        return state, state

    def step(
        self, task: Task, state: Bits, action: Array, key: Array
    ) -> tuple[Bits, Bits, Array, Array, dict[str, Any]]:
        bits = state["observation"] ^ (jnp.arange(self.horizon) == action)
        goal = state["desired_goal"]
        state, met = _observation(bits, goal), self.compute_terminated(bits, goal, {})
        return state, state, self.compute_reward(bits, goal, {}), met, {"is_success": met}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)


def _observation(bits: Array, goal: Array) -> Bits:
    return {"observation": bits, "achieved_goal": bits, "desired_goal": goal}

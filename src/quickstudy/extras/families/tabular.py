"""Small discrete problems: random MDPs, bandits, and bits to flip."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.options import checked_value
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.compiled import CompiledEnv

_MOST_STATES, _MOST_ARMS = 100, 10_000

Bits = dict[str, Array]
Rewards = Literal["bernoulli", "gaussian"]


class Tabular(CompiledEnv):
    """Random MDPs (Duan et al. 2016) that start in state 0. Transitions come from a flat
    Dirichlet, and mean rewards from N(1, 1)."""

    horizon = 10

    def __init__(self, states: int = 10, actions: int = 5) -> None:
        self.states, self.actions = (
            checked_value(f"tabular's {name}", count, int, at_least=2, at_most=_MOST_STATES)
            for name, count in (("states", states), ("actions", actions))
        )
        self.observation_space = spaces.Discrete(self.states)
        self.action_space = spaces.Discrete(self.actions)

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


class Bandit(CompiledEnv):
    """Multi-armed bandits (Duan et al. 2016), with one pull in an episode. Arm means are uniform
    in [0, 1], and a Gaussian reward has a standard deviation of 1."""

    horizon = 1

    def __init__(self, arms: int = 5, rewards: Rewards = "bernoulli") -> None:
        self.arms = checked_value("bandit's arms", arms, int, at_least=2, at_most=_MOST_ARMS)
        self.rewards = checked_value("bandit's rewards", rewards, Rewards)
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        self.action_space = spaces.Discrete(self.arms)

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


class BitFlip(CompiledEnv):
    """Bit flipping (Andrychowicz et al. 2017), whose reward is too sparse without hindsight.
    Action i flips bit i. A step costs 1 unless it makes the bits equal the goal."""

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
        goal = goal.at[0].set(goal[0] ^ (bits == goal).all())  # the goal never equals the start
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

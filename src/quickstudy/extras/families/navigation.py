"""Reach a hidden goal in the plane: MAML's 2D navigation and TESP's point mass."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.options import checked_value
from quickstudy.core.tasks import Task
from quickstudy.core.types import Split
from quickstudy.plants.adapters.compiled import CompiledEnv

Ring = tuple[float, float]

_TOLERANCE = 0.01
_GOALS_PER_SET = 100
_CANDIDATES = 200_000
# The training and test goals fill the near ring, so validation goals must fit between them.
_VALIDATION_SPACING = 0.01


class Navigation(CompiledEnv):
    """A point must reach a goal that it cannot see (Finn et al. 2017).

    With `actions="scale"` a policy's [-1, 1] covers the speed range, as in the paper. With "clip"
    its output is the velocity itself, as in pytorch-maml-rl.
    """

    horizon = 100
    speed = 0.1

    def __init__(self, actions: Literal["scale", "clip"] = "scale") -> None:
        checked_value("navigation's actions", actions, Literal["scale", "clip"])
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


@cache
def goal_sets(near: Ring, far: Ring, spacing: float) -> Mapping[Split, Sequence[Task]]:
    """TESP's fixed sets of 2D goals: three from a near ring, and `ood` from a far one."""
    # NumPy promises that this generator's stream never changes, and so neither do the sets.
    candidates = iter(np.random.RandomState(0).uniform(-far[1], far[1], (_CANDIDATES, 2)))
    plan: dict[Split, tuple[Ring, float]] = {
        "train": (near, spacing),
        "test": (near, spacing),
        "ood": (far, spacing),
        "validation": (near, _VALIDATION_SPACING),
    }
    goals = np.empty((0, 2))
    for (inner, outer), gap in plan.values():
        wanted = len(goals) + _GOALS_PER_SET
        while len(goals) < wanted:
            goal = next(candidates)
            if inner < np.hypot(*goal) < outer and (np.hypot(*(goals - goal).T) > gap).all():
                goals = np.vstack([goals, goal])
    goals.flags.writeable = False
    sets = zip(plan, np.split(goals, len(plan)), strict=True)
    return {split: tuple({"goal": goal} for goal in own) for split, own in sets}


class PointGoal(Navigation):
    """TESP's point mass (Lan et al. 2019), whose goals come from fixed sets."""

    speed = 0.05

    def __init__(self) -> None:
        super().__init__(actions="scale")

    def sample_task(self, rng: np.random.Generator) -> Task:
        goals = self.task_sets()["train"]
        return goals[int(rng.integers(len(goals)))]

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        return goal_sets(near=(0.2, 0.7), far=(0.7, 1.0), spacing=0.01)

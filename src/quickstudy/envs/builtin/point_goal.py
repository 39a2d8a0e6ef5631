"""TESP's point mass (Lan et al. 2019): a hidden goal, from fixed sets of goals."""

from collections.abc import Mapping, Sequence

import numpy as np

from quickstudy.core.types import Split, Task
from quickstudy.envs.builtin.goal_sets import goal_sets
from quickstudy.envs.builtin.navigation import Navigation


class PointGoal(Navigation):
    speed = 0.05

    def __init__(self) -> None:
        super().__init__(actions="scale")

    def sample_task(self, rng: np.random.Generator) -> Task:
        goals = self.task_sets()["train"]
        return goals[int(rng.integers(len(goals)))]

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        return goal_sets(near=(0.2, 0.7), far=(0.7, 1.0), spacing=0.01)

"""TESP's point mass (Lan et al. 2019): a hidden goal, from fixed sets of goals."""

from collections.abc import Mapping, Sequence

import numpy as np

from quickstudy.core.types import Split, Task
from quickstudy.envs.navigation import Navigation

_SPACING = 0.01
_GOALS_PER_SET = 100
_NEAR, _FAR = (0.2, 0.7), (0.7, 1.0)
_RINGS: dict[Split, tuple[float, float]] = {
    "train": _NEAR,
    "test": _NEAR,
    "ood": _FAR,
    "validation": _NEAR,
}


class PointGoal(Navigation):
    """Each split has 100 goals, and no two of all 400 are within 0.01 of each other."""

    speed = 0.05

    def __init__(self) -> None:
        super().__init__(actions="scale")

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": _GOALS["train"][rng.integers(_GOALS_PER_SET)].copy()}

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        return {split: [{"goal": goal.copy()} for goal in goals] for split, goals in _GOALS.items()}


def _draw_goals() -> dict[Split, np.ndarray]:
    # NumPy promises that this generator's stream never changes, and so neither do the sets.
    candidates = iter(np.random.RandomState(0).uniform(-1, 1, (10_000, 2)))
    goals = np.empty((0, 2))
    for inner, outer in _RINGS.values():
        wanted = len(goals) + _GOALS_PER_SET
        while len(goals) < wanted:
            goal = next(candidates)
            if inner < np.hypot(*goal) < outer and (np.hypot(*(goals - goal).T) > _SPACING).all():
                goals = np.vstack([goals, goal])
    return dict(zip(_RINGS, np.split(goals, len(_RINGS)), strict=True))


_GOALS = _draw_goals()

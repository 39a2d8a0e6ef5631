"""TESP's fixed sets of 2D goals: three from a near ring, and `ood` from a far one."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from quickstudy.core.types import Split, Task

Ring = tuple[float, float]

_GOALS_PER_SET = 100
_CANDIDATES = 200_000
# The training and test goals fill the near ring, so validation goals must fit between them.
_VALIDATION_SPACING = 0.01


@cache
def goal_sets(near: Ring, far: Ring, spacing: float) -> Mapping[Split, Sequence[Task]]:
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

"""How large the evaluation is that ends a training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quickstudy.core.family import Family
from quickstudy.core.types import Plan
from quickstudy.runs.scoring import (
    EPISODES_ON_ONE_TASK,
    SCORED_EPISODES,
    default_episodes,
    scored_rounds,
    scoring_batch,
    scoring_bytes,
)

_CLOSING_SHARE = 0.1
_CLOSING_BYTES = 1 << 30
_FEWEST_CLOSING_TASKS, _MOST_CLOSING_TASKS = 5, 400


class Size(NamedTuple):
    tasks: int | None = None
    episodes: int | None = None


def closing_size(plan: Plan, family: Family, iterations: int) -> Size:
    """Sized to a tenth of the training. It counts episodes, not seconds, so that it repeats."""
    return _usual_closing(plan, family, iterations)


def closing_bytes(plan: Plan, family: Family) -> float:
    """The most that it takes, however long the training."""
    options = _usual_closing(plan, family, iterations=10**9)
    tasks = options.tasks or 1
    episodes = options.episodes or default_episodes(family, tasks)
    return scoring_bytes(plan, family.spec, tasks, episodes, plan.stages)


def closing_sizes(plan: Plan, family: Family, iterations: int) -> Iterator[Size]:
    """The usual one, and ever smaller ones for when time is short, down to two episodes."""
    usual = _usual_closing(plan, family, iterations)
    tasks, episodes = usual.tasks, usual.episodes or default_episodes(family, usual.tasks or 1)
    while True:
        yield Size(tasks=tasks, episodes=episodes)
        if (tasks or 1) * episodes <= 2:
            return
        if tasks is None or episodes > 1:  # more tasks narrow an interval more than episodes do
            episodes = episodes * 3 // 4
        else:
            tasks = tasks * 3 // 4


def fewest_closing(family: Family) -> Size:
    """What a limit of minutes must leave time for."""
    if family.varies:
        return Size(tasks=_FEWEST_CLOSING_TASKS, episodes=1)
    return Size(episodes=_FEWEST_CLOSING_TASKS)


def _usual_closing(plan: Plan, family: Family, iterations: int) -> Size:
    """With fewer episodes, where all of them at once would take more memory than the training."""
    options = _tenth_of_training(plan, family, iterations)
    tasks = options.tasks or 1
    each = scoring_bytes(plan._replace(memory_bytes=0), family.spec, tasks, 1, plan.stages)
    most = max(int(max(plan.memory_bytes, _CLOSING_BYTES) / each), 1 if family.varies else 2)
    is_too_large = most < (options.episodes or default_episodes(family, tasks))
    return options._replace(episodes=most) if is_too_large else options


def _tenth_of_training(plan: Plan, family: Family, iterations: int) -> Size:
    per_slot = plan.rows / family.spec.horizon if plan.rows else plan.stages + 1
    affordable = _CLOSING_SHARE * iterations * plan.tasks * plan.episodes * per_slot
    if not family.varies:
        return Size(episodes=int(np.clip(affordable, SCORED_EPISODES, EPISODES_ON_ONE_TASK)))
    if plan.frugal:  # more tasks narrow an interval more than episodes do
        size = scoring_batch(plan)
        batches = max(round(affordable / (scored_rounds(plan) + plan.stages) / size), 1)
        return Size(tasks=min(batches * size, _MOST_CLOSING_TASKS), episodes=1)
    scored = default_episodes(family, _FEWEST_CLOSING_TASKS)
    adapting = 0 if plan.trial else plan.stages * plan.episodes
    per_task = (plan.stages + 1) * scored + adapting
    tasks = min(int(affordable / per_task), _MOST_CLOSING_TASKS)
    if tasks > plan.tasks:
        tasks -= tasks % plan.tasks  # a partial batch would need another compilation
    tasks = min(tasks, family.scored_tasks("test") or tasks)
    return Size(tasks=max(tasks, _FEWEST_CLOSING_TASKS))

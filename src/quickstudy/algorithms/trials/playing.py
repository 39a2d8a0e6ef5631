"""The trials of one of `belief`'s iterations. Each is on a new task."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.courses import LATER, conditions_at
from quickstudy.core.episodes import steps_in_episode
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Rollout, Task
from quickstudy.nets.situation import LONGEST_REPEATED
from quickstudy.ops.batches import as_rows


class Schedule(NamedTuple):
    """Whole trials, and for a third of the steps, trials that are cut short.

    The estimator needs many tasks, and a task is mostly found out in a trial's first steps.
    """

    steps: int  # the fewest
    quota: int  # episodes in a whole trial
    rows: int
    trials: int
    short_rows: int
    short_trials: int

    @classmethod
    def of(cls, steps: int, horizon: int) -> "Schedule":
        quota = max(2, math.ceil(40 / horizon)) if horizon <= LONGEST_REPEATED else 1
        rows, short_rows = quota * horizon, max(20, horizon // 8)
        if rows <= 3 * short_rows:
            return cls(steps, quota, rows, _even(steps / rows), 0, 0)
        trials = _even(round(2 / 3 * steps / rows))
        return cls(steps, quota, rows, trials, short_rows, _even(trials * rows / 2 / short_rows))

    @property
    def short_steps(self) -> int:
        return self.short_trials * self.short_rows

    @property
    def most_steps(self) -> int:
        return max(self.steps, self.short_steps) + self.trials * self.rows


def _even(trials: float) -> int:
    """Or else one of two workers would wait while the other played the last trial."""
    return 2 * max(math.ceil(trials / 2), 1)


def played(
    schedule: Schedule,
    collect: Collect,
    actor: Actor,
    vectors: Callable[[Sequence[Task]], np.ndarray],
    key: PRNGKeyArray,
) -> list[Rollout]:
    """The whole trials, and then any short ones: [trials, T], with each step's θ in `info`."""
    keys = map(partial(jax.random.fold_in, key), itertools.count())

    def play(trials: int, rows: int) -> Rollout:
        tasks = collect.draw(trials, next(keys))
        found = collect.episodes(actor, tasks, next(keys), slots=1, quota=schedule.quota, rows=rows)
        found = as_rows(found._replace(memory=None))
        if LATER not in tasks[0]:
            return found._replace(info={"task": vectors(tasks)[:, None].repeat(rows, axis=1)})
        steps = zip(tasks, steps_in_episode(found).tolist(), strict=True)
        truths = [vectors([conditions_at(task, step) for step in own]) for task, own in steps]
        return found._replace(info={"task": np.array(truths)})

    short = [play(schedule.short_trials, schedule.short_rows)] if schedule.short_trials else []
    whole = [play(schedule.trials, schedule.rows)]
    while sum(each.valid.sum() for each in (*whole, *short)) < schedule.steps:  # they ended early
        whole.append(play(schedule.trials, schedule.rows))
    return [jax.tree.map(lambda *each: np.concatenate(each), *whole), *short]

"""The tasks and the scores of environments that run on from one collection to the next."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray, UInt

from quickstudy.core.episodes import score_metrics
from quickstudy.core.protocols import Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import NO_SUCCESS_FLAG, AnyArray, Metrics, Rollout
from quickstudy.learning.arrays import stored_key


class EpisodeStatistics(NamedTuple):
    """Running totals of each slot's unfinished episode."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray
    last_return: np.ndarray  # the mean of the episodes that ended most recently
    any_ended: np.ndarray

    @classmethod
    def empty(cls, slots: int) -> "EpisodeStatistics":
        counts = (np.zeros(slots), np.zeros(slots, np.int64), np.zeros(slots, np.int8))
        return cls(*counts, np.zeros(()), np.zeros((), bool))

    def after(self, rollout: Rollout) -> tuple["EpisodeStatistics", Metrics]:
        """`rollout` is [slots, T]. Until an episode ends, `return` is the mean so far."""
        slots, rows = rollout.first.shape
        starts = np.flatnonzero(rollout.first | (np.arange(rows) == 0))
        lengths = np.diff(starts, append=slots * rows)
        ended = (rollout.terminated | rollout.truncated).ravel()[starts + lengths - 1]
        is_latest = (starts + lengths) % rows == 0
        goes_on, slot = ~rollout.first.ravel()[starts], starts // rows

        returns = np.add.reduceat(rollout.reward.ravel(), starts, dtype=np.float64)
        returns += np.where(goes_on, self.returns[slot], 0)
        lengths += np.where(goes_on, self.lengths[slot], 0)
        successes = np.maximum(
            np.maximum.reduceat(rollout.success.ravel(), starts),
            np.where(goes_on, self.successes[slot], np.int8(NO_SUCCESS_FLAG)),
        )

        if ended.any():
            metrics = score_metrics(returns[ended], lengths[ended], successes[ended])
        else:
            metrics = {"return": float(self.last_return if self.any_ended else returns.mean())}
        latest = (returns[is_latest], lengths[is_latest], successes[is_latest])
        any_ended = np.array(self.any_ended | ended.any())
        return EpisodeStatistics(*latest, np.array(metrics["return"]), any_ended), metrics


def task_turn(collect: Collect, rows: int, collections: Int[AnyArray, ""]) -> int:
    """The number of the present draw of tasks. New tasks restart the episodes, so each draw is
    kept for at least one horizon."""
    return int(collections) // math.ceil(collect.spec.horizon / rows)


def tasks_of_turn(
    collect: Collect, count: int, seed: UInt[AnyArray, " words"], turn: int, like: PRNGKeyArray
) -> list[Task]:
    return collect.draw(count, jax.random.fold_in(stored_key(seed, like), turn))

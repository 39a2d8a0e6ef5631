"""Which tasks training has drawn, so that an evaluation can say whether it is held out."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.protocols import Actor, Goals
from quickstudy.core.tasks import UNKNOWN_TASK, Task, at_start, task_id
from quickstudy.core.types import Rollout, Spec, Steps
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.runs.baselines.tuning import roughly_tuned
from quickstudy.sampling.batched_actor import PythonActor
from quickstudy.sampling.sampler import Sampler

# Beyond this many ids, only batches with repeated tasks are recorded. A repeat shows a small set of
# tasks, which a test task could also be drawn from.
_MOST_IDS = 65_536


class TrainingCollect:
    """The sampler as an algorithm gets it: training tasks only, and each one noted."""

    def __init__(
        self,
        sampler: Sampler,
        spec: Spec,
        seen: np.ndarray,
        goals: Goals | None,
        demonstrations: Steps | None,
        baseline: Baseline | None,
    ) -> None:
        self.spec, self.seen = spec, seen
        self.goals, self.demonstrations = goals, demonstrations
        self._sampler, self._baseline = sampler, baseline

    def teacher(self) -> PythonActor | None:
        """The user's controller, if there is one. Finding its gains takes some steps."""
        sampler, baseline = self._sampler, self._baseline
        return roughly_tuned(baseline, sampler).actor(sampler.family) if baseline else None

    def draw(self, count: int, key: PRNGKeyArray) -> list[Task]:
        tasks = self._sampler.draw(count, key, "train")
        ids = np.unique(_ids(tasks))
        if len(self.seen) < _MOST_IDS or len(ids) < len(tasks):
            self.seen = np.union1d(self.seen, ids)
        return tasks

    def episodes(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int
    ) -> Rollout:
        return self._sampler.episodes(actor, tasks, key, **sizes)

    def rows(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, *, slots: int, rows: int
    ) -> Rollout:
        return self._sampler.rows(actor, tasks, key, slots=slots, rows=rows)


def is_held_out(agent: Agent, tasks: Sequence[Task], split: str) -> bool | None:
    """None if the agent has learned from episodes whose tasks are unknown."""
    seen, adaptation = agent._checkpoint.seen_tasks, agent._config.adaptation
    if split in ("train", "adapted") or np.isin(_ids(tasks), seen).any():
        return False
    if adaptation is not None and adaptation.task is None:
        return None
    if adaptation is not None and any(_agree(adaptation.task, task) for task in tasks):
        return False
    return None if (seen == UNKNOWN_TASK).any() else True


def _agree(described: Any, task: Task) -> bool:
    """A user may describe a task by some of its keys."""
    shared = described.keys() & task.keys()
    return bool(shared) and all(np.array_equal(described[key], task[key]) for key in shared)


def _ids(tasks: Iterable[Task]) -> np.ndarray:
    return np.array([task_id(at_start(task)) for task in tasks], np.uint64)

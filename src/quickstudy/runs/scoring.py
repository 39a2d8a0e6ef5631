"""Adapt to tasks stage by stage, and score each stage on episodes of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.core.episodes import slot_returns, slot_successes
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Key, Task
from quickstudy.sampling.sampler import Sampler

SCORED_EPISODES = 10


class StageScores(NamedTuple):
    env_steps: float  # mean experience on a task before this stage
    returns: np.ndarray  # [tasks, episodes]
    successes: np.ndarray  # [tasks, episodes]


def score_stages(
    algorithm: Algorithm[Any],
    state: Any,
    sampler: Sampler,
    tasks: Sequence[Task],
    key: Key,
    *,
    stages: Collection[int],
    episodes: int = SCORED_EPISODES,
    deterministic: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> list[StageScores]:
    """Tasks go in batches of the training size, which bounds memory and reuses its programs."""
    batch_size, last = algorithm.plan(sampler.spec).tasks, max(stages)
    spent = np.zeros(last + 1)
    returns: dict[int, list[np.ndarray]] = {stage: [] for stage in stages}
    successes: dict[int, list[np.ndarray]] = {stage: [] for stage in stages}
    for start in range(0, len(tasks), batch_size):
        batch, adapted = tasks[start : start + batch_size], state
        # Every stage is scored under one key, so that a difference between them is not luck.
        scoring_key, adapting_key = jax.random.split(jax.random.fold_in(key, start))
        for stage in range(last + 1):
            if stage:
                before = sampler.usage.env_steps
                stage_key = jax.random.fold_in(adapting_key, stage)
                adapted = algorithm.adapt(adapted, sampler, batch, stage_key)
                spent[stage:] += sampler.usage.env_steps - before
            if stage in stages:
                actor = algorithm.actor(adapted, deterministic)
                rollout = sampler.episodes(actor, batch, scoring_key, slots=episodes)
                returns[stage].append(slot_returns(rollout))
                successes[stage].append(slot_successes(rollout))
            if on_progress is not None:
                on_progress((start + len(batch) * (stage + 1) / (last + 1)) / len(tasks))
    return [
        StageScores(
            float(spent[stage]) / len(tasks),
            np.concatenate(returns[stage]),
            np.concatenate(successes[stage]),
        )
        for stage in stages
    ]

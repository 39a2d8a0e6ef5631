"""Adapt to tasks, and score each stage of that on episodes that it has not yet learned from."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.episodes import (
    agent_totals,
    by_episode,
    slot_returns,
    slot_successes,
    steps_to_success,
)
from quickstudy.core.protocols import Algorithm
from quickstudy.core.teams import Account, Team
from quickstudy.core.types import Plan, Rollout, Task
from quickstudy.sampling.sampler import Sampler

SCORED_EPISODES = 10

# Given a stage, a batch's scored rollout, and which of each slot's episodes is that stage's.
OnEpisodes = Callable[[int, Rollout, int], None]


class StageScores(NamedTuple):
    env_steps: float  # mean experience on a task before this stage
    returns: np.ndarray  # this and the rest are [tasks, episodes]
    successes: np.ndarray
    steps_to_success: np.ndarray
    agents: np.ndarray  # a team's totals, with two more axes: its agents, and an Account's fields

    def aim(self, team: Team | None) -> float:
        """What training tries to raise."""
        timed = team is not None and team.discount_rate is not None
        return float(self.agents[..., 1].mean() if timed else self.returns.mean())


def validation_episodes(plan: Plan) -> int:
    """Where a method trains on one slot per task, ten would dwarf the training."""
    return 1 if plan.episodes == 1 else SCORED_EPISODES


def score_stages(
    algorithm: Algorithm[Any],
    state: Any,
    sampler: Sampler,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
    *,
    stages: Collection[int],
    episodes: int = SCORED_EPISODES,
    deterministic: bool = False,
    on_progress: Callable[[float], None] | None = None,
    on_episodes: OnEpisodes | None = None,
) -> list[StageScores]:
    """Tasks go in batches of the training size, which bounds memory and reuses its programs."""
    plan, last = algorithm.plan(sampler.spec), max(stages)
    # Adapting always explores, so a trial's own episodes can score only sampled actions.
    score = _Scorer.in_one_trial if plan.trial and not deterministic else _Scorer.stage_by_stage
    scorer = _Scorer(algorithm, state, sampler, stages, episodes, deterministic, on_episodes)
    batches: dict[int, list[StageScores]] = {stage: [] for stage in stages}
    for start in range(0, len(tasks), plan.tasks):
        batch = tasks[start : start + plan.tasks]
        for stage, scores in score(scorer, batch, jax.random.fold_in(key, start)):
            batches[stage].append(scores)
            if on_progress is not None:
                on_progress((start + len(batch) * (stage + 1) / (last + 1)) / len(tasks))
    return [
        StageScores(
            sum(each.env_steps * len(each.returns) for each in parts) / len(tasks),
            *map(np.concatenate, zip(*(each[1:] for each in parts), strict=True)),
        )
        for parts in batches.values()
    ]


class _Scorer(NamedTuple):
    algorithm: Algorithm[Any]
    state: Any
    sampler: Sampler
    stages: Collection[int]
    episodes: int
    deterministic: bool
    on_episodes: OnEpisodes | None

    def stage_by_stage(
        self, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> Iterator[tuple[int, StageScores]]:
        algorithm, state, sampler, spent = self.algorithm, self.state, self.sampler, 0
        # Every stage is scored under one key, so that a difference between them is not luck.
        scoring_key, adapting_key = jax.random.split(key)
        for stage in range(max(self.stages) + 1):
            if stage:
                before = sampler.usage.env_steps
                state = algorithm.adapt(
                    state, sampler, tasks, jax.random.fold_in(adapting_key, stage)
                )
                spent += sampler.usage.env_steps - before
            if stage in self.stages:
                actor = algorithm.actor(state, self.deterministic)
                rollout = sampler.episodes(actor, tasks, scoring_key, slots=self.episodes)
                if self.on_episodes is not None:
                    self.on_episodes(stage, rollout, 0)
                scores = (slot_returns(rollout), slot_successes(rollout))
                steps = steps_to_success(rollout, 1)[..., 0]
                agents = self._agents(rollout, 1)[:, :, 0]
                yield stage, StageScores(spent / len(tasks), *scores, steps, agents)

    def in_one_trial(
        self, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> Iterator[tuple[int, StageScores]]:
        actor, quota = self.algorithm.actor(self.state), max(self.stages) + 1
        rollout = self.sampler.episodes(actor, tasks, key, slots=self.episodes, quota=quota)
        returns, lengths, successes = by_episode(rollout, quota)
        scores = (
            returns,
            successes,
            steps_to_success(rollout, quota),
            self._agents(rollout, quota),
        )
        for stage in self.stages:
            if self.on_episodes is not None:
                self.on_episodes(stage, rollout, stage)
            spent = float(lengths[..., :stage].sum(axis=-1).mean())
            yield stage, StageScores(spent, *(each[:, :, stage] for each in scores))

    def _agents(self, rollout: Rollout, quota: int) -> np.ndarray:
        if (team := self.sampler.spec.team) is None:
            return np.zeros((*rollout.valid.shape[:2], quota, 0, len(Account._fields)))
        return agent_totals(team, rollout, quota)

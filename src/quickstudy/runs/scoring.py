"""How many episodes a validation or an evaluation plays, and the playing of them.

An agent adapts to each task, and every stage is scored on episodes that it has not learned from.
"""

from collections.abc import Callable, Iterator, Sequence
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
from quickstudy.core.family import Family
from quickstudy.core.protocols import Algorithm
from quickstudy.core.spaces import flat_dtype
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Account, Team
from quickstudy.core.types import Plan, Rollout, Spec
from quickstudy.sampling.batched_actor import of_tasks
from quickstudy.sampling.request import slot_streams, task_streams
from quickstudy.sampling.sampler import Sampler

SCORED_EPISODES, EPISODES_ON_ONE_TASK = 10, 100
_FRUGAL_BATCH = 20
_CLOSING_SHARE, _CLOSING_BYTES = 0.1, 1 << 30
_FEWEST_CLOSING_TASKS, _MOST_CLOSING_TASKS = 5, 400

# Given a stage, a batch's scored rollout, and which of each slot's episodes is that stage's.
OnEpisodes = Callable[[int, Rollout, int], None]


class StageScores(NamedTuple):
    env_steps: float  # mean experience on a task before this stage
    returns: np.ndarray  # this and the rest are [tasks, episodes]
    successes: np.ndarray
    steps_to_success: np.ndarray
    agents: np.ndarray  # a team's totals, with two more axes: its agents, and an Account's fields

    def aim(self, team: Team | None) -> float:
        """The objective of training: the return, discounted by elapsed time if the team is."""
        timed = team is not None and team.discount_rate is not None
        return float(self.agents[..., 1].mean() if timed else self.returns.mean())


class Size(NamedTuple):
    tasks: int
    episodes: int


def validation_episodes(plan: Plan) -> int:
    """For a method that trains on one episode per task, ten would cost more than the training."""
    return 1 if plan.episodes == 1 else SCORED_EPISODES


def scoring_batch(plan: Plan) -> int:
    """Tasks to score at once. Training's batch bounds memory and reuses compiled programs."""
    return max(plan.tasks, _FRUGAL_BATCH) if plan.frugal else plan.tasks


def scored_rounds(plan: Plan) -> int:
    """The episodes that an evaluation plays in each slot: one for each stage, and the swap."""
    return plan.stages + 1 + bool(plan.stages)


def scoring_bytes(plan: Plan, spec: Spec, tasks: int, episodes: int, stages: int) -> float:
    batch = min(scoring_batch(plan), tasks)
    obs_bytes = spec.observation.size * np.dtype(flat_dtype(spec.observation)).itemsize
    row_bytes = (9 if plan.trial else 6) * obs_bytes + 32 * (spec.action.size + 2)
    rows = batch * spec.horizon * (stages + 1 if plan.trial else 1)
    rollouts = episodes * (rows * row_bytes + 16 * tasks * (stages + 1))
    adapting_bytes = plan.memory_bytes * batch / plan.tasks if stages else 0
    return max(rollouts, adapting_bytes)


def default_episodes(family: Family, tasks: int) -> int:
    return EPISODES_ON_ONE_TASK if tasks == 1 else family.scored_episodes or SCORED_EPISODES


def episodes_of_a_skill(algorithm: Any, total: int) -> int:
    return max(total // algorithm.num_skills, SCORED_EPISODES)


def closing_size(plan: Plan, family: Family, iterations: int) -> Size:
    """The evaluation after training plays a tenth of training's episodes, if memory allows.

    It counts episodes and not seconds, so that a run repeats.
    """
    per_slot = plan.rows / family.spec.horizon if plan.rows else plan.stages + 1
    tenth = _CLOSING_SHARE * iterations * plan.tasks * plan.episodes * per_slot
    if not family.varies:
        tasks, episodes = 1, int(np.clip(tenth, SCORED_EPISODES, EPISODES_ON_ONE_TASK))
    elif plan.frugal:  # more tasks narrow an interval more than episodes do
        size, episodes = scoring_batch(plan), 1
        batches = max(round(tenth / (scored_rounds(plan) + plan.stages) / size), 1)
        tasks = min(batches * size, _MOST_CLOSING_TASKS)
    else:
        episodes = default_episodes(family, _FEWEST_CLOSING_TASKS)
        adapting = 0 if plan.trial else plan.stages * plan.episodes
        tasks = min(int(tenth / ((plan.stages + 1) * episodes + adapting)), _MOST_CLOSING_TASKS)
        if tasks > plan.tasks:
            tasks -= tasks % plan.tasks  # a partial batch would need another compilation
        tasks = max(min(tasks, family.scored_tasks("test") or tasks), _FEWEST_CLOSING_TASKS)
    each = scoring_bytes(plan._replace(memory_bytes=0), family.spec, tasks, 1, plan.stages)
    most = max(int(max(plan.memory_bytes, _CLOSING_BYTES) / each), 1 if family.varies else 2)
    return Size(tasks, min(episodes, most))


def closing_sizes(plan: Plan, family: Family, iterations: int) -> Iterator[Size]:
    """The usual size, and ever smaller ones for when time is short, down to two episodes."""
    tasks, episodes = closing_size(plan, family, iterations)
    yield Size(tasks, episodes)
    while tasks * episodes > 2:
        tasks, episodes = (tasks, episodes * 3 // 4) if episodes > 1 else (tasks * 3 // 4, 1)
        yield Size(tasks, episodes)


def fewest_closing(family: Family) -> Size:
    """The smallest closing evaluation that `--minutes` must leave time for."""
    return Size(_FEWEST_CLOSING_TASKS, 1) if family.varies else Size(1, _FEWEST_CLOSING_TASKS)


def validation_scores(
    algorithm: Algorithm[Any],
    state: Any,
    sampler: Sampler,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
) -> list[StageScores]:
    """The scores of the stages that training aims at: all of a trial, or else the last."""
    plan, batches = algorithm.plan(sampler.spec), []
    for start in range(0, len(tasks), plan.tasks):
        own, batch_key = tasks[start : start + plan.tasks], jax.random.fold_in(key, start)
        scoring_key, adapting_key = jax.random.split(batch_key)
        episodes = validation_episodes(plan)
        streams = slot_streams(batch_key if plan.trial else scoring_key, len(own), episodes)
        batch = _Batch(algorithm, state, sampler, own, streams, adapting_key)
        if plan.trial:
            batches.append([*batch.in_one_trial(plan.stages + 1)])
        else:
            *_, (adapted, spent) = batch.adapting(plan.stages)
            batches.append([batch.scored(plan.stages, adapted, spent)])
    return _joined(batches)


def score_stages(
    algorithm: Algorithm[Any],
    state: Any,
    sampler: Sampler,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
    *,
    last: int,
    episodes: int,
    deterministic: bool,
    on_progress: Callable[[float], None] | None,
    on_episodes: Sequence[OnEpisodes],
) -> tuple[list[StageScores], np.ndarray | None]:
    """Every stage's scores, and the swap gains, [tasks, episodes].

    A swap gain is a task's last return, less its return after adapting to another task instead.
    The first stage and the last are played from the same starts, which every method shares, so a
    difference between them is not luck. A trial method plays all but its last stage as one trial.
    """
    plan = algorithm.plan(sampler.spec)
    size, batches, swap_gains = scoring_batch(plan), [], []
    swaps, in_trial = last > 0 and len(tasks) > 1, last if plan.trial else 0
    for start in range(0, len(tasks), size):
        own = tasks[start : start + size]
        streams = scored_streams(key, range(start, start + len(own)), episodes)
        adapting_key = jax.random.split(jax.random.fold_in(key, start))[1]
        batch = _Batch(
            algorithm, state, sampler, own, streams, adapting_key, deterministic, on_episodes
        )
        scores = [*batch.in_one_trial(in_trial)] if in_trial else []
        for stage, (adapted, spent) in enumerate(batch.adapting(last)):
            if stage >= in_trial:
                scores.append(batch.scored(stage, adapted, spent))
            if on_progress is not None:
                on_progress((start + len(own) * (stage + 1) / (last + 1)) / len(tasks))
        batches.append(scores)
        if swaps:
            if len(own) == 1:  # the task has no neighbour in its batch to swap with
                *_, (adapted, _) = batch._replace(tasks=[tasks[start - 1]]).adapting(last)
            swap_gains.append(scores[-1].returns - batch.swapped_returns(adapted))
    return _joined(batches), np.concatenate(swap_gains) if swaps else None


def scored_streams(key: PRNGKeyArray, numbers: range, episodes: int) -> np.ndarray:
    """The random streams on which an evaluation plays the tasks with these numbers."""
    return task_streams(jax.random.split(key)[0], numbers, episodes)


def _joined(batches: list[list[StageScores]]) -> list[StageScores]:
    return [
        StageScores(
            sum(x.env_steps * len(x.returns) for x in parts) / sum(len(x.returns) for x in parts),
            *map(np.concatenate, zip(*(each[1:] for each in parts), strict=True)),
        )
        for parts in zip(*batches, strict=True)
    ]


class _Batch(NamedTuple):
    algorithm: Algorithm[Any]
    state: Any
    sampler: Sampler
    tasks: Sequence[Task]
    streams: np.ndarray  # of the scored episodes
    adapting_key: PRNGKeyArray
    deterministic: bool = False
    on_episodes: Sequence[OnEpisodes] = ()

    def adapting(self, last: int) -> Iterator[tuple[Any, float]]:
        """The state at each stage, and the mean steps that a task has taken to get there."""
        state, spent, usage = self.state, 0, self.sampler.usage
        yield state, 0.0
        for stage in range(1, last + 1):
            before, key = usage.env_steps, jax.random.fold_in(self.adapting_key, stage)
            state = self.algorithm.adapt(state, self.sampler, self.tasks, key)
            spent += usage.env_steps - before
            yield state, spent / len(self.tasks)

    def scored(self, stage: int, state: Any, spent: float) -> StageScores:
        actor = self.algorithm.actor(state, self.deterministic)
        rollout = self.sampler._on_streams(actor, self.tasks, self.streams)
        for note in self.on_episodes:
            note(stage, rollout, 0)
        scores = (slot_returns(rollout), slot_successes(rollout))
        steps, agents = steps_to_success(rollout, 1)[..., 0], self._agents(rollout, 1)[:, :, 0]
        return StageScores(spent, *scores, steps, agents)

    def swapped_returns(self, state: Any) -> np.ndarray:
        """Each task's returns with what was learned on the task before it."""
        actor = self.algorithm.actor(state, self.deterministic)
        actor = of_tasks(actor, np.roll(range(len(self.tasks)), 1))
        return slot_returns(self.sampler._on_streams(actor, self.tasks, self.streams))

    def in_one_trial(self, quota: int) -> Iterator[StageScores]:
        actor = self.algorithm.actor(self.state, self.deterministic)
        rollout = self.sampler._on_streams(actor, self.tasks, self.streams, quota)
        returns, lengths, successes = by_episode(rollout, quota)
        steps, agents = steps_to_success(rollout, quota), self._agents(rollout, quota)
        for stage in range(quota):
            for note in self.on_episodes:
                note(stage, rollout, stage)
            spent = float(lengths[..., :stage].sum(axis=-1).mean())
            yield StageScores(spent, *(x[:, :, stage] for x in (returns, successes, steps, agents)))

    def _agents(self, rollout: Rollout, quota: int) -> np.ndarray:
        if (team := self.sampler.spec.team) is None:
            return np.zeros((*rollout.valid.shape[:2], quota, 0, len(Account._fields)))
        return agent_totals(team, rollout, quota)

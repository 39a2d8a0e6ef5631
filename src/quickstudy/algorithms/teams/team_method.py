"""A single-agent algorithm as a team's. It sees one agent's spaces and rows, and nothing else.

The three ways to control a team are those of Gupta et al. (2017). Centralized control is a team
with one seat, decentralized seats share a learner, and concurrent ones have one each.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from quickstudy.actors.team import TeamActor, groups
from quickstudy.algorithms.episode_statistics import EpisodeStatistics
from quickstudy.algorithms.mask_guard import guarded
from quickstudy.algorithms.registry import capabilities_of
from quickstudy.algorithms.teams.lockstep import Ask, in_lockstep
from quickstudy.algorithms.teams.unfolding import unfolded
from quickstudy.core.episodes import agent_totals, by_episode, score_metrics
from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Actor, Algorithm, Collect
from quickstudy.core.settings import field_names
from quickstudy.core.types import AnyArray, Metrics, Plan, Rollout, Spec, Task
from quickstudy.ops.batches import as_rows


class State(NamedTuple):
    learners: tuple[Any, ...]  # one, or one for each seat
    statistics: tuple[EpisodeStatistics, ...]  # of the team, and then of each agent
    agent_steps: Int[AnyArray, ""]


def method_for(algorithm: Algorithm[Any], spec: Spec) -> Algorithm[Any]:
    if spec.team is None:
        return guarded(algorithm, spec)
    takes_whole = capabilities_of(type(algorithm)).teams == "whole"
    return algorithm if takes_whole else TeamMethod(algorithm, spec)


class TeamMethod:
    def __init__(self, algorithm: Any, spec: Spec) -> None:
        assert spec.team is not None
        self._algorithm, self._team, self._plan = algorithm, spec.team, algorithm.plan(spec)
        self._is_shared = spec.team.mode != "concurrent"
        # A method with something for each environment or trial counts every seat as one.
        size = "num_envs" if self._plan.rows else "meta_batch_size" if self._plan.trial else None
        if size and size not in field_names(algorithm):
            raise InputError(
                f"To control a team, {type(algorithm).__name__} needs an option {size} that sets "
                "its plan's number of tasks."
            )
        self._copies = len(spec.team.seats) if self._is_shared and size else 1
        wider = {size: getattr(algorithm, size) * self._copies} if size else {}
        self._trained = dataclasses.replace(algorithm, **wider)

    def plan(self, spec: Spec) -> Plan:
        return self._algorithm.plan(spec)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        seats = self._team.seats[: 1 if self._is_shared else None]
        learners = [
            self._trained.init(Spec(seat.observation, seat.action, spec.horizon), own_key)
            for seat, own_key in zip(seats, jax.random.split(key, len(seats)), strict=True)
        ]
        statistics = (EpisodeStatistics.empty(self._plan.tasks),) * (1 + len(self._team.agents))
        return State(self._held(learners), statistics, np.zeros((), np.int64))

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        learners = state.learners[: 1 if self._is_shared else None]
        calls = [partial(self._trained.iterate, each, key=key) for each in learners]
        results, rollouts, busy = _together(calls, collect, self._copies)
        learners = tuple(learner for learner, _ in results)
        # A learner with no decision to learn from reports zeros and NaN.
        reports = [results[number][1] for number in sorted(busy) or range(len(results))]
        names = {name for report in reports for name in report} - {"episode_length"}
        metrics = {x: float(np.mean([r[x] for r in reports if x in r])) for x in sorted(names)}

        steps = sum(self._team.accounts(each.final_obs)[..., 2].sum() for each in rollouts)
        state = State(
            self._held(learners), state.statistics, np.array(state.agent_steps + int(steps))
        )
        if self._plan.rows:
            state, scores = self._running_scores(state, rollouts)
        else:
            scores = self._episode_scores(rollouts)
        if self._team.solo:
            return state, metrics | {k: x for k, x in scores.items() if "/" not in k}
        return state, metrics | scores | {"agent_steps": float(state.agent_steps)}

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        calls = [partial(self._algorithm.adapt, x, tasks=tasks, key=key) for x in state.learners]
        return state._replace(learners=tuple(_together(calls, collect, 1)[0]))

    def actor(self, state: State, deterministic: bool = False) -> TeamActor:
        actors = (self._algorithm.actor(each, deterministic) for each in state.learners)
        return TeamActor(tuple(actors), self._team)

    def _held(self, learners: Sequence[Any]) -> tuple[Any, ...]:
        """RL² shares its weights, but each seat adapts a memory of its own."""
        return tuple(learners) * (self._copies if self._plan.trial else 1)

    def _running_scores(self, state: State, rollouts: list[Rollout]) -> tuple[State, Metrics]:
        parts = (x._replace(obs=self._team.accounts(x.final_obs), memory=None) for x in rollouts)
        rows = as_rows(jax.tree.map(lambda *x: np.concatenate(x, axis=2), *parts))
        rewards = [rows.reward, *np.moveaxis(rows.obs[..., 0], -1, 0)]
        pairs = zip(state.statistics, rewards, strict=True)
        statistics, (team, *own) = zip(
            *(x.after(rows._replace(reward=r)) for x, r in pairs), strict=True
        )
        return state._replace(statistics=statistics), team | self._by_agent(
            x["return"] for x in own
        )

    def _episode_scores(self, rollouts: list[Rollout]) -> Metrics:
        quota = self._plan.stages + 1 if self._plan.trial else 1
        before, after = (by_episode(rollouts[place], quota) for place in (0, -1))
        scores = score_metrics(*(each[..., -1] for each in after))
        scores["return_before"] = float(before[0][..., 0].mean())
        if self._plan.trial:
            scores["trial_return"] = float(after[0].sum(axis=-1).mean())
        totals = agent_totals(self._team, rollouts[-1], quota)
        return scores | self._by_agent(totals[:, :, -1, :, 0].mean(axis=(0, 1)))

    def _by_agent(self, returns: Any) -> Metrics:
        pairs = zip(self._team.agents, returns, strict=True)
        return {f"return/{agent.name}": float(value) for agent, value in pairs}


def _together(
    calls: Sequence[Callable[..., Any]], collect: Collect, copies: int
) -> tuple[list[Any], list[Rollout], set[int]]:
    """What each call gives when it is handed its own seats' view, the team's rollouts, and the
    numbers of the calls whose views had any rows."""
    team, rollouts = collect.spec.team, []
    assert team is not None
    spans, busy = groups(team, len(calls)), set[int]()

    def serve(requests: list[tuple[Any, ...]]) -> list[Any]:
        kind, _, *arguments, sizes = requests[0]
        if kind == "draw":
            tasks = collect.draw(sizes // copies, *arguments)
            return [[task for task in tasks for _ in range(copies)]] * len(requests)
        actor, (tasks, key) = TeamActor(tuple(each[1] for each in requests), team), arguments
        rollouts.append(getattr(collect, kind)(actor, tasks[::copies], key, **sizes))
        views = [unfolded(team, rollouts[-1], *each) for each in enumerate(spans)]
        busy.update(number for number, view in enumerate(views) if view.valid.any())
        if copies > 1 or len(views) > 1:  # and so each seat's episodes are counted apart
            _require_all_played(views, sizes.get("quota"))
        return jax.tree.map(lambda x: x.reshape(len(tasks), -1, *x.shape[2:]), views)

    def learner(call: Callable[..., Any], seats: slice, ask: Ask) -> Any:
        seat = team.seats[seats.start]
        return call(
            collect=_SeatCollect(Spec(seat.observation, seat.action, collect.spec.horizon), ask)
        )

    learners = [partial(learner, *each) for each in zip(calls, spans, strict=True)]
    return in_lockstep(learners, serve), rollouts, busy


class _SeatCollect(NamedTuple):
    spec: Spec
    ask: Ask

    def draw(self, count: int, key: PRNGKeyArray) -> list[Task]:
        return self.ask(("draw", None, key, count))

    def episodes(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int
    ) -> Rollout:
        return self.ask(("episodes", actor, tasks, key, {"quota": 1, **sizes}))

    def rows(self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int) -> Rollout:
        return self.ask(("rows", actor, tasks, key, sizes))


def _require_all_played(views: list[Rollout], quota: int | None) -> None:
    if quota and any((view.first.sum(axis=-1) != quota).any() for view in views):
        raise InputError(
            "rl2 needs every agent to act in every episode of a trial, and not to leave and come "
            "back. Use maml."
        )

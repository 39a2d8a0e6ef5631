"""Train a team with a single-agent algorithm, which sees only one seat's spaces and rollouts.

The three ways to control a team are those of Gupta et al. (2017). Centralized control is a team
with one seat, decentralized seats share a learner, and concurrent ones have one each.
"""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from quickstudy.core.episodes import agent_totals, by_episode, score_metrics
from quickstudy.core.errors import InputError
from quickstudy.core.options import field_names
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Team
from quickstudy.core.types import NO_SUCCESS_FLAG, AnyArray, Metrics, Plan, Rollout, Spec
from quickstudy.extras.teams.controller import Decision, SeatMemory, TeamActor, groups, observations
from quickstudy.learning.arrays import as_rows
from quickstudy.methods.streams import EpisodeStatistics

Ask = Callable[[Any], Any]


class State(NamedTuple):
    learners: tuple[Any, ...]  # one, or one for each seat
    statistics: tuple[EpisodeStatistics, ...]  # of the team, and then of each agent
    agent_steps: Int[AnyArray, ""]


class TeamMethod:
    def __init__(self, algorithm: Any, spec: Spec) -> None:
        assert spec.team is not None
        self._algorithm, self._team, self._plan = algorithm, spec.team, algorithm.plan(spec)
        self._is_shared = spec.team.mode != "concurrent"
        # A learner with state for each environment or trial needs that state for each seat.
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
        return State(self._per_seat(learners), statistics, np.zeros((), np.int64))

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        learners = state.learners[: 1 if self._is_shared else None]
        calls = [partial(self._trained.iterate, each, key=key) for each in learners]
        results, rollouts, active = _call_learners(calls, collect, self._copies)
        learners = tuple(learner for learner, _ in results)
        # A learner with no decision to learn from reports zeros and NaN.
        reports = [results[number][1] for number in sorted(active) or range(len(results))]
        names = {name for report in reports for name in report} - {"episode_length"}
        metrics = {x: float(np.mean([r[x] for r in reports if x in r])) for x in sorted(names)}

        steps = sum(self._team.accounts(each.final_obs)[..., 2].sum() for each in rollouts)
        state = State(
            self._per_seat(learners), state.statistics, np.array(state.agent_steps + int(steps))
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
        return state._replace(learners=tuple(_call_learners(calls, collect, 1)[0]))

    def actor(self, state: State, deterministic: bool = False) -> TeamActor:
        actors = (self._algorithm.actor(each, deterministic) for each in state.learners)
        return TeamActor(tuple(actors), self._team)

    def _per_seat(self, learners: Sequence[Any]) -> tuple[Any, ...]:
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
        scores = team | self._by_agent(x["return"] for x in own)
        return state._replace(statistics=statistics), scores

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


def _call_learners(
    calls: Sequence[Callable[..., Any]], collect: Collect, copies: int
) -> tuple[list[Any], list[Rollout], set[int]]:
    """Run each call with a `Collect` for its own seats. Returns the calls' results, the team's
    rollouts, and the indices of the calls whose seats made any decision."""
    team, rollouts = collect.spec.team, []
    assert team is not None
    spans, active = groups(team, len(calls)), set[int]()

    def serve(requests: list[tuple[Any, ...]]) -> list[Any]:
        kind, _, *arguments, sizes = requests[0]
        if kind == "draw":
            tasks = collect.draw(sizes // copies, *arguments)
            return [[task for task in tasks for _ in range(copies)]] * len(requests)
        actor, (tasks, key) = TeamActor(tuple(each[1] for each in requests), team), arguments
        rollouts.append(getattr(collect, kind)(actor, tasks[::copies], key, **sizes))
        views = [unfolded(team, rollouts[-1], *each) for each in enumerate(spans)]
        active.update(number for number, view in enumerate(views) if view.valid.any())
        if copies > 1 or len(views) > 1:  # each seat's episodes are then counted apart
            _require_all_played(views, sizes.get("quota"))
        return jax.tree.map(lambda x: x.reshape(len(tasks), -1, *x.shape[2:]), views)

    def learner(call: Callable[..., Any], seats: slice, ask: Ask) -> Any:
        seat = team.seats[seats.start]
        spec = Spec(seat.observation, seat.action, collect.spec.horizon)
        return call(collect=_SeatCollect(spec, ask))

    learners = [partial(learner, *each) for each in zip(calls, spans, strict=True)]
    return in_lockstep(learners, serve), rollouts, active


class _SeatCollect(NamedTuple):
    """A learner's `Collect`, which passes its requests to `serve`."""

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


def unfolded(team: Team, joint: Rollout, group: int, seats: slice) -> Rollout:
    """Turn a team's rollout into one for `seats`, with a row for each closed decision.

    Its shape is [K, E × seats, T], padding last. With a discount rate, `info` has the discounts.
    """
    tasks, slots, rows = joint.valid.shape
    count, width = seats.stop - seats.start, team.seats[seats.start].action_width

    def by_seat(array: np.ndarray) -> np.ndarray:
        """[K, E, T, seats, ...] to [K × E × seats, T, ...]."""
        return np.moveaxis(array, 3, 2).reshape(-1, rows, *array.shape[4:])

    def for_all(array: np.ndarray) -> np.ndarray:
        return np.repeat(array.reshape(-1, rows), count, axis=0)

    before, after = (
        jax.tree.map(lambda x: by_seat(x[..., seats]), team.signals(obs))
        for obs in (joint.obs, joint.final_obs)
    )
    memory: SeatMemory = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), joint.memory[group])
    start = sum(seat.action_width for seat in team.seats[: seats.start])
    actions = joint.action[..., start : start + count * width]
    decisions = Decision(
        by_seat(observations(team, joint.obs, seats)),
        before.first,
        by_seat(actions.reshape(tasks, slots, rows, count, -1)).astype(memory.last.action.dtype),
        {name: by_seat(joint.extras[f"{group}/{name}"]) for name in memory.last.extras},
    )

    terminated = after.terminated | (for_all(joint.terminated) & ~after.truncated)
    truncated = (after.truncated | for_all(joint.truncated)) & ~terminated
    closes = after.open & (after.acts | terminated | truncated) & for_all(joint.valid)
    order = np.argsort(~closes, axis=1, kind="stable")
    streams, valid = np.arange(len(order))[:, None], np.take_along_axis(closes, order, axis=1)
    # Row 0 stands for the decision that was running when the collection began.
    made_at = np.maximum.accumulate(np.where(before.acts, np.arange(1, rows + 1), 0), axis=1)

    def gathered(array: np.ndarray, places: np.ndarray = order) -> np.ndarray:
        taken = array[streams, places]
        taken[~valid] = 0
        return taken

    def decided(carried: np.ndarray, array: np.ndarray) -> np.ndarray:
        return gathered(np.concatenate([carried[:, None], array], axis=1), made_at[streams, order])

    obs, first, action, extras = jax.tree.map(decided, memory.last, decisions)
    info = {}
    if team.discount_rate is not None:
        info["discount"] = gathered(np.exp(-np.float32(team.discount_rate) * after.duration))
    is_carried = valid[:, 0] & (made_at[streams[:, 0], order[:, 0]] == 0)

    def at_first_row(earlier: Any, now: Any) -> Any:
        return np.where(is_carried.reshape(-1, *[1] * (now.ndim - 1)), earlier, now)

    own = Rollout(
        obs,
        action,
        gathered(after.reward),
        gathered(by_seat(observations(team, joint.final_obs, seats))),
        gathered(terminated),
        gathered(truncated),
        first,
        valid,
        np.full(valid.shape, NO_SUCCESS_FLAG, np.int8),
        extras,
        info,
        jax.tree.map(at_first_row, memory.before_last, memory.now),
    )
    return jax.tree.map(lambda x: x.reshape(tasks, slots * count, *x.shape[1:]), own)


def in_lockstep(
    learners: Sequence[Callable[[Ask], Any]], serve: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """Run learners that must share each collection. `serve` answers one request of each.

    An algorithm calls `collect` in the middle of its own code, so each learner gets a thread, which
    waits at every call until all have made theirs. Only the caller's thread ever samples.
    """
    if len(learners) == 1:
        return [learners[0](lambda request: serve([request])[0])]
    requests, answers = ([SimpleQueue[Any]() for _ in learners] for _ in range(2))

    def ask(index: int, request: Any) -> Any:
        requests[index].put(request)
        if (answer := answers[index].get()) is CancelledError:
            raise CancelledError
        return answer

    with ThreadPoolExecutor(len(learners)) as pool:
        try:
            for index, learner in enumerate(learners):  # a learner's last message is its Future
                pool.submit(learner, partial(ask, index)).add_done_callback(requests[index].put)
            while True:
                messages = [queue.get() for queue in requests]
                if results := [x.result() for x in messages if isinstance(x, Future)]:
                    assert len(results) == len(learners), "all learners make the same calls"
                    return results
                for queue, answer in zip(answers, serve(messages), strict=True):
                    queue.put(answer)
        finally:  # release the other learners if one of them or the sampler has failed
            for queue in answers:
                queue.put(CancelledError)

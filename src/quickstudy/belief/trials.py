"""Play belief's trials, each on a new task, and replay them with beliefs worked out anew."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.estimator import Estimator, Transition, running_sums, twice
from quickstudy.belief.networks import LONGEST_REPEATED, Features, Recent
from quickstudy.core.episodes import steps_in_episode
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.tasks import LATER, Task, conditions_at
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.features import action_features
from quickstudy.learning.replay import Replay, Transitions

# The trials of one of `belief`'s iterations. Each is on a new task.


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


# Rewards and values in units that suit a critic, whatever units the plant pays in.
# A plant that runs away costs thousands of times what a good controller leaves to gain. So the
# units follow the latest trials as those improve, and far below zero a critic gives a value's
# logarithm.

_GOOD, _USUAL = 0.9, 0.6  # quantiles: of the reward, and of its distance from zero
_ZERO_RATE, _SIZE_RATE = 0.1, 0.15  # the share of the way that an iteration goes
_USUAL_VALUE = 4  # of that distance at every step
_LEAST_SIZE = 0.03  # of the first; under it, exploring costs many units, and learning cycles
_LOWEST_OUTPUT = -30  # sinh would soon overflow


class RewardUnits(NamedTuple):
    """Zero is a good step's reward, so values are small where the policy has to be precise."""

    zero: Float[AnyArray, ""]
    size: Float[AnyArray, ""]  # 0 until rewards differ
    first_size: Float[AnyArray, ""]
    best: Float[AnyArray, ""]  # of all rewards so far

    @classmethod
    def empty(cls) -> "RewardUnits":
        return cls(*(np.zeros((), np.float32) for _ in cls._fields))

    def after(self, rollout: Rollout, gamma: float) -> "RewardUnits":
        rewards = rollout.reward[rollout.valid].astype(float)
        zero, best = np.quantile(rewards, _GOOD, method="nearest"), rewards.max()
        if self.size:
            zero, best = self.zero + _ZERO_RATE * (zero - self.zero), max(best, self.best)
        distances = np.abs(_shifted(rewards, rollout.terminated[rollout.valid], zero, gamma))
        usual = np.quantile(distances, _USUAL) or distances.mean()
        size = usual / (1 - gamma) / _USUAL_VALUE or self.size
        # Values above zero are not compressed, so a rare prize must stay within the unit.
        size = max(size, best - zero, _LEAST_SIZE * self.first_size)
        if self.size:
            size = self.size * (size / self.size) ** _SIZE_RATE
        return RewardUnits(
            *(np.array(x, "f4") for x in (zero, size, self.first_size or size, best))
        )

    def __call__(
        self, reward: Float[Array, " rows"], terminated: Bool[Array, " rows"], gamma: float
    ) -> Float[Array, " rows"]:
        return _shifted(reward, terminated, self.zero, gamma) / jnp.where(self.size, self.size, 1)


def value_of(output: Float[Array, "*rows"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The value that a critic's output stands for, and its slope there."""
    below = jnp.where(output > 0, 0, jnp.maximum(output, _LOWEST_OUTPUT))
    return jnp.where(output > 0, output, jnp.sinh(below)), jnp.cosh(below)


def _shifted(reward: AnyArray, terminated: AnyArray, zero: AnyArray, gamma: float) -> AnyArray:
    """The endless zeros after a termination are shifted too, so no policy gains by the shift."""
    return reward - zero - terminated * zero * gamma / (1 - gamma)


# `belief`'s replay: whole trials go in, and come out with the beliefs that it would have now.


class View(NamedTuple):
    """What the policy acts on."""

    situation: Float[Array, "rows situation"]
    belief: Float[Array, "rows belief"]
    mask: Float[Array, "rows flags"] | None


class Steps(NamedTuple):
    """Trial after trial, as the networks take them."""

    now: View
    next: View  # the true successor's, also at a time limit
    transition: Transition
    reward: Float[Array, " rows"]
    discount: Float[Array, " rows"]  # zero after a termination, or a time limit that a clock shows
    task: Float[Array, "rows task"]
    begins: Bool[Array, " rows"]  # a trial
    sums: Float[Array, "rows 2 channels"] | None  # of the evidence before the step


def with_trials(replay: Replay, trials: Rollout) -> Replay:
    """`trials` are [trials, T], with each one's task in `info`. Each counts as one episode."""
    begins = np.broadcast_to(np.arange(trials.valid.shape[1]) == 0, trials.valid.shape)
    recent = {name: trials.extras[name] for name in Recent._fields if name in trials.extras}
    info = {
        **trials.info,
        **recent,
        "begins": begins,
        "ended": trials.terminated | trials.truncated,
        "is_over": trials.terminated | (trials.truncated & has_clock(trials)),
    }
    kept = trials._replace(first=begins, info=info, extras={}, memory=None)
    in_one_ring = jax.tree.map(lambda x: np.asarray(x)[trials.valid][None], kept)
    return replay.added(in_one_ring, np.zeros(1, int))


def has_clock(trials: Rollout) -> bool:
    """Whether an observation counts the steps.

    Then no state past the time limit is ever trained, so that has to be an end (Pardo et al. 2018).
    """
    changes = (trials.final_obs - trials.obs)[trials.valid]
    starts = trials.obs[trials.valid & trials.first]
    is_steady = np.isclose(changes, changes[:1], rtol=0.01, atol=0).all(axis=0) & (changes[0] != 0)
    return bool((is_steady & (starts == starts[:1]).all(axis=0)).any())


def replayed(
    replay: Replay,
    rows: int,
    rng: np.random.Generator,
    features: Features,
    estimator: Estimator | None,
    units: RewardUnits,
    gamma: float,
) -> tuple[Steps, int]:
    """Random trials, repeated to fill `rows` if they are few, and how many rows are no repeat."""
    rings, places = replay.whole_episodes(rng, rows)
    filled = np.resize(rings, rows), np.resize(places, rows)
    stored = replay.transitions(*filled), replay.info(*filled)
    return _as_steps(*stored, features, estimator, units, gamma), len(places)


@partial(jax.jit, static_argnames="gamma")
def _as_steps(
    stored: Transitions,
    info: dict[str, Array],
    features: Features,
    estimator: Estimator | None,
    units: RewardUnits,
    gamma: float,
) -> Steps:
    def one(
        step: Transitions, recent: Recent, ended: Bool[Array, ""]
    ) -> tuple[View, View, Transition]:
        action = action_features(features.action_space, step.action)
        after = recent.after(action, features.change(step.obs, step.final_obs), step.reward)
        now, following = (
            View(features.situation(obs, history), features.told(obs), features.mask(obs))
            for obs, history in ((step.obs, recent), (step.final_obs, after))
        )
        outcome = features.outcome(recent, after, ended)
        return now, following, Transition(now.situation, action, outcome, ended)

    recent, axis = features.no_history(), None
    if features.remembers:
        recent, axis = Recent(*(info[name] for name in Recent._fields)), 0
    now, following, transitions = jax.vmap(one, (0, axis, 0))(stored, recent, info["ended"])
    sums: Array | None = None
    if estimator is not None:
        start = jnp.asarray(estimator.memory.initial_state())
        terms = jax.vmap(estimator.memory.terms)(transitions.evidence(info["begins"]).inputs)
        sums, after = running_sums(start, terms, info["begins"])
        belief = jax.vmap(lambda each: estimator.posterior(each).vector())
        now, following = now._replace(belief=belief(sums)), following._replace(belief=belief(after))
        if not features.crosses_episodes:
            # Its trials have one episode, but a controller keeps its evidence for the next. So
            # the estimator learns from every other trial as if that were a second episode.
            again = twice(terms, info["begins"], after)
            is_second = (jnp.cumsum(info["begins"]) % 2 == 1) & ~info["begins"]
            sums = jnp.where(is_second[:, None, None], jnp.roll(again, 1, axis=0), sums)
    reward, discount = units(stored.reward, stored.terminated, gamma), gamma * ~info["is_over"]
    return Steps(now, following, transitions, reward, discount, info["task"], info["begins"], sums)


# `--worst-case`: which replayed steps the policy and the critics learn from.
# Learning from the worst tasks alone collapses, so they are weighted instead, and the tasks that
# are played stay as they are (after Greenberg et al. 2023).


def row_chances(steps: Steps, rows: int, worst_share: float | None) -> np.ndarray | None:
    """For each of the first `rows`. Half goes to the worst tasks, and half to all alike.

    A task is judged by a fit of the reward to θ, since a trial may also be bad by its start or by
    luck, and favouring those would bias the critics.
    """
    if worst_share is None:
        return None
    task = np.asarray(steps.task if steps.task.shape[1] else steps.now.belief, float)[:rows]
    features = np.hstack([np.ones((rows, 1)), task, task**2])
    expected = features @ np.linalg.lstsq(features, np.asarray(steps.reward)[:rows])[0]
    is_worst = expected <= np.quantile(expected, worst_share)
    return (1 / rows + is_worst / is_worst.sum()) / 2

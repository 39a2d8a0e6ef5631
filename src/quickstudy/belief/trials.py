"""Training data: play trials, store them, and replay them with their beliefs recomputed.

A trial is one or more episodes on one task, through which the actor keeps its memory.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.constraints import margins
from quickstudy.belief.estimator import Estimator, Transition, running_sums, sums_to_learn_from
from quickstudy.belief.networks import Features, Recent
from quickstudy.belief.tuning import TUNING
from quickstudy.core.episodes import steps_in_episode
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.tasks import LATER, Task, conditions_at
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.learning.arrays import as_rows, tree_where
from quickstudy.learning.features import action_features
from quickstudy.learning.replay import Replay, Transitions
from quickstudy.sampling.jax_setup import quick_jit

_PLANT = "plant/"  # before the plant's `info` fields, to keep them apart from the learner's own


class Schedule(NamedTuple):
    """The trials of one iteration: whole ones, and short ones that show more tasks."""

    steps: int  # the fewest in the iteration
    quota: int  # episodes in a whole trial
    rows: int  # steps in a whole trial
    trials: int
    short_rows: int
    short_trials: int

    @classmethod
    def of(cls, steps: int, horizon: int) -> "Schedule":
        repeats = max(2, math.ceil(TUNING.min_trial_steps / horizon))
        quota = repeats if horizon <= TUNING.max_repeated_horizon else 1
        rows = quota * horizon
        short_rows = max(TUNING.min_short_trial_steps, horizon // TUNING.short_trial_divisor)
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
    """Rounded up to an even number, so that two workers share the trials equally."""
    return 2 * max(math.ceil(trials / 2), 1)


def played(
    schedule: Schedule,
    collect: Collect,
    actor: Actor,
    features: Features,
    vectors: Callable[[Sequence[Task]], np.ndarray],
    key: PRNGKeyArray,
) -> list[Rollout]:
    """The whole trials, and then any short ones: [trials, T].

    `info` gains each step's θ, its `Recent`, and its margin from each limit.
    """
    keys = map(partial(jax.random.fold_in, key), itertools.count())

    def play(trials: int, rows: int) -> Rollout:
        tasks = collect.draw(trials, next(keys))
        found = collect.episodes(actor, tasks, next(keys), slots=1, quota=schedule.quota, rows=rows)
        found = as_rows(found._replace(memory=None))
        if LATER in tasks[0]:  # the conditions change within an episode
            steps = zip(tasks, steps_in_episode(found).tolist(), strict=True)
            truths = [vectors([conditions_at(task, step) for step in own]) for task, own in steps]
        else:
            truths = [*vectors(tasks)[:, None].repeat(rows, axis=1)]
        info = {_PLANT + name: values for name, values in found.info.items()}
        if limits := features.specifications.soft_limits:
            info["margin"] = margins(limits, found)
        if features.keeps_history:
            recent = _recent(features, found._replace(info={}, extras={}))
            info |= {name: np.asarray(x) for name, x in recent._asdict().items()}
        return found._replace(info=info | {"task": np.array(truths)})

    short = [play(schedule.short_trials, schedule.short_rows)] if schedule.short_trials else []
    whole = [play(schedule.trials, schedule.rows)]
    while sum(each.valid.sum() for each in (*whole, *short)) < schedule.steps:  # early endings
        whole.append(play(schedule.trials, schedule.rows))
    return [jax.tree.map(lambda *each: np.concatenate(each), *whole), *short]


@quick_jit
@partial(jax.vmap, in_axes=(None, 0))
def _recent(features: Features, trial: Rollout) -> Recent:
    """Before each step. It is worked out afterwards, so that any actor's trials can be replayed."""

    def step(recent: Recent, row: Rollout) -> tuple[Recent, Recent]:
        recent = tree_where(row.first, features.no_history(), recent)
        action = action_features(features.action_space, row.action)
        return recent.after(action, features.change(row.obs, row.final_obs), row.reward), recent

    return jax.lax.scan(step, features.no_history(), trial)[1]


def with_trials(replay: Replay, trials: Rollout) -> Replay:
    """Store what `played` gave. To the replay buffer, each trial is one episode.

    The stored action is the one that was applied to the plant, whoever chose it.
    """
    begins = np.broadcast_to(np.arange(trials.valid.shape[1]) == 0, trials.valid.shape)
    info = {
        **trials.info,
        "begins": begins,
        "ended": trials.terminated | trials.truncated,
        "is_over": trials.terminated | (trials.truncated & has_clock(trials)),
    }
    rows = trials._replace(first=begins, info=info, extras={}, memory=None)
    in_one_ring = jax.tree.map(lambda x: np.asarray(x)[trials.valid][None], rows)
    return replay.added(in_one_ring, np.zeros(1, int))


def has_clock(trials: Rollout) -> bool:
    """Whether an observation counts the steps.

    No state past the time limit is then trained, so the limit is terminal (Pardo et al. 2018).
    """
    changes = (trials.final_obs - trials.obs)[trials.valid]
    starts = trials.obs[trials.valid & trials.first]
    is_steady = np.isclose(changes, changes[:1], rtol=0.01, atol=0).all(axis=0) & (changes[0] != 0)
    return bool((is_steady & (starts == starts[:1]).all(axis=0)).any())


class RewardUnits(NamedTuple):
    """An offset and a scale that suit rewards to a critic, whatever units the plant pays in."""

    zero: Float[AnyArray, ""]
    size: Float[AnyArray, ""]  # 0 until rewards differ
    first_size: Float[AnyArray, ""]
    best: Float[AnyArray, ""]  # of all rewards so far

    @classmethod
    def empty(cls) -> "RewardUnits":
        return cls(*(np.zeros((), np.float32) for _ in cls._fields))

    def after(self, rollout: Rollout, gamma: float, quantile: float) -> "RewardUnits":
        rewards = rollout.reward[rollout.valid].astype(float)
        zero = np.quantile(rewards, TUNING.reward_zero_quantile, method="nearest")
        best = rewards.max()
        if self.size:
            zero = self.zero + TUNING.reward_zero_rate * (zero - self.zero)
            best = max(best, self.best)
        distances = np.abs(_shifted(rewards, rollout.terminated[rollout.valid], zero, gamma))
        typical = np.quantile(distances, quantile) or distances.mean()
        size = typical / (1 - gamma) / TUNING.typical_value or self.size
        # Values above zero are not compressed, so a rare high reward must stay within the unit.
        size = max(size, best - zero, TUNING.min_reward_size_share * self.first_size)
        if self.size:
            size = self.size * (size / self.size) ** TUNING.reward_size_rate
        return RewardUnits(
            *(np.array(x, "f4") for x in (zero, size, self.first_size or size, best))
        )

    def typical(self, gamma: float) -> Any:
        """A typical reward's distance from zero, in the plant's units."""
        return (self.size + (self.size == 0)) * (1 - gamma) * TUNING.typical_value

    def __call__(
        self, reward: Float[Array, " rows"], terminated: Bool[Array, " rows"], gamma: float
    ) -> Float[Array, " rows"]:
        return _shifted(reward, terminated, self.zero, gamma) / jnp.where(self.size, self.size, 1)


def _shifted(reward: AnyArray, terminated: AnyArray, zero: AnyArray, gamma: float) -> AnyArray:
    """The zero rewards after a termination are shifted too, so the best policy stays the same."""
    return reward - zero - terminated * zero * gamma / (1 - gamma)


class View(NamedTuple):
    """What the policy acts on."""

    situation: Float[Array, "rows situation"]
    belief: Float[Array, "rows belief"]
    mask: Float[Array, "rows flags"] | None
    window: tuple[Array, ...] | None = (
        None  # for the critics: the action's bounds, if it has limits
    )

    @property
    def inputs(self) -> Float[Array, "rows inputs"]:
        return jnp.concatenate([self.situation, self.belief], axis=-1)


class Response(NamedTuple):
    """How the plant answered a step, which is what the model learns."""

    before: Float[Array, "rows history"]
    after: Float[Array, "rows history"]
    change: Float[Array, "rows obs"]  # standardized
    reward: Float[Array, " rows"]  # from the zero of `RewardUnits`, in typical distances from it
    zero: Float[Array, " rows"]  # in the same unit; a termination forgoes it from then on
    terminated: Bool[Array, " rows"]


class Steps(NamedTuple):
    """Replayed steps, trial after trial, as the losses take them."""

    now: View
    next: View  # the true successor's, also at a time limit
    transition: Transition
    reward: Float[Array, " rows"]  # in `RewardUnits`
    discount: Float[Array, " rows"]  # zero after a termination, or a time limit that a clock shows
    task: Float[Array, "rows task"]  # θ
    begins: Bool[Array, " rows"]  # true at a trial's first step
    sums: Float[Array, "rows 2 channels"] | None  # of the evidence before the step
    info: Mapping[str, Float[Array, "rows ..."]] = {}  # the plant's raw fields of `Plan.info`
    response: Response | None = None  # if there is a model
    margin: Float[Array, "rows limits"] | None = None  # after the step, if there are limits
    last: tuple[Array, Array] | None = None  # with an `Envelope`: the action before, and if any


class Sample(NamedTuple):
    """Random trials as they are stored, repeated to fill a fixed size if they are few."""

    stored: Transitions
    info: dict[str, Any]
    rows: int  # so many are distinct

    @classmethod
    def of(
        cls, replay: Replay, size: int, rng: np.random.Generator, features: Features
    ) -> "Sample":
        rings, places = replay.whole_episodes(rng, size, features.long_history * TUNING.recency)
        filled = np.resize(rings, size), np.resize(places, size)
        return cls(replay.transitions(*filled), replay.info(*filled), len(places))


@partial(quick_jit, static_argnames=("gamma", "jump_period"))
def as_steps(
    stored: Transitions,
    info: dict[str, Array],
    features: Features,
    estimator: Estimator | None,
    units: RewardUnits,
    gamma: float,
    jump_period: int = 0,
) -> Steps:
    def one(
        step: Transitions, recent: Recent, ended: Bool[Array, ""]
    ) -> tuple[View, View, Transition, Response | None]:
        action = action_features(features.action_space, step.action)
        after = recent.after(action, features.change(step.obs, step.final_obs), step.reward)
        now, successor = (
            View(features.situation(obs, history), features.told(obs), features.mask(obs))
            for obs, history in ((step.obs, recent), (step.final_obs, after))
        )
        outcome = features.outcome(recent, after, ended)
        response = None
        if features.long_history:
            unit = units.typical(gamma)
            response = Response(
                features.history(step.obs, recent),
                features.history(step.final_obs, after),
                features.changes.standardized(after.changes[0]),
                (step.reward - units.zero) / unit,
                units.zero / unit,
                jnp.asarray(step.terminated),
            )
        return now, successor, Transition(now.situation, action, outcome, ended), response

    recent, axis = features.no_history(), None
    if features.keeps_history:
        recent, axis = Recent(*(info[name] for name in Recent._fields)), 0
    now, successor, transitions, responses = jax.vmap(one, (0, axis, 0))(
        stored, recent, info["ended"]
    )
    sums: Array | None = None
    if estimator is not None:
        start = jnp.asarray(estimator.memory.initial_state())
        evidence = jax.vmap(estimator.memory.encode)(transitions.inputs)
        sums, after = running_sums(start, evidence, info["begins"])
        belief = jax.vmap(lambda each: estimator.posterior(each).vector())
        now, successor = now._replace(belief=belief(sums)), successor._replace(belief=belief(after))
        repeats = not features.crosses_episodes
        sums = sums_to_learn_from(evidence, info["begins"], sums, after, repeats, jump_period)
    reward, discount = units(stored.reward, stored.terminated, gamma), gamma * ~info["is_over"]
    plant = {name.removeprefix(_PLANT): x for name, x in info.items() if name.startswith(_PLANT)}
    task, begins = info["task"], info["begins"]
    found = Steps(
        now, successor, transitions, reward, discount, task, begins, sums, plant, responses
    )
    last = (
        (jnp.roll(stored.action, 1, axis=0), ~begins) if features.specifications.envelope else None
    )
    return found._replace(margin=info.get("margin"), last=last)


def row_chances(steps: Steps, rows: int, worst_share: float | None) -> np.ndarray | None:
    """`--worst-case`: the chance of sampling each row. Half goes to the worst tasks.

    Training on the worst tasks alone collapses, so they are weighted (after Greenberg et al. 2023).
    Tasks are ranked by a fit of the reward to θ: favouring unlucky trials would bias the critics.
    """
    if worst_share is None:
        return None
    task = np.asarray(steps.task if steps.task.shape[1] else steps.now.belief, float)[:rows]
    features = np.hstack([np.ones((rows, 1)), task, task**2])
    expected = features @ np.linalg.lstsq(features, np.asarray(steps.reward)[:rows])[0]
    is_worst = expected <= np.quantile(expected, worst_share)
    return (1 / rows + is_worst / is_worst.sum()) / 2

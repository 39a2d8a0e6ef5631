"""What SAC, TD3, DDPG and DQN share: a few steps in each environment, then the updates for them."""

import math
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, UInt

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect, Goals
from quickstudy.core.types import AnyArray, Metrics, Percept, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras, RandomActor
from quickstudy.learning.arrays import as_rows, host_rng
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.replay import Replay, row_bytes
from quickstudy.learning.updates import Report, mean_report, repeated
from quickstudy.methods.off_policy import batches, hindsight
from quickstudy.methods.off_policy.batches import Batch, ReplayOptions, Scales
from quickstudy.methods.options import NonAdapting
from quickstudy.methods.streams import EpisodeStatistics, task_turn, tasks_of_turn

Update = Callable[[Any, Any, Batch], tuple[Any, Report]]  # of the options, a learner and a batch

_HINDSIGHT_GOALS = 4
_FEWEST_PROBED_STEPS = 200  # and an episode in each environment, before the goal is checked


@dataclass(frozen=True, kw_only=True)
class OffPolicy(NonAdapting, ReplayOptions):
    num_envs: int = option(4, "environments that run side by side", at_least=1, at_most=100_000)
    warmup_steps: int = option(1000, "steps of random actions before any update", at_least=0)
    update_every: int = option(40, "steps, of all environments, between updates", at_least=1)
    overlap: bool = option(True, "collect while it updates, with the policy from before that")
    iteration_steps: int = option(1000, "steps in an iteration", at_least=1)
    her: bool = option(False, "also replay steps with goals that were reached (hindsight)")
    her_strategy: hindsight.Strategy | None = option(
        None, "which of its episode's goals a step gets (default: future)"
    )
    her_goals: float | None = option(
        None, f"relabelled steps for each real one (default: {_HINDSIGHT_GOALS})", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.her_strategy or self.her_goals) and not self.her:
            raise InputError("--her-strategy and --her-goals need --her.")
        if self.buffer_size < self.num_envs:
            raise InputError(f"--buffer-size must be at least --num-envs, {self.num_envs}.")

    def plan(self, spec: Spec) -> Plan:
        rows = math.prod(_sizes(self))
        rollouts = 2 * self.num_envs * _sizes(self)[1] * row_bytes(spec)
        return Plan(
            self.num_envs,
            episodes=1,
            stages=0,
            memory_bytes=batches.learner_bytes(self, spec, self.batch_size) + 4 * rollouts,
            rows=rows,
            iterations=100,
            replay_bytes=(self.buffer_size + self.num_envs * rows) * row_bytes(spec),
            hindsight=self.her,
        )


class SometimesRandom(NamedTuple):
    """ε-greedy. With a `chance` of 1 it is the random warm-up."""

    actor: Actor
    random: RandomActor
    chance: Float[AnyArray, ""]

    def initial_memory(self) -> Any:
        return self.actor.initial_memory()

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> tuple[Action, Any, Extras]:
        own_key, random_key, coin_key = jax.random.split(key, 3)
        action, memory, extras = self.actor.act(memory, percept, own_key)
        random, *_ = self.random.act(None, percept, random_key)
        return jnp.where(jax.random.uniform(coin_key) < self.chance, random, action), memory, extras


class BackgroundUpdater:
    """Runs updates in a thread, while the caller collects steps and gathers the next samples.

    What each update is given never depends on timing. `executor` must have one thread.
    """

    def __init__(self, executor: Executor, update: Any, settings: Any, learner: Any) -> None:
        arrays, self._structure = jax.tree.flatten(learner)
        self._executor, self._updates = executor, _compiled(update, settings, self._structure)
        self._arrays: Future[list[Any]] = executor.submit(lambda: arrays)
        self.reports: list[Report] = []

    @property
    def latest(self) -> Callable[[], Any]:
        """A function that waits for the updates queued so far, and returns the learner."""
        arrays = self._arrays
        return lambda: jax.tree.unflatten(self._structure, arrays.result())

    def learn(self, shared: Any, gather: Callable[[], Any], block: int, count: int) -> None:
        """As `updates.learn`, but it returns before the last block has run."""
        for done in range(0, count, block):
            activity.advance()
            before, taken = self._arrays, np.int32(min(block, count - done))
            self._arrays = self._executor.submit(self._run, before, shared, gather(), taken)
            before.result()  # back-pressure, so that samples do not pile up

    def _run(self, before: Future[list[Any]], shared: Any, samples: Any, taken: np.int32) -> Any:
        arrays, report = self._updates(before.result(), shared, samples, taken)
        self.reports.append({"updates": taken} | report)
        return arrays


@lru_cache(maxsize=16)
def _compiled(update: Any, settings: Any, structure: Any) -> Callable[..., Any]:
    """`repeated` on a flat list: a call may be one update, and modules are slow to flatten."""

    def updates(arrays: list[Any], *rest: Any) -> tuple[list[Any], Report]:
        learner, report = repeated(update, settings, structure.unflatten(arrays), *rest)
        return jax.tree.leaves(learner), report

    return jax.jit(updates)


class State(NamedTuple):
    learner: Any
    scales: Scales
    replay: Replay
    reward_range: Float[AnyArray, " 2"]  # the extremes of the rewards that HER has replayed
    statistics: EpisodeStatistics
    task_seed: UInt[AnyArray, " words"]
    collections: Int[AnyArray, ""]


def initial_state(options: OffPolicy, spec: Spec, learner: Any, key: PRNGKeyArray) -> State:
    rings, spare = options.num_envs, math.prod(_sizes(options))
    return State(
        learner,
        Scales.empty(spec),
        Replay.empty(spec.observation, rings, options.buffer_size // rings, spare),
        np.zeros(2, np.float32),
        EpisodeStatistics.empty(rings),
        np.asarray(jax.random.key_data(key)),
        np.zeros((), np.int64),
    )


def iterate(
    options: OffPolicy,
    state: State,
    collect: Collect,
    key: PRNGKeyArray,
    explorer: Callable[[State], Actor],
    update: Update,
    chance: Callable[[int], float] = lambda steps: 0.0,
) -> tuple[State, Metrics]:
    """`chance` maps the steps since the warm-up to the probability of a random action."""
    (collections, rows), spec, rng = _sizes(options), collect.spec, host_rng(key)
    goals: Goals | None = collect.goals if options.her else None  # type: ignore[attr-defined]
    drawn_for = None
    scores, uniform = [], RandomActor(spec)
    settings = (update, options, ObservationLayout.of(spec.observation))
    with ThreadPoolExecutor(1) as executor:
        updater = BackgroundUpdater(executor, _update_on_sample, settings, state.learner)
        lagging = updater.latest
        for rows_key in jax.random.split(key, collections):
            if (turn := task_turn(collect, rows, state.collections)) != drawn_for:
                tasks = tasks_of_turn(collect, options.num_envs, state.task_seed, turn, key)
                drawn_for = turn
            before = _steps_past_warm_up(options, state)
            random: Any = np.float32(1 if before < 0 else chance(before))
            state = state._replace(learner=lagging() if options.overlap else updater.latest())
            actor = SometimesRandom(explorer(state), uniform, random)
            rollout = as_rows(collect.rows(actor, tasks, rows_key, slots=1, rows=rows))

            state, lagging = _store(options, state, spec, rollout, goals), updater.latest
            due = batches.updates_due(options, before, _steps_past_warm_up(options, state))
            state = _queue_updates(updater, options, state, spec, goals, due, rng)
            scores.append(rollout._replace(obs=None, final_obs=None, memory=None))
    state = state._replace(learner=updater.latest())

    statistics, metrics = state.statistics.after(
        jax.tree.map(lambda *x: np.concatenate(x, axis=1), *scores)
    )
    return state._replace(statistics=statistics), metrics | mean_report(updater.reports)


def _sizes(options: OffPolicy) -> tuple[int, int]:
    """The collections of an iteration, and the rows of a collection."""
    rows = math.ceil(options.update_every / options.num_envs)
    return math.ceil(options.iteration_steps / (rows * options.num_envs)), rows


def _steps_past_warm_up(options: OffPolicy, state: State) -> int:
    return int(state.replay.written.sum()) - options.warmup_steps


def _store(
    options: OffPolicy, state: State, spec: Spec, rollout: Rollout, goals: Goals | None
) -> State:
    warm_up = _steps_past_warm_up(options, state) < 0 or not state.scales.rewards.rows
    scales = state.scales.after(options, spec, rollout, warm_up)
    replay = state.replay.added(rollout, np.arange(options.num_envs))
    if goals is not None:
        hindsight.require_true_relabelling(rollout, goals)
        enough = max(options.num_envs * spec.horizon, _FEWEST_PROBED_STEPS)
        if state.replay.written.sum() < enough <= replay.written.sum():
            hindsight.require_goal_to_matter(replay, goals)
        reached = rollout._replace(obs=hindsight.with_reached_goals(rollout.final_obs, goals))
        scales = scales.after(options, spec, reached, warm_up=False)
    return state._replace(scales=scales, replay=replay, collections=np.array(state.collections + 1))


def _queue_updates(
    updater: BackgroundUpdater,
    options: OffPolicy,
    state: State,
    spec: Spec,
    goals: Goals | None,
    count: int,
    rng: np.random.Generator,
) -> State:
    steps, size = options.num_envs * _sizes(options)[1], options.batch_size
    block, reward_range = batches.block_size(options, spec, steps, size), state.reward_range

    def gather() -> Any:
        nonlocal reward_range
        rows = state.replay.uniform_rows(rng, block * size)
        if goals is None:
            batch = state.replay.transitions(*rows)
        else:
            ratio = options.her_goals or _HINDSIGHT_GOALS
            strategy = options.her_strategy or "future"
            share = ratio / (ratio + 1)
            batch = hindsight.relabelled(
                state.replay, *rows, goals, strategy, share, spec.horizon, rng
            )
            rewards = np.append(batch.reward, reward_range)
            reward_range = np.array([rewards.min(), rewards.max()])
        noise = rng.standard_normal((block * size, 2, batch.action.shape[1]), np.float32)
        blocks = jax.tree.map(lambda x: x.reshape(block, size, *x.shape[1:]), (batch, noise))
        return *blocks, np.tile(reward_range, (block, 1))

    updater.learn(state.scales, gather, block, count)
    return state._replace(reward_range=reward_range)


def _update_on_sample(settings: Any, learner: Any, scales: Scales, sample: Any) -> Any:
    (update, options, layout), (steps, noise, reward_range) = settings, sample
    batch = batches.batch_of(options, layout, scales, steps, noise)
    if options.her and options.gamma < 1:  # no return lies outside these
        batch = batch._replace(
            limits=reward_range * scales.reward_scale(options) / (1 - options.gamma)
        )
    return update(options, learner, batch)

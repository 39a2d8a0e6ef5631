"""What SAC, TD3, DDPG and DQN share: a few steps in each environment, then the updates for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.actors.basic import RandomActor
from quickstudy.actors.exploration import SometimesRandom
from quickstudy.algorithms.held_tasks import task_turn, tasks_of_turn
from quickstudy.algorithms.off_policy import learning
from quickstudy.algorithms.off_policy.learning import Batch, ReplayOptions, Report, Scales
from quickstudy.algorithms.tally import Tally
from quickstudy.core.errors import InputError, warn
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect, Goals
from quickstudy.core.types import Array, Key, Metrics, Plan, Rollout, Spec
from quickstudy.data import hindsight
from quickstudy.data.replay import Replay, row_bytes
from quickstudy.nets.senses import Senses
from quickstudy.nets.tower import as_rows
from quickstudy.ops.host_random import host_rng

Update = Callable[[Any, Any, Batch], tuple[Any, Report]]  # of the options, a learner and a batch

_HINDSIGHT_GOALS = 4


@dataclass(frozen=True, kw_only=True)
class CycleOptions(ReplayOptions):
    num_envs: int = option(4, "environments that run side by side", at_least=1, at_most=100_000)
    warmup_steps: int = option(1000, "steps of random actions before any update", at_least=0)
    update_every: int = option(40, "steps, of all environments, between updates", at_least=1)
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


class State(NamedTuple):
    learner: Any
    scales: Scales
    replay: Replay
    reward_range: Array  # of all that hindsight has replayed
    tally: Tally
    task_seed: Array
    collections: Array


def plan(options: CycleOptions, spec: Spec) -> Plan:
    rows = math.prod(_sizes(options))
    rollouts = 2 * options.num_envs * _sizes(options)[1] * row_bytes(spec)
    return Plan(
        options.num_envs,
        episodes=1,
        stages=0,
        memory_bytes=learning.learner_bytes(options, spec, options.batch_size) + 4 * rollouts,
        rows=rows,
        iterations=100,
        replay_bytes=(options.buffer_size + options.num_envs * rows) * row_bytes(spec),
        hindsight=options.her,
    )


def initial_state(options: CycleOptions, spec: Spec, learner: Any, key: Key) -> State:
    lanes, spare = options.num_envs, math.prod(_sizes(options))
    return State(
        learner,
        Scales.empty(spec),
        Replay.empty(spec.observation, lanes, options.buffer_size // lanes, spare),
        np.zeros(2, np.float32),
        Tally.empty(lanes),
        np.asarray(jax.random.key_data(key)),
        np.zeros((), np.int64),
    )


def iterate(
    options: CycleOptions,
    state: State,
    collect: Collect,
    key: Key,
    explorer: Callable[[State], Actor],
    update: Update,
    chance: Callable[[int], float] = lambda steps: 0.0,
) -> tuple[State, Metrics]:
    """`chance` gives that of a random action, from the steps since the warm-up."""
    (collections, rows), spec, rng = _sizes(options), collect.spec, host_rng(key)
    goals: Goals | None = collect.goals if options.her else None  # type: ignore[attr-defined]
    drawn_for = None
    scores, reports, wrong_rewards, uniform = [], [], 0, RandomActor(spec)
    state = state._replace(learner=learning.working_copy(state.learner))
    for rows_key in jax.random.split(key, collections):
        if (turn := task_turn(collect, rows, state.collections)) != drawn_for:
            tasks = tasks_of_turn(collect, options.num_envs, state.task_seed, turn, key)
            drawn_for = turn
        before = _steps_past_warm_up(options, state)
        random: Array = np.float32(1 if before < 0 else chance(before))
        actor = SometimesRandom(explorer(state), uniform, random)
        rollout = as_rows(collect.rows(actor, tasks, rows_key, slots=1, rows=rows))

        state = _remembered(options, state, spec, rollout, goals)
        due = learning.updates_due(options, before, _steps_past_warm_up(options, state))
        state, report = _learned(options, state, spec, update, goals, due, rng)
        scores.append(rollout._replace(obs=None, final_obs=None, memory=None))
        reports += report
        wrong_rewards += 0 if goals is None else hindsight.wrong_rewards(rollout, goals)

    # One may differ because a goal on the very edge of its tolerance was rounded to float32.
    if wrong_rewards > 1:
        warn(
            "compute_reward does not give the rewards that step pays, so --her learns from wrong "
            "ones. It may depend only on its arguments, and on numbers in info."
        )
    tally, metrics = state.tally.after(jax.tree.map(lambda *x: np.concatenate(x, axis=1), *scores))
    return state._replace(tally=tally), metrics | learning.mean_report(reports)


def _sizes(options: CycleOptions) -> tuple[int, int]:
    """The collections of an iteration, and the rows of a collection."""
    rows = math.ceil(options.update_every / options.num_envs)
    return math.ceil(options.iteration_steps / (rows * options.num_envs)), rows


def _steps_past_warm_up(options: CycleOptions, state: State) -> int:
    return int(state.replay.written.sum()) - options.warmup_steps


def _remembered(
    options: CycleOptions, state: State, spec: Spec, rollout: Rollout, goals: Goals | None
) -> State:
    warm_up = _steps_past_warm_up(options, state) < 0 or not state.scales.rewards.rows
    scales = state.scales.after(options, spec, rollout, warm_up)
    if goals is not None:
        reached = rollout._replace(obs=hindsight.with_reached_goals(rollout.final_obs, goals))
        scales = scales.after(options, spec, reached, warm_up=False)
    replay = state.replay.added(rollout, np.arange(options.num_envs))
    return state._replace(scales=scales, replay=replay, collections=np.array(state.collections + 1))


def _learned(
    options: CycleOptions,
    state: State,
    spec: Spec,
    update: Update,
    goals: Goals | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[State, list[Report]]:
    steps, size = options.num_envs * _sizes(options)[1], options.batch_size
    block, reward_range = learning.block_size(options, spec, steps, size), state.reward_range

    def gather() -> Any:
        nonlocal reward_range
        rows = state.replay.uniform_rows(rng, block * size)
        if goals is None:
            batch = state.replay.transitions(*rows)
        else:
            ratio, strategy = (
                options.her_goals or _HINDSIGHT_GOALS,
                options.her_strategy or "future",
            )
            share = ratio / (ratio + 1)
            batch = hindsight.relabelled(
                state.replay, *rows, goals, strategy, share, spec.horizon, rng
            )
            rewards = np.append(batch.reward, reward_range)
            reward_range = np.array([rewards.min(), rewards.max()])
        noise = rng.standard_normal((block * size, 2, batch.action.shape[1]), np.float32)
        blocks = jax.tree.map(lambda x: x.reshape(block, size, *x.shape[1:]), (batch, noise))
        return *blocks, np.tile(reward_range, (block, 1))

    settings = (update, options, Senses.of(spec.observation))
    learner, reports = learning.learn(
        _update_on_sample, settings, state.learner, state.scales, gather, block, count
    )
    return state._replace(learner=learner, reward_range=reward_range), reports


def _update_on_sample(settings: Any, learner: Any, scales: Scales, sample: Any) -> Any:
    (update, options, senses), (steps, noise, reward_range) = settings, sample
    batch = learning.batch_of(options, senses, scales, steps, noise)
    if options.her and options.gamma < 1:  # no return lies outside these
        batch = batch._replace(
            limits=reward_range * scales.reward_scale(options) / (1 - options.gamma)
        )
    return update(options, learner, batch)

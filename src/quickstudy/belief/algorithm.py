"""belief: estimate the task by supervision, and act on the estimate.

Training knows each trial's true task θ. So an estimator learns a posterior over θ from the steps
so far, by maximum likelihood, and SAC (Haarnoja et al. 2018) learns a policy that is given the
posterior's mean and spread. Both learn from replayed trials. Adapting changes no weight.

The critics see the belief and θ: on θ alone they would be biased for a policy that acts on history
(Baisero and Amato 2022). The policy is kept smooth as in CAPS (Mysore et al. 2021).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.belief.actor import BeliefActor, BeliefState, Explorer
from quickstudy.belief.calibration import (
    Calibration,
    listed_tasks,
    task_spacing,
    warn_of_memorization,
)
from quickstudy.belief.estimator import Estimator
from quickstudy.belief.losses import critic_loss, estimator_loss, policy_loss
from quickstudy.belief.networks import SAC, Critic, Features, SoftPolicy
from quickstudy.belief.trials import (
    RewardUnits,
    Schedule,
    Steps,
    played,
    replayed,
    row_chances,
    with_trials,
)
from quickstudy.belief.tuning import TUNING
from quickstudy.core.episodes import by_episode, score_metrics
from quickstudy.core.options import check_options, option
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, host_rng, tree_where
from quickstudy.learning.replay import Replay, row_bytes
from quickstudy.learning.updates import (
    Report,
    TrainState,
    in_background,
    learn,
    mean_report,
    polyak,
    working_copy,
)


@dataclass(frozen=True, kw_only=True)
class Belief:
    """Estimates the conditions from the steps so far, and acts on that. It needs few steps."""

    capabilities = Capabilities(
        squashes=True,
        images=False,
        masks=True,
        needs_tasks=True,
        reads_tasks=True,
        hides_reward=True,
        samples=False,
        controls={"non-adapting": {"knows": "nothing"}, "oracle": {"knows": "truth"}},
        adapts_to_recorded=True,
    )

    knows: Literal["estimate", "truth", "nothing"] = option(
        "estimate", "truth gives its oracle, and nothing its blind control, which has no memory"
    )
    smoothness: float = option(
        10.0, "cost of changing the action; 0 is for return alone", at_least=0
    )
    worst_case: float | None = option(
        None, "give half of the learning to this worst share of the tasks", above=0, at_most=1
    )
    ignored_observations: tuple[int, ...] = option(
        (), "places in the observation, from 0, that the networks are not shown", at_least=0
    )
    gamma: float | None = option(
        None, "discount (default: 1 - 2/horizon, from 0.9 to 0.97)", at_least=0, at_most=0.9999
    )
    hidden_sizes: tuple[int, ...] = option((128, 128), "widths of the hidden layers", at_least=1)
    learning_rate: float = option(2e-3, "Adam's; the estimator's is up to twice that", above=0)
    batch_size: int = option(128, "replayed steps in an update", at_least=1)
    buffer_size: int = option(1_000_000, "the most steps that are kept for replay", at_least=1)
    updates_per_step: float = option(
        1.0, "updates for each environment step", above=0, at_most=1000
    )
    iteration_steps: int = option(400, "the fewest steps in an iteration", at_least=1)

    def __post_init__(self) -> None:
        check_options(self)

    def plan(self, spec: Spec) -> Plan:
        schedule, adapts = _schedule(self, spec), self.knows == "estimate"
        row, units = 3 * row_bytes(spec), sum(self.hidden_sizes)  # a row has the recent steps too
        networks = 100 * (units + self.batch_size) * (row // 4 + units)
        new_rows = (1 + TUNING.warm_up_iterations) * schedule.most_steps
        return Plan(
            schedule.trials,
            episodes=1,
            stages=int(adapts),
            memory_bytes=networks
            + _replayed_rows(schedule) * (6 * row + 3000)
            + 4 * new_rows * row,
            trial=adapts,
            iterations=75,
            replay_bytes=(self.buffer_size + 2 * new_rows) * row,
            rounds=schedule.quota,
            warm_up_episodes=TUNING.warm_up_iterations * schedule.trials * schedule.quota,
            frugal=True,
            told_task=self.knows == "truth",
            other_steps=schedule.short_steps,
            fewest_steps=schedule.steps,
        )

    def init(self, spec: Spec, key: PRNGKeyArray) -> "State":
        return initial_state(self, spec, key)

    def iterate(
        self, state: "State", collect: Collect, key: PRNGKeyArray
    ) -> tuple["State", Metrics]:
        return iterate(self, state, collect, key)

    def adapt(
        self, state: "State", collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> "State":
        """Play one episode, and keep its evidence."""
        episodes = collect.episodes(self.actor(state), tasks, key, slots=1)
        return self._adapt_to_recorded(state, as_rows(episodes))

    def actor(self, state: "State", deterministic: bool = False) -> BeliefActor:
        networks = state.sac.average_policy, state.estimation and state.estimation.average
        calibration = state.calibration.trust, state.calibration.usual_surprise
        return BeliefActor(state.features, *networks, *calibration, state.start)

    def _adapt_to_recorded(self, state: "State", episodes: Rollout) -> "State":
        start, count = state.start, len(episodes.valid)
        if isinstance(start, BeliefState):
            start = PerTask(jax.tree.map(lambda x: np.repeat(x[None], count, axis=0), start))
        steps = episodes._replace(extras={}, memory=None)
        return state._replace(start=PerTask(_memory_after(self.actor(state), start.value, steps)))


def _gamma(options: Belief, spec: Spec) -> float:
    low, high = TUNING.gamma_range
    return min(max(1 - 2 / spec.horizon, low), high) if options.gamma is None else options.gamma


def _schedule(options: Belief, spec: Spec) -> Schedule:
    return Schedule.of(options.iteration_steps, spec.horizon)


def _replayed_rows(schedule: Schedule) -> int:
    """How many replayed steps have their beliefs recomputed for one round of updates."""
    return max(20 * schedule.steps, min(32 * schedule.rows, 65_536), schedule.rows)


class Estimation(NamedTuple):
    estimator: TrainState[Estimator]
    average: Estimator  # the one that acts


class State(NamedTuple):
    sac: SAC
    estimation: Estimation | None
    features: Features  # that the networks last learned with
    next_features: Features  # updated with the trials since then
    units: RewardUnits
    calibration: Calibration
    start: Any  # the BeliefState that a trial begins with; during adaptation, a PerTask of them
    replay: Replay
    trials: Int[AnyArray, ""]  # played so far
    updates_owed: Float[AnyArray, ""]


def initial_state(options: Belief, spec: Spec, key: PRNGKeyArray) -> State:
    estimator_key, policy_key, *critic_keys = jax.random.split(key, 4)
    knows, hidden = options.knows, options.hidden_sizes
    new_rows = (1 + TUNING.warm_up_iterations) * _schedule(options, spec).most_steps
    sees = {"remembers": knows != "nothing", "told_task": knows == "truth"}
    features = Features.empty(spec, ignored=options.ignored_observations, **sees)
    estimator = Estimator(features, spec.task, key=estimator_key) if knows == "estimate" else None
    inputs = features.situation_size + (estimator.belief_size if estimator else features.told_size)
    policy = SoftPolicy(inputs, hidden, spec.action, key=policy_key)
    inputs += _task_vectors(options, spec, []).shape[1]
    critics = tuple(Critic(inputs, hidden, spec.action, key=each) for each in critic_keys)
    log_temperature = TrainState.of(np.array(math.log(TUNING.initial_temperature), np.float32))
    return State(
        SAC(TrainState.of(policy), policy, TrainState.of(critics), critics, log_temperature),
        None if estimator is None else Estimation(TrainState.of(estimator), estimator),
        features,
        features,
        RewardUnits.empty(),
        Calibration.empty(spec.task),
        BeliefState.empty(features, estimator),
        Replay.empty(spec.observation, 1, max(options.buffer_size, new_rows), new_rows),
        np.zeros((), np.int64),
        np.zeros((), np.float64),
    )


def _task_vectors(options: Belief, spec: Spec, tasks: Sequence[Task]) -> np.ndarray:
    """θ, for the critics and the estimator's loss. The oracle has it in its observation."""
    if spec.task is None or options.knows == "truth":
        return np.zeros((len(tasks), 0), np.float32)
    return spec.task.vectors(tasks).reshape(len(tasks), spec.task.size)


# An iteration


def iterate(
    options: Belief, state: State, collect: Collect, key: PRNGKeyArray
) -> tuple[State, Metrics]:
    """Learn from the trials so far, and meanwhile play new ones."""
    (warm_up_key, play_key, learn_key), spec = jax.random.split(key, 3), collect.spec
    schedule, is_first = _schedule(options, spec), not state.replay.written.any()

    def play(state: State, key: PRNGKeyArray) -> list[Rollout]:
        explorer = Explorer(options.actor(state), is_random=np.array(is_first))
        return played(schedule, collect, explorer, partial(_task_vectors, options, spec), key)

    if is_first:
        for each in jax.random.split(warm_up_key, TUNING.warm_up_iterations):
            state = _store(options, state, spec, play(state, each))
            state = state._replace(features=state.next_features)
    with in_background(partial(_learn, options, state, spec, host_rng(learn_key))) as learning:
        whole, *short = play(state, play_key)
    state, metrics = learning.result()
    if state.estimation is not None and not is_first:
        state = state._replace(calibration=state.calibration.after(whole, spec.task))

    scores = by_episode(jax.tree.map(lambda x: x[:, None], whole), schedule.quota)
    metrics |= score_metrics(*(each[..., -1] for each in scores))
    return _store(options, state, spec, [whole, *short]), metrics


def _store(options: Belief, state: State, spec: Spec, rollouts: list[Rollout]) -> State:
    """Add trials to the replay and to the statistics. The first rollout has the whole trials."""
    state = state._replace(units=state.units.after(rollouts[0], _gamma(options, spec)))
    for trials in rollouts:
        owed = state.updates_owed + options.updates_per_step * trials.valid.sum()
        state = state._replace(
            next_features=state.next_features.updated(trials),
            replay=with_trials(state.replay, trials),
            trials=np.array(state.trials + len(trials.valid)),
            updates_owed=np.array(owed),
        )
    return state


def _learn(
    options: Belief, state: State, spec: Spec, rng: np.random.Generator, check: Callable[[], None]
) -> tuple[State, Metrics]:
    """Take the updates that are owed, in rounds. `check` raises if they are no longer wanted."""
    state, owed = state._replace(features=state.next_features), int(state.updates_owed)
    sac, estimation = working_copy((state.sac, state.estimation))
    numbers = estimation.average.numbers if estimation else state.features.told_size
    numbers = numbers or (spec.task.numbers if spec.task else 0)
    task_noise, block = task_spacing(int(state.trials), numbers), TUNING.updates_per_call

    def samples(rows: int, chances: np.ndarray | None) -> Any:
        check()
        shape = (block, options.batch_size)
        action_noise = rng.standard_normal((*shape, 2, spec.action.size), np.float32)
        jitter = task_noise * rng.standard_normal((*shape, numbers), np.float32)
        return rng.choice(rows, shape, p=chances), action_noise, jitter

    reports, estimator_reports, size, listed = [], [], _replayed_rows(_schedule(options, spec)), 0
    rounds = max(round(owed / TUNING.updates_per_round), 1)
    for updates in map(len, np.array_split(np.arange(owed), rounds)):
        readers = (state.features, estimation and estimation.estimator.parameters, state.units)
        steps, rows = replayed(state.replay, size, rng, *readers, _gamma(options, spec))
        if estimation is not None:
            tasks, begins = (np.asarray(x)[:rows] for x in (steps.task, steps.begins))
            listed = listed_tasks(tasks[begins, :numbers])
        # Within a round SAC and the estimator are independent, and neither fills two cores.
        arguments = (estimation, steps, rows, listed, updates, int(rng.integers(2**63)))
        with in_background(partial(_learn_estimator, options, *arguments)) as estimating:
            gather = partial(samples, rows, row_chances(steps, rows, options.worst_case))
            sac, new_reports = learn(update_sac, options, sac, steps, gather, block, updates)
        estimation, new_estimator_reports = estimating.result()
        reports += new_reports
        estimator_reports += new_estimator_reports
    if listed:
        warn_of_memorization(state.replay, state.features)
    left = np.array(state.updates_owed - owed)
    state = state._replace(sac=sac, estimation=estimation, updates_owed=left)
    return state, mean_report(estimator_reports) | mean_report(reports)


def _learn_estimator(
    options: Belief,
    estimation: Estimation | None,
    steps: Steps,
    rows: int,
    listed: int,
    updates: int,
    seed: int,
    check: Callable[[], None],
) -> tuple[Estimation | None, list[Report]]:
    """The estimator's share of a round. `listed` counts the tasks, if they come from a list."""
    if estimation is None:
        return None, []
    rng, numbers = np.random.default_rng(seed), estimation.average.numbers
    # Without noise on θ, it would name one listed task for certain, also for a task between two.
    task_noise = task_spacing(listed, numbers) if listed else np.float32(0)
    block = TUNING.updates_per_call

    def windows() -> Any:
        check()
        shape, (shortest, longest) = (block, TUNING.windows), np.log(TUNING.rest_steps_range)
        starts = rng.integers(max(rows - TUNING.window_steps, 0) + 1, size=shape)
        rests = np.exp(rng.uniform(shortest, longest, shape)) * rng.integers(2, size=shape)
        noise = rng.standard_normal((*shape, numbers), np.float32)
        return starts, rests.astype(np.float32), noise, np.full(block, task_noise)

    count = math.ceil(updates / TUNING.updates_per_estimator_update)
    return learn(update_estimator, options, estimation, steps, windows, block, count)


# One update


def update_sac(options: Belief, sac: SAC, steps: Steps, sample: Any) -> tuple[SAC, Report]:
    """A step of the critics, then of the policy, then of the temperature."""
    rows, noise, jitter = sample
    batch, rate = jax.tree.map(lambda x: x[rows], steps), options.learning_rate
    now, after = (x._replace(belief=_jittered(x.belief, jitter)) for x in (batch.now, batch.next))
    batch = batch._replace(now=now, next=after, task=_jittered(batch.task, jitter))

    loss = partial(_batch_mean, critic_loss, (None, None, 0, 0))
    error, gradient = jax.value_and_grad(loss)(sac.critics.parameters, sac, batch, noise[:, 0])
    sac = sac._replace(critics=sac.critics.stepped(gradient, rate))

    # The policy's gradient is the less noisy one, and half the batch saves a quarter of the time.
    half = jax.tree.map(lambda x: x[::2], (batch, noise[:, 1]))
    loss = partial(_batch_mean, policy_loss, (None, None, 0, 0, None))
    gradient, report = jax.grad(loss, has_aux=True)(
        sac.policy.parameters, sac, *half, options.smoothness
    )
    policy = sac.policy.stepped(gradient, rate)

    tuned = sac.log_temperature.stepped(report.pop("excess_entropy"), rate)
    log_temperature = jnp.maximum(tuned.parameters, math.log(TUNING.min_temperature))
    sac = SAC(
        policy,
        polyak(sac.average_policy, policy.parameters, TUNING.average_rate),
        sac.critics,
        polyak(sac.target_critics, sac.critics.parameters, TUNING.target_rate),
        tuned._replace(parameters=log_temperature),
    )
    return sac, {"critic_loss": error, "temperature": jnp.exp(log_temperature), **report}


def update_estimator(
    options: Belief, estimation: Estimation, steps: Steps, sample: Any
) -> tuple[Estimation, Report]:
    starts, rests, noise, task_noise = sample
    rows = (np.arange(TUNING.window_steps)[:, None] + starts[None]).ravel()
    batch, noise = jax.tree.map(lambda x: x[rows], steps), jnp.tile(noise, (TUNING.window_steps, 1))
    batch = batch._replace(task=_jittered(batch.task, task_noise * noise))
    gradient, report = jax.grad(estimator_loss, has_aux=True)(
        estimation.estimator.parameters, batch, rests, noise
    )
    inputs = len(estimation.average.memory.encoder.weights[0])
    factor = TUNING.estimator_rate_factor * min(TUNING.full_rate_inputs / inputs, 1)
    estimator = estimation.estimator.stepped(gradient, factor * options.learning_rate)
    rate = TUNING.updates_per_estimator_update * TUNING.average_rate
    return Estimation(estimator, polyak(estimation.average, estimator.parameters, rate)), report


def _jittered(x: Float[Array, "rows _"], jitter: Float[Array, "rows numbers"]) -> Array:
    """With noise on the leading columns, which in a task and in a belief are θ's numbers."""
    return x + jnp.pad(jitter, ((0, 0), (0, x.shape[1])))[:, : x.shape[1]]


def _batch_mean(loss: Callable[..., Any], axes: tuple[int | None, ...], *arguments: Any) -> Any:
    return jax.tree.map(jnp.mean, jax.vmap(loss, axes)(*arguments))


# Adapting


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _memory_after(actor: BeliefActor, start: BeliefState, episode: Rollout) -> BeliefState:
    def step(memory: BeliefState, row: Rollout) -> tuple[BeliefState, None]:
        result = Percept(jnp.nan_to_num(row.final_obs), row.reward, row.terminated | row.truncated)
        after = actor.perceived(actor.acted(memory, row.obs, row.action), result)
        return tree_where(row.valid, after, memory), None

    return jax.lax.scan(step, start, episode)[0]

"""belief: estimate the task by supervision, and act on the estimate.

Training knows each trial's true task θ. So an estimator learns a posterior over θ from the steps
so far, by maximum likelihood, and SAC (Haarnoja et al. 2018) learns a policy that is given the
posterior's mean and spread. Both learn from replayed trials. Adapting changes no weight.

The critics see the belief and θ: on θ alone they would be biased for a policy that acts on history
(Baisero and Amato 2022). The likelihood is weighted by the spread, or the hard keys would be
starved (β-NLL, Seitzer et al. 2022). The policy is kept smooth as in CAPS (Mysore et al. 2021).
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
from quickstudy.belief.calibration import Calibration, gap_between, list_length, warn_of_names
from quickstudy.belief.estimator import Estimator, Sums, Transition, lingered, running_sums
from quickstudy.belief.networks import Critic, Features, SoftPolicy
from quickstudy.belief.trials import (
    RewardUnits,
    Schedule,
    Steps,
    View,
    played,
    replayed,
    row_chances,
    value_of,
    with_trials,
)
from quickstudy.core.episodes import by_episode, score_metrics
from quickstudy.core.options import check_options, option
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, host_rng
from quickstudy.learning.descent import TrainState
from quickstudy.learning.distributions import Gaussian
from quickstudy.learning.replay import Replay, row_bytes
from quickstudy.learning.updates import (
    Report,
    in_background,
    learn,
    mean_report,
    polyak,
    working_copy,
)

_WARM_UP_ITERATIONS = 2  # of random actions, which the first iteration plays besides
_TARGET_RATE, _AVERAGE_RATE = 0.04, 0.01  # the deployed networks are averages of the trained ones
_INITIAL_TEMPERATURE, _LEAST_TEMPERATURE = 0.05, 0.002
_LEAST_SMOOTHING = 0.02  # or else an actuator chatters between its limits
_LARGEST_ERROR = 10  # of a critic; beyond it the loss grows only in proportion (Huber)
_EXPLORING_UPDATES, _LEAST_EDGE_COST = 6000, 0.2
_WINDOWS, _WINDOW = 24, 32  # stretches of trials in an update of the estimator, and their steps
_DRAWN_OUT, _WAITS = 6, (10, 1500)  # steps; and how many they become, in half of the windows
_UPDATES_PER_ESTIMATOR_UPDATE = 4
_USUAL_INPUTS = 48  # of the estimator: about ten numbers of observation and action
_LATENT_KL_WEIGHT = 0.003
_LEAST_WEIGHT = 0.03  # of a step's evidence, on average
_ROUND, _BLOCK = 400, 25  # updates until the beliefs are worked out anew; and in a compiled call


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
        schedule, adapts = Schedule.of(self.iteration_steps, spec.horizon), self.knows == "estimate"
        row, units = 3 * row_bytes(spec), sum(self.hidden_sizes)  # a row has the recent steps too
        networks = 100 * (units + self.batch_size) * (row // 4 + units)
        new_rows = (1 + _WARM_UP_ITERATIONS) * schedule.most_steps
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
            warm_up_episodes=_WARM_UP_ITERATIONS * schedule.trials * schedule.quota,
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
        return state._replace(start=PerTask(_after_episodes(self.actor(state), start.value, steps)))


def _gamma(options: Belief, spec: Spec) -> float:
    return min(max(1 - 2 / spec.horizon, 0.9), 0.97) if options.gamma is None else options.gamma


def _replayed_rows(schedule: Schedule) -> int:
    """How many steps have their beliefs worked out at a time."""
    return max(20 * schedule.steps, min(32 * schedule.rows, 65_536), schedule.rows)


# The state


class SAC(NamedTuple):
    policy: TrainState[SoftPolicy]
    average_policy: SoftPolicy
    critics: TrainState[tuple[Critic, ...]]
    target_critics: tuple[Critic, ...]
    log_temperature: TrainState[Float[AnyArray, ""]]


class Estimation(NamedTuple):
    estimator: TrainState[Estimator]
    average: Estimator


class State(NamedTuple):
    sac: SAC
    estimation: Estimation | None
    features: Features  # that the networks last learned with
    next_features: Features  # with the trials since
    units: RewardUnits
    calibration: Calibration
    start: Any  # the BeliefState that a trial begins with; during adaptation, a PerTask of them
    replay: Replay
    trials: Int[AnyArray, ""]  # played so far
    updates_owed: Float[AnyArray, ""]


def initial_state(options: Belief, spec: Spec, key: PRNGKeyArray) -> State:
    estimator_key, policy_key, *critic_keys = jax.random.split(key, 4)
    knows, hidden = options.knows, options.hidden_sizes
    new_rows = (1 + _WARM_UP_ITERATIONS) * Schedule.of(
        options.iteration_steps, spec.horizon
    ).most_steps
    sees = {"remembers": knows != "nothing", "told_task": knows == "truth"}
    features = Features.empty(spec, ignored=options.ignored_observations, **sees)
    estimator = Estimator(features, spec.task, key=estimator_key) if knows == "estimate" else None
    inputs = features.situation_size + (estimator.belief_size if estimator else features.told_size)
    policy = SoftPolicy(inputs, hidden, spec.action, key=policy_key)
    inputs += _task_vectors(options, spec, []).shape[1]
    critics = tuple(Critic(inputs, hidden, spec.action, key=each) for each in critic_keys)
    log_temperature = TrainState.of(np.array(math.log(_INITIAL_TEMPERATURE), np.float32))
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


# The losses


def estimator_loss(
    estimator: Estimator, sums: Sums, step: Transition, task: AnyArray, noise: AnyArray
) -> Report:
    """−log p(θ | the evidence before a step), and −log p(its outcome | belief) for `unfamiliar`.

    Where there is no θ, the prediction is what trains the belief, as in a variational autoencoder.
    """
    posterior = estimator.posterior(sums)
    mean, log_std, numbers = posterior.mean, jnp.log(posterior.std), estimator.numbers
    if estimator.space is None:
        prior = Gaussian(jnp.zeros(numbers), jnp.zeros(numbers))
        estimate = _LATENT_KL_WEIGHT * Gaussian(mean, log_std).kl(prior)
        posterior = posterior._replace(mean=mean + posterior.std * noise)
    else:
        estimate = _weighted_nll(Gaussian(task[:numbers] - mean, log_std)).sum()
        estimate -= task[numbers:] @ posterior.log_probs
        posterior = jax.lax.stop_gradient(posterior)
    prediction = _weighted_nll(estimator.errors(posterior, step)) * estimator.observed(step)
    return {"estimate_loss": estimate, "prediction_loss": prediction.mean()}


def idle_loss(terms: Float[Array, "rows 2 channels"]) -> Float[Array, ""]:
    """A channel that gives no step any weight gets no gradient, and would stay shut for ever."""
    usual = jnp.log(terms[:, 1].mean(axis=0) + 1e-20)
    return jnp.mean(jax.nn.relu(math.log(_LEAST_WEIGHT) - usual) ** 2)


def _weighted_nll(error: Gaussian) -> Float[Array, " entries"]:
    nll = error.log_std + 0.5 * (error.mean * jnp.exp(-error.log_std)) ** 2
    return jax.lax.stop_gradient(jnp.exp(error.log_std)) * nll


def critic_loss(
    critics: tuple[Critic, ...], sac: SAC, step: Steps, noise: Float[Array, " action"]
) -> Float[Array, ""]:
    """The Bellman error of one step. Entropy earns nothing, since the deployed policy has none.

    The error is of values, so that their mean is learned, and the slope takes it to the output's
    units. An error of outputs (Pohlen et al. 2018) would make light of rare losses.
    """
    action = sac.policy.parameters.drawn(_inputs(step.next), step.next.mask, noise)[0]
    outputs = _outputs(sac.target_critics, step.next, step.task, action)
    # The lower of two logarithms would be lower by a factor, which compounds and undoes γ.
    following = value_of(outputs.mean())[0] - (outputs.mean() - outputs.min())
    target = jax.lax.stop_gradient(step.reward + step.discount * following)
    values, slopes = value_of(_outputs(critics, step.now, step.task, step.transition.action))
    errors = jnp.abs(values - target) / jax.lax.stop_gradient(slopes)
    within = jnp.minimum(errors, _LARGEST_ERROR)
    return jnp.mean(within * (2 * errors - within))


def policy_loss(
    policy: SoftPolicy, sac: SAC, step: Steps, noise: Float[Array, " action"], smoothness: float
) -> tuple[Float[Array, ""], Report]:
    """SAC's for one step, and the cost of a different action at the next."""
    # Entropy keeps actions off their limits. At first that saves the policy from sticking at one,
    # and later it would only keep a valve from opening fully.
    edge_cost = jnp.clip(_EXPLORING_UPDATES / (1 + sac.policy.steps), _LEAST_EDGE_COST, 1)
    action, log_prob, usual = policy.drawn(_inputs(step.now), step.now.mask, noise, edge_cost)
    value = _outputs(sac.critics.parameters, step.now, step.task, action).min()
    following = policy.drawn(_inputs(step.next), step.next.mask, noise)[2]
    roughness = jnp.mean((following - usual) ** 2) * (step.discount > 0)
    # The temperature follows how much the choice of action matters, so it gives the cost its unit.
    temperature = jnp.exp(sac.log_temperature.parameters)
    roughness *= smoothness * jnp.maximum(temperature, _LEAST_SMOOTHING)
    loss = temperature * log_prob + roughness - value
    excess = -log_prob - policy.target_entropy(step.now.mask)
    return loss, {"value": value, "entropy": -log_prob, "excess_entropy": excess}


def _inputs(view: View) -> Float[Array, " inputs"]:
    return jnp.concatenate([view.situation, view.belief])


def _outputs(critics: tuple[Critic, ...], view: View, task: AnyArray, action: AnyArray) -> AnyArray:
    return jnp.stack([critic(jnp.concatenate([_inputs(view), task]), action) for critic in critics])


# Training


def update_estimator(
    options: Belief, estimation: Estimation, steps: Steps, sample: Any
) -> tuple[Estimation, Report]:
    """On stretches of trials, each begun from the evidence that came before it."""
    firsts, waits, noise, gap = sample
    # The networks take all rows as one batch, which XLA multiplies faster than a batch of them.
    rows = (np.arange(_WINDOW)[:, None] + firsts[None]).ravel()
    batch, noise = jax.tree.map(lambda x: x[rows], steps), jnp.tile(noise, (_WINDOW, 1))
    # Or else it would name one of a list's tasks for certain, also for a task between them.
    batch = batch._replace(task=_blurred(batch.task, gap * noise))

    @partial(jax.vmap, in_axes=(0, 0, 1, 1), out_axes=1)
    def sums_before(start: Sums, wait: Float[Array, ""], terms: Array, begins: Array) -> Array:
        # A plant rests for far longer than a trial. So a window's first steps are drawn out, which
        # teaches that more of the same is no more evidence, and that what is forgotten is unknown.
        start = lingered(start, terms[:_DRAWN_OUT], begins[:_DRAWN_OUT], wait)
        return running_sums(start, terms, begins)[0]

    def loss(estimator: Estimator) -> tuple[Float[Array, ""], Report]:
        terms = jax.vmap(estimator.memory.terms)(batch.transition.evidence(batch.begins).inputs)
        windows = (x.reshape(_WINDOW, _WINDOWS, *x.shape[1:]) for x in (terms, batch.begins))
        sums = sums_before(batch.sums[:_WINDOWS], waits, *windows).reshape(terms.shape)
        each = (sums, batch.transition, batch.task, noise)
        report = _mean(estimator_loss, (None, 0, 0, 0, 0), estimator, *each)
        return report["estimate_loss"] + report["prediction_loss"] + idle_loss(terms), report

    gradient, report = jax.grad(loss, has_aux=True)(estimation.estimator.parameters)
    # Adam moves each weight alike, so a unit with many inputs would be thrown about until it died.
    share = min(_USUAL_INPUTS / len(estimation.average.memory.encoder.weights[0]), 1)
    estimator = estimation.estimator.stepped(gradient, 2 * share * options.learning_rate)
    rate = _UPDATES_PER_ESTIMATOR_UPDATE * _AVERAGE_RATE
    return Estimation(estimator, polyak(estimation.average, estimator.parameters, rate)), report


def update(options: Belief, sac: SAC, steps: Steps, sample: Any) -> tuple[SAC, Report]:
    rows, noise, blur = sample
    batch, rate = jax.tree.map(lambda x: x[rows], steps), options.learning_rate
    now, following = (x._replace(belief=_blurred(x.belief, blur)) for x in (batch.now, batch.next))
    batch = batch._replace(now=now, next=following, task=_blurred(batch.task, blur))

    loss = partial(_mean, critic_loss, (None, None, 0, 0))
    error, gradient = jax.value_and_grad(loss)(sac.critics.parameters, sac, batch, noise[:, 0])
    sac = sac._replace(critics=sac.critics.stepped(gradient, rate))
    # The policy's gradient is the less noisy one, and half the batch saves a quarter of the time.
    half = jax.tree.map(lambda x: x[::2], (batch, noise[:, 1]))
    loss = partial(_mean, policy_loss, (None, None, 0, 0, None))
    gradient, report = jax.grad(loss, has_aux=True)(
        sac.policy.parameters, sac, *half, options.smoothness
    )
    policy = sac.policy.stepped(gradient, rate)
    # Actions at their limits can meet the entropy's target alone, and the rest must still explore.
    tuned = sac.log_temperature.stepped(report.pop("excess_entropy"), rate)
    tuned = tuned._replace(parameters=jnp.maximum(tuned.parameters, math.log(_LEAST_TEMPERATURE)))
    sac = SAC(
        policy,
        polyak(sac.average_policy, policy.parameters, _AVERAGE_RATE),
        sac.critics,
        polyak(sac.target_critics, sac.critics.parameters, _TARGET_RATE),
        tuned,
    )
    return sac, {
        "critic_loss": error,
        "temperature": jnp.exp(sac.log_temperature.parameters),
        **report,
    }


def _blurred(x: Float[Array, "rows _"], blur: Float[Array, "rows numbers"]) -> Array:
    return x + jnp.pad(blur, ((0, 0), (0, x.shape[1])))[:, : x.shape[1]]


def _mean(loss: Callable[..., Any], axes: tuple[int | None, ...], *arguments: Any) -> Any:
    return jax.tree.map(jnp.mean, jax.vmap(loss, axes)(*arguments))


def iterate(
    options: Belief, state: State, collect: Collect, key: PRNGKeyArray
) -> tuple[State, Metrics]:
    """Learn from the trials so far, and meanwhile play new ones."""
    (warm_up_key, play_key, learn_key), spec = jax.random.split(key, 3), collect.spec
    schedule, is_first = (
        Schedule.of(options.iteration_steps, spec.horizon),
        not state.replay.written.any(),
    )

    def play(state: State, key: PRNGKeyArray) -> list[Rollout]:
        explorer = Explorer(options.actor(state), is_random=np.array(is_first))
        return played(schedule, collect, explorer, partial(_task_vectors, options, spec), key)

    if is_first:
        for each in jax.random.split(warm_up_key, _WARM_UP_ITERATIONS):
            state = _remembered(options, state, spec, play(state, each))
            state = state._replace(features=state.next_features)
    with in_background(partial(_learned, options, state, spec, host_rng(learn_key))) as learning:
        whole, *short = play(state, play_key)
    state, metrics = learning.result()
    if state.estimation is not None and not is_first:
        state = state._replace(calibration=state.calibration.after(whole, spec.task))

    returns, lengths, successes = by_episode(
        jax.tree.map(lambda x: x[:, None], whole), schedule.quota
    )
    metrics |= score_metrics(returns[..., -1], lengths[..., -1], successes[..., -1])
    return _remembered(options, state, spec, [whole, *short]), metrics


def _remembered(options: Belief, state: State, spec: Spec, played: list[Rollout]) -> State:
    state = state._replace(units=state.units.after(played[0], _gamma(options, spec)))
    for trials in played:
        owed = state.updates_owed + options.updates_per_step * trials.valid.sum()
        state = state._replace(
            next_features=state.next_features.updated(trials),
            replay=with_trials(state.replay, trials),
            trials=np.array(state.trials + len(trials.valid)),
            updates_owed=np.array(owed),
        )
    return state


def _learned(
    options: Belief, state: State, spec: Spec, rng: np.random.Generator, check: Callable[[], None]
) -> tuple[State, Metrics]:
    """Take the updates that are owed. `check` raises if they are no longer wanted."""
    schedule, owed = Schedule.of(options.iteration_steps, spec.horizon), int(state.updates_owed)
    state = state._replace(features=state.next_features)
    sac, estimation = working_copy((state.sac, state.estimation))
    numbers = estimation.average.numbers if estimation else state.features.told_size
    numbers = numbers or (spec.task.numbers if spec.task else 0)
    # Among few tasks θ names the trial, and the critics would learn trials by heart. So θ and the
    # belief are blurred, by about the distance from one task to the next.
    blur = gap_between(int(state.trials), numbers)

    def samples(rows: int, chances: np.ndarray | None) -> Any:
        check()
        shape = (_BLOCK, options.batch_size)
        noise = rng.standard_normal((*shape, 2, spec.action.size), np.float32)
        blurs = blur * rng.standard_normal((*shape, numbers), np.float32)
        return rng.choice(rows, shape, p=chances), noise, blurs

    reports, estimator_reports, size, listed = [], [], _replayed_rows(schedule), 0
    for updates in map(len, np.array_split(np.arange(owed), max(round(owed / _ROUND), 1))):
        readers = (state.features, estimation and estimation.estimator.parameters, state.units)
        steps, rows = replayed(state.replay, size, rng, *readers, _gamma(options, spec))
        if estimation is not None:
            tasks, begins = (np.asarray(x)[:rows] for x in (steps.task, steps.begins))
            listed = list_length(tasks[begins, :numbers])
        # Within a round neither needs the other, and neither is large enough to fill two cores.
        own = (estimation, steps, rows, listed, updates, int(rng.integers(2**63)))
        with in_background(partial(_estimated, options, *own)) as beside:
            gather = partial(samples, rows, row_chances(steps, rows, options.worst_case))
            sac, new = learn(update, options, sac, steps, gather, _BLOCK, updates)
        estimation, estimator_new = beside.result()
        reports += new
        estimator_reports += estimator_new
    if listed:
        warn_of_names(state.replay, state.features)
    left = np.array(state.updates_owed - owed)
    state = state._replace(sac=sac, estimation=estimation, updates_owed=left)
    return state, mean_report(estimator_reports) | mean_report(reports)


def _estimated(
    options: Belief,
    estimation: Estimation | None,
    steps: Steps,
    rows: int,
    listed: int,
    updates: int,
    seed: int,
    check: Callable[[], None],
) -> tuple[Estimation | None, list[Report]]:
    """The estimator's share of a round of updates. `listed` counts the tasks, if they are few."""
    if estimation is None:
        return None, []
    rng, numbers = np.random.default_rng(seed), estimation.average.numbers
    gap = gap_between(listed, numbers) if listed else np.float32(0)

    def windows() -> Any:
        check()
        shape, (shortest, longest) = (_BLOCK, _WINDOWS), np.log(_WAITS)
        firsts = rng.integers(max(rows - _WINDOW, 0) + 1, size=shape)
        waits = np.exp(rng.uniform(shortest, longest, shape)) * rng.integers(2, size=shape)
        noise = rng.standard_normal((*shape, numbers), np.float32)
        return firsts, waits.astype(np.float32), noise, np.full(_BLOCK, gap)

    fewer = math.ceil(updates / _UPDATES_PER_ESTIMATOR_UPDATE)
    return learn(update_estimator, options, estimation, steps, windows, _BLOCK, fewer)


# Adapting


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _after_episodes(actor: BeliefActor, start: BeliefState, episode: Rollout) -> BeliefState:
    def step(memory: BeliefState, row: Rollout) -> tuple[BeliefState, None]:
        result = Percept(jnp.nan_to_num(row.final_obs), row.reward, row.terminated | row.truncated)
        after = actor.perceived(actor.acted(memory, row.obs, row.action), result)
        return jax.tree.map(lambda new, old: jnp.where(row.valid, new, old), after, memory), None

    return jax.lax.scan(step, start, episode)[0]

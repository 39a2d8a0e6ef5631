"""belief: estimate the task by supervision, and act on the estimate.

Training knows each trial's true task θ. So an estimator learns a posterior over θ from the steps
so far, by maximum likelihood, and a policy is given the posterior's mean and spread. The policy
learns by the gradient through a model of the plant, or from critics. All of them learn from
replayed trials. Adapting changes no weight.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from quickstudy.belief import controls, critic_route, estimation, model_route, teaching
from quickstudy.belief.actor import BeliefActor, BeliefState, Explorer
from quickstudy.belief.calibration import Calibration, warn_of_memorization
from quickstudy.belief.constraints import Multipliers, margins
from quickstudy.belief.contest import Contest
from quickstudy.belief.estimation import Estimation
from quickstudy.belief.estimator import Estimator
from quickstudy.belief.model_route import Modelling
from quickstudy.belief.networks import SAC, Features
from quickstudy.belief.settings import Round, Settings
from quickstudy.belief.trials import (
    RewardUnits,
    Schedule,
    Steps,
    played,
    replayed,
    row_chances,
    with_trials,
)
from quickstudy.belief.tuning import TUNING, Defaults
from quickstudy.core.episodes import by_episode, score_metrics, slot_returns
from quickstudy.core.errors import InputError
from quickstudy.core.options import Unchosen, check_options, default_for, option, unchosen
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Specifications, Specified
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, host_rng, tree_where
from quickstudy.learning.replay import Replay, row_bytes
from quickstudy.learning.updates import TrainState, in_background, mean_report, working_copy
from quickstudy.sampling.batched_actor import PythonActor

_BY_PACE = "by the budget and the simulator's speed"


@dataclass(frozen=True, kw_only=True)
class Belief(Specified):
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
        takes_baseline=True,
        adapts_to_recorded=True,
    )

    knows: Literal["estimate", "truth", "nothing"] = option(
        "estimate", "truth gives its oracle, and nothing its blind control, which has no memory"
    )
    route: Literal["auto", "model", "critic"] = option(
        unchosen("auto", lambda _, spec: _usual_route(spec), "by the spaces"),
        "what the policy learns from; auto tries both, and keeps the better",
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
    hidden_sizes: tuple[int, ...] = option(
        (128, 128), "widths of the hidden layers; the model's policy has 3/8", at_least=1
    )
    learning_rate: float = option(2e-3, "Adam's; the estimator's is up to twice that", above=0)
    batch_size: int = option(128, "replayed steps in an update", at_least=1)
    buffer_size: int = option(1_000_000, "the most steps that are kept for replay", at_least=1)
    updates_per_step: float = option(
        unchosen(1.0, lambda self, spec: _defaults(self, spec).updates_per_step, _BY_PACE),
        "updates for each environment step",
        above=0,
        at_most=1000,
    )
    iteration_steps: int = option(
        unchosen(400, lambda self, spec: _iteration_steps(self, spec), _BY_PACE),
        "the fewest steps in an iteration",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self)

    def paced(self, spec: Spec, steps: float, step_seconds: Callable[[], float]) -> "Belief":
        """With more updates for each step, where steps are few or take long."""
        if not (isinstance(self.updates_per_step, Unchosen) and _has_model(self, spec)):
            return self
        usual = TUNING.with_model.updates_per_step
        for_budget = min(TUNING.least_updates / steps, TUNING.max_budget_ratio)
        for_cost = min(step_seconds() / TUNING.update_seconds, TUNING.max_cost_ratio)
        # A power of two, so that timings which differ a little give the same run.
        doublings = math.floor(math.log2(max(for_budget, for_cost, usual) / usual))
        return replace(self, updates_per_step=usual * 2**doublings)

    def plan(self, spec: Spec) -> Plan:
        schedule, adapts = _schedule(self, spec), self.knows == "estimate"
        row = (3 + _has_model(self, spec)) * row_bytes(spec)  # a row has the recent steps too
        units = sum(self.hidden_sizes)
        networks = 100 * (units + self.batch_size) * (row // 4 + units)
        networks += _has_model(self, spec) * row**2  # the matrix that advances a history
        new_rows = (1 + TUNING.warm_up_iterations) * schedule.most_steps
        return Plan(
            schedule.trials,
            episodes=1,
            stages=int(adapts),
            memory_bytes=networks
            + _replayed_rows(self, spec) * (6 * row + 3000)
            + 4 * new_rows * row,
            trial=adapts,
            iterations=75,
            replay_bytes=(self.buffer_size + 2 * new_rows) * row,
            rounds=schedule.quota,
            warm_up_episodes=TUNING.warm_up_iterations * schedule.trials * schedule.quota,
            info=Specifications.of(self, spec).info_fields if spec.names else (),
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
        return state.actor(state.routes[0])

    def _started_from(self, state: "State", source: "Source") -> "State":
        return _as_control(self, state, source)

    def _adapt_to_recorded(self, state: "State", episodes: Rollout) -> "State":
        start, count = state.start, len(episodes.valid)
        if isinstance(start, BeliefState):
            start = PerTask(jax.tree.map(lambda x: np.repeat(x[None], count, axis=0), start))
        steps = episodes._replace(extras={}, memory=None)
        return state._replace(start=PerTask(_memory_after(self.actor(state), start.value, steps)))


def _usual_route(spec: Spec) -> Any:
    is_small = spec.observation.size <= TUNING.max_modelled_size
    return "auto" if isinstance(spec.action, Box) and is_small else "critic"


def _has_model(options: Belief, spec: Spec) -> bool:
    is_continuous = isinstance(spec.action, Box)
    if options.route == "model" and not is_continuous:
        raise InputError("--route model needs continuous actions. Leave it out.")
    return is_continuous and default_for(options.route, options, spec) != "critic"


def _defaults(options: Belief, spec: Spec) -> Defaults:
    return TUNING.with_model if _has_model(options, spec) else TUNING.without_model


def _gamma(options: Belief, spec: Spec) -> float:
    low, high = TUNING.min_gamma, _defaults(options, spec).max_gamma
    return min(max(1 - 2 / spec.horizon, low), high) if options.gamma is None else options.gamma


def _iteration_steps(options: Belief, spec: Spec) -> int:
    """With a model, as many as earn one round of updates."""
    if not _has_model(options, spec):
        return TUNING.updates_per_round
    ratio = default_for(options.updates_per_step, options, spec)
    return round(TUNING.updates_per_round / max(ratio, TUNING.with_model.updates_per_step))


def _schedule(options: Belief, spec: Spec) -> Schedule:
    return Schedule.of(default_for(options.iteration_steps, options, spec), spec.horizon)


def _settings(options: Belief, spec: Spec) -> Settings:
    look_ahead = TUNING.rollout_steps if options.gamma is None else round(1 / (1 - options.gamma))
    return Settings(
        options.learning_rate,
        options.batch_size,
        options.smoothness,
        min(look_ahead, spec.horizon, TUNING.max_rollout_steps),
        _defaults(options, spec),
        Specifications.of(options, spec).envelope,
        (1 - _gamma(options, spec)) * TUNING.typical_value,
    )


def _replayed_rows(options: Belief, spec: Spec) -> int:
    """How many replayed steps have their beliefs recomputed for one round of updates."""
    schedule = _schedule(options, spec)
    most = TUNING.model_rows if _has_model(options, spec) else math.inf
    return int(max(min(20 * schedule.steps, most), min(32 * schedule.rows, 65_536), schedule.rows))


class State(NamedTuple):
    sac: SAC | None
    modelling: Modelling | None
    contest: Contest | None  # if there are both
    estimation: Estimation | None
    features: Features  # that the networks last learned with
    next_features: Features  # updated with the trials since then
    units: RewardUnits
    multipliers: Multipliers | None  # if there are limits on what the plant does
    calibration: Calibration
    start: Any  # the BeliefState that a trial begins with; during adaptation, a PerTask of them
    replay: Replay
    trials: Int[AnyArray, ""]  # played so far
    updates_owed: Float[AnyArray, ""]

    @property
    def routes(self) -> tuple[str, ...]:
        """Those that now learn and play. The first one leads."""
        return self.contest.routes if self.contest else ("model" if self.modelling else "critic",)

    def actor(self, route: str) -> BeliefActor:
        if route == "model":
            policy = self.modelling and self.modelling.policy.average
        else:
            policy = self.sac and self.sac.average_policy
        assert policy
        estimator = self.estimation.average if self.estimation else None
        calibration = self.calibration[1:]
        return BeliefActor(self.features, policy, estimator, *calibration, self.start)

    def explorer(self, route: str, *, is_random: bool = False, is_noise_free: bool = False) -> Any:
        return Explorer(self.actor(route), np.array(is_random), np.array(is_noise_free))


def initial_state(options: Belief, spec: Spec, key: PRNGKeyArray) -> State:
    estimator_key, *critic_keys, model_key = jax.random.split(key, 5)
    knows, defaults = options.knows, _defaults(options, spec)
    features = Features.empty(
        spec,
        remembers=knows != "nothing",
        told_task=knows == "truth",
        long_history=_has_model(options, spec),
        ignored=options.ignored_observations,
        specifications=Specifications.of(options, spec),
    )
    estimator = sac = modelling = None
    if knows == "estimate":
        sizes = defaults.estimator_width, defaults.channels
        estimator = Estimator(features, spec.task, *sizes, key=estimator_key)
    beliefs = estimator.belief_size if estimator else features.told_size
    task_size = _task_vectors(options, spec, []).shape[1]
    if options.route != "model":
        sac = critic_route.initial(features, beliefs, task_size, options.hidden_sizes, critic_keys)
    if features.long_history:
        hidden = [math.ceil(TUNING.policy_width_share * size) for size in options.hidden_sizes]
        modelling = model_route.initial(features, beliefs, task_size or beliefs, hidden, model_key)
    new_rows = (1 + TUNING.warm_up_iterations) * _schedule(options, spec).most_steps
    return State(
        sac,
        modelling,
        Contest.empty(_schedule(options, spec).rows) if sac and modelling else None,
        None if estimator is None else Estimation(TrainState.of(estimator), estimator),
        features,
        features,
        RewardUnits.empty(),
        Multipliers.empty(features.specifications),
        Calibration.empty(spec.task, features),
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


class Source(NamedTuple):
    """What a control begins from."""

    state: State  # `belief`'s, with a replay
    spec: Spec
    told: controls.Told | None  # for the oracle


def _as_control(options: Belief, empty: State, source: Source) -> State:
    state, convert = source.state, partial(controls.own_columns, told=source.told)
    replay = empty.replay.filled_from(state.replay, partial(convert, features=empty.features))
    obs = replay.transitions(*replay.uniform_rows(np.random.default_rng(0), 10_000)).obs
    features = controls.own_features(
        empty.features, state.features, empty.features.layout.vector(obs, np)
    )
    own = empty._replace(features=features, next_features=features, replay=replay)
    own = own._replace(units=state.units, multipliers=state.multipliers, trials=state.trials)
    old, new = (
        _replayed(options, x, source.spec, np.random.default_rng(0))[0] for x in (state, own)
    )
    if state.routes[0] == "critic":
        assert state.sac
        own = own._replace(sac=controls.rewired_sac(state.sac, old, new))
    else:
        assert own.modelling and state.modelling
        modelling = controls.rewired_modelling(own.modelling, state.modelling, old, new)
        own = own._replace(modelling=modelling)
    # These need no steps, so even a control that gets one iteration is fitted to its inputs.
    taken = default_for(options.updates_per_step, options, source.spec) * replay.written.sum()
    owed = np.array(min(taken / 4, TUNING.control_updates), np.float64)
    return own._replace(contest=state.contest and state.contest.settled(), updates_owed=owed)


# An iteration


def iterate(
    options: Belief, state: State, collect: Collect, key: PRNGKeyArray
) -> tuple[State, Metrics]:
    """Learn from the trials so far, and meanwhile play new ones."""
    (warm_up_key, play_key, learn_key, match_key), spec = jax.random.split(key, 4), collect.spec
    schedule, is_first = _schedule(options, spec), not state.replay.written.any()
    whole_only = schedule._replace(steps=schedule.steps - schedule.short_steps, short_trials=0)
    (leader, *challengers), vectors = state.routes, partial(_task_vectors, options, spec)

    def play(actor: Any, schedule: Schedule, key: PRNGKeyArray) -> list[Rollout]:
        return played(schedule, collect, actor, state.features, vectors, key)

    teacher = getattr(collect, "teacher", lambda: None)() if is_first else None
    if teacher is not None:
        state = _taught(
            options, state, spec, teacher, partial(play, schedule=schedule), warm_up_key
        )
    elif is_first:
        for each in jax.random.split(warm_up_key, TUNING.warm_up_iterations):
            trials = play(state.explorer(leader, is_random=True), schedule, each)
            state = _store(options, state, spec, trials)
            state = state._replace(features=state.next_features)
    explorer = state.explorer(leader, is_random=is_first and teacher is None)
    with in_background(partial(_learn, options, state, spec, host_rng(learn_key))) as learning:
        whole, *others = play(explorer, schedule, play_key)
        for route in challengers:  # a critic learns poorly from another policy's steps alone
            others += play(state.explorer(route, is_random=is_first), whole_only, warm_up_key)
    taught, (state, metrics) = state, learning.result()
    if teacher is not None:  # the copy is the first controller, which later ones have to beat
        modelling = state.modelling and state.modelling._replace(policy=taught.modelling.policy)  # type: ignore[union-attr]
        state = state._replace(modelling=modelling, sac=taught.sac)
    if state.estimation is not None and not is_first:
        calibration = state.calibration.after(whole, spec.task, state.modelling is not None)
        state = state._replace(calibration=calibration)
    if state.multipliers is not None and not is_first:
        multipliers = state.multipliers.after(whole, state.features.specifications.risk)
        state = state._replace(multipliers=multipliers)
        metrics["limit_pressure"] = float(multipliers.pressure.max())
    if state.contest and state.contest.is_match_due:
        leads, steps = _match(state, collect, schedule, _gamma(options, spec), match_key)
        state = state._replace(contest=state.contest.after_batch(leads, steps))
        metrics["critic_lead"] = float(leads.mean())

    scores = by_episode(jax.tree.map(lambda x: x[:, None], whole), schedule.quota)
    metrics |= score_metrics(*(each[..., -1] for each in scores))
    if state.contest:
        metrics["uses_critic"] = int(state.routes[0] == "critic")
    return _store(options, state, spec, [whole, *others]), metrics


def _taught(
    options: Belief,
    state: State,
    spec: Spec,
    teacher: PythonActor,
    play: Callable[..., list[Rollout]],
    key: PRNGKeyArray,
) -> State:
    """The warm-up with a baseline. It plays as it is, and then with noise to suit its actions."""
    plain_key, noisy_key, copy_key = jax.random.split(key, 3)
    plain = play(teacher, key=plain_key)
    scale = teaching.action_scale(state.features, plain[0])
    is_continuous = isinstance(spec.action, Box)
    noisy = play(
        teaching.Noisy(teacher, scale.size, state.features.specifications.envelope)
        if is_continuous
        else teacher,
        key=noisy_key,
    )
    lessons = state.replay._replace(store=state.replay.store.emptied())
    for trials in (*plain, *(teaching.relabelled(teacher, each) for each in noisy)):
        lessons = with_trials(lessons, trials)
    state = _store(options, _store(options, state, spec, plain), spec, noisy)
    state, rng = state._replace(features=state.next_features), host_rng(copy_key)
    steps = _replayed(options, state._replace(replay=lessons), spec, rng)
    given = *steps, options.batch_size, options.learning_rate, rng
    if state.modelling:
        model, policy = (eqx.tree_at(lambda x: x.scale, y.average, scale) for y in state.modelling)
        networks = model, teaching.copied(policy, *given)
        return state._replace(modelling=Modelling(*map(model_route.Averaged.of, networks)))
    assert state.sac
    policy = teaching.copied(state.sac.average_policy, *given)
    return state._replace(
        sac=state.sac._replace(policy=TrainState.of(policy), average_policy=policy)
    )


def _match(
    state: State, collect: Collect, schedule: Schedule, gamma: float, key: PRNGKeyArray
) -> tuple[Float[np.ndarray, " tasks"], int]:
    """Both policies play the same new tasks from the same starts, without noise.

    It gives the critic's lead on each task, in return per episode, and the steps that were played.
    """
    task_key, start_key = jax.random.split(key)
    tasks = collect.draw(schedule.trials, task_key)
    sizes = {"slots": 1, "quota": schedule.quota, "rows": schedule.rows}
    # As explorers, and in batches of training's shape, they need no program of their own.
    actors = (state.explorer(x, is_noise_free=True) for x in ("critic", "model"))
    critic, model = (collect.episodes(actor, tasks, start_key, **sizes) for actor in actors)
    leads = (_worth(state, critic, gamma) - _worth(state, model, gamma))[:, 0] / schedule.quota
    return leads, int(critic.valid.sum() + model.valid.sum())


def _worth(state: State, trials: Rollout, gamma: float) -> Float[np.ndarray, "tasks slots"]:
    """The return, less the price of the limits. Or a policy could win by breaking them."""
    if state.multipliers is None:
        return slot_returns(trials)
    prices, limits = state.multipliers.prices(), state.features.specifications.soft_limits
    cost = np.asarray(prices.cost(jnp.asarray(margins(limits, trials) / prices.unit)))
    unit = state.units.size * (1 - gamma) * TUNING.typical_value
    return slot_returns(trials._replace(reward=trials.reward - unit * cost))


def _store(options: Belief, state: State, spec: Spec, rollouts: list[Rollout]) -> State:
    """Add trials to the replay and to the statistics. The first rollout has the whole trials."""
    state = state._replace(
        units=state.units.after(
            rollouts[0], _gamma(options, spec), _defaults(options, spec).reward_size_quantile
        )
    )
    ratio = default_for(options.updates_per_step, options, spec)
    for trials in rollouts:
        steps = int(trials.valid.sum())
        state = state._replace(
            contest=state.contest and state.contest.after_training(steps, ratio * steps),
            multipliers=state.multipliers and state.multipliers.scaled(trials),
            next_features=state.next_features.updated(trials),
            replay=with_trials(state.replay, trials),
            trials=np.array(state.trials + len(trials.valid)),
            updates_owed=np.array(state.updates_owed + ratio * steps),
        )
    return state


# The fields of `State` that learn, and what takes each through a round.
_LEARNERS: dict[str, Callable[..., Any]] = {
    "estimation": estimation.learned,
    "modelling": model_route.learned,
    "sac": critic_route.learned,
}


def _learn(
    options: Belief, state: State, spec: Spec, rng: np.random.Generator, check: Callable[[], None]
) -> tuple[State, Metrics]:
    """Take the updates that are owed, in rounds. `check` raises if they are no longer wanted."""
    state, owed = state._replace(features=state.next_features), int(state.updates_owed)
    features, settings = state.features, _settings(options, spec)
    is_active = state.estimation is not None, "model" in state.routes, "critic" in state.routes
    names = list(itertools.compress(_LEARNERS, is_active))
    learners = {name: working_copy(getattr(state, name)) for name in names}
    numbers = state.estimation.average.numbers if state.estimation else features.told_size
    numbers = numbers or (spec.task.numbers if spec.task else 0)

    prices = state.multipliers.prices() if state.multipliers else None
    reports: dict[str, list[Any]] = {name: [] for name in names}
    rounds = max(round(owed / TUNING.updates_per_round), 1)
    for updates in map(len, np.array_split(np.arange(owed), rounds)):
        steps, rows = _replayed(options, state._replace(**learners), spec, rng)
        chances = row_chances(steps, rows, options.worst_case)
        if prices and state.multipliers:
            steps = steps._replace(margin=(margin := np.asarray(steps.margin) / prices.unit))
            chances = state.multipliers.focused(chances, margin[:rows])
        this = Round(steps, rows, chances, features, updates, int(state.trials), numbers, prices)
        seed = int(rng.integers(2**63))  # each thread needs a generator of its own
        own = np.random.default_rng(seed), np.random.default_rng(seed + 1), rng
        rngs = dict(zip(_LEARNERS, own, strict=True))
        *others, last = (partial(_LEARNERS[x], settings, learners[x], this, rngs[x]) for x in names)
        # Within a round the learners are independent, and none of them fills two cores.
        with contextlib.ExitStack() as threads:
            futures = [threads.enter_context(in_background(work)) for work in others]
            result = last(check)
        results = [*(each.result() for each in futures), result]
        for name, (learner, new) in zip(names, results, strict=True):
            learners[name] = learner
            reports[name] += new
    if state.estimation and estimation.list_length(this):
        warn_of_memorization(state.replay, features)
    metrics = {name: x for each in reports.values() for name, x in mean_report(each).items()}
    return state._replace(**learners, updates_owed=np.array(state.updates_owed - owed)), metrics


def _replayed(
    options: Belief, state: State, spec: Spec, rng: np.random.Generator
) -> tuple[Steps, int]:
    estimator = state.estimation and state.estimation.estimator.parameters
    readers = (state.features, estimator, state.units, _gamma(options, spec))
    jump_period = _defaults(options, spec).jump_period
    return replayed(state.replay, _replayed_rows(options, spec), rng, *readers, jump_period)


# Adapting


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _memory_after(actor: BeliefActor, start: BeliefState, episode: Rollout) -> BeliefState:
    def step(memory: BeliefState, row: Rollout) -> tuple[BeliefState, None]:
        result = Percept(jnp.nan_to_num(row.final_obs), row.reward, row.terminated | row.truncated)
        after = actor.perceived(actor.acted(memory, row.obs, row.action), result)
        return tree_where(row.valid, after, memory), None

    return jax.lax.scan(step, start, episode)[0]

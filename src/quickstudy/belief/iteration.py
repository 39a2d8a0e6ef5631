"""One iteration of `belief`: it learns from the trials so far, and meanwhile plays new ones."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from quickstudy.belief import critic_route, estimation, model_route, teaching
from quickstudy.belief.constraints import margins
from quickstudy.belief.listed import TaskList, answered
from quickstudy.belief.options import Options, discount, schedule_for, settings_for, task_vectors
from quickstudy.belief.settings import Round
from quickstudy.belief.state import State, sampled, steps_of, stored
from quickstudy.belief.trials import Schedule, played, row_chances
from quickstudy.belief.tuning import TUNING
from quickstudy.core.episodes import by_episode, score_metrics, slot_returns
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Rollout, Spec
from quickstudy.learning.arrays import host_rng
from quickstudy.learning.updates import in_background, mean_report, working_copy


def iterate(
    options: Options, state: State, collect: Collect, key: PRNGKeyArray
) -> tuple[State, Metrics]:
    (warm_up_key, play_key, learn_key, match_key), spec = jax.random.split(key, 4), collect.spec
    schedule, is_first = schedule_for(options, spec), not state.replay.written.any()
    whole_only = schedule._replace(steps=schedule.steps - schedule.short_steps, short_trials=0)
    (leader, *challengers), vectors = state.routes, partial(task_vectors, options, spec)

    def play(actor: Any, schedule: Schedule, key: PRNGKeyArray) -> list[Rollout]:
        return played(schedule, collect, actor, state.features, vectors, key)

    teacher = getattr(collect, "teacher", lambda: None)() if is_first else None
    if teacher is not None:
        play_all = partial(play, schedule=schedule)
        state = teaching.taught(options, state, spec, teacher, play_all, warm_up_key)
    elif is_first:
        for each in jax.random.split(warm_up_key, TUNING.warm_up_iterations):
            trials = play(state.explorer(leader, is_random=True), schedule, each)
            state = stored(options, state, spec, trials)
            state = state._replace(features=state.next_features)
    explorer = state.explorer(leader, is_random=is_first and teacher is None)
    with in_background(partial(_learn, options, state, spec, host_rng(learn_key))) as learning:
        whole, *others = play(explorer, schedule, play_key)
        for route in challengers:  # a critic learns poorly from another policy's steps alone
            others += play(state.explorer(route, is_random=is_first), whole_only, warm_up_key)
    learned, metrics = learning.result()
    state = learned if teacher is None else teaching.with_the_copy(learned, state)
    if state.estimation is not None and not is_first:
        calibration = state.calibration.after(whole, spec.task, state.modelling is not None)
        state = state._replace(calibration=calibration)
    if state.multipliers is not None and not is_first:
        multipliers = state.multipliers.after(whole, state.features.specifications.risk)
        state = state._replace(multipliers=multipliers)
        metrics["limit_pressure"] = float(multipliers.pressure.max())
    if state.contest and state.contest.is_match_due:
        leads, steps = _match(state, collect, schedule, discount(options, spec), match_key)
        state = state._replace(contest=state.contest.after_batch(leads, steps))
        metrics["critic_lead"] = float(leads.mean())

    scores = by_episode(jax.tree.map(lambda x: x[:, None], whole), schedule.quota)
    metrics |= score_metrics(*(each[..., -1] for each in scores))
    if state.contest:
        metrics["uses_critic"] = int(state.routes[0] == "critic")
    return stored(options, state, spec, [whole, *others]), metrics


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
    return slot_returns(trials._replace(reward=trials.reward - state.units.typical(gamma) * cost))


# The fields of `State` that learn, and what takes each through a round.
_LEARNERS: dict[str, Callable[..., Any]] = {
    "estimation": estimation.learned,
    "modelling": model_route.learned,
    "sac": critic_route.learned,
}


def _learn(
    options: Options, state: State, spec: Spec, rng: np.random.Generator, check: Callable[[], None]
) -> tuple[State, Metrics]:
    """Take the updates that are owed, in rounds. `check` raises if they are no longer wanted."""
    state, owed = state._replace(features=state.next_features), int(state.updates_owed)
    settings = settings_for(options, spec)
    needs_model = "model" in state.routes or state.candidates is not None
    is_active = state.estimation is not None, needs_model, "critic" in state.routes
    names = list(itertools.compress(_LEARNERS, is_active))
    learners = {name: working_copy(getattr(state, name)) for name in names}

    def having_learned() -> State:
        new = state._replace(**learners)
        if not (new.candidates and new.modelling):
            return new
        model, unit = new.modelling.model.average, new.units.typical(discount(options, spec))
        return new._replace(candidates=new.candidates.judged_by(model, new.units.zero, unit))

    reports: dict[str, list[Any]] = {name: [] for name in names}
    rounds = max(round(owed / TUNING.updates_per_round), 1)
    for updates in map(len, np.array_split(np.arange(owed), rounds)):
        this = _round(options, having_learned(), spec, updates, rng)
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
    metrics = {name: x for each in reports.values() for name, x in mean_report(each).items()}
    return having_learned()._replace(updates_owed=np.array(state.updates_owed - owed)), metrics


def _round(
    options: Options, state: State, spec: Spec, updates: int, rng: np.random.Generator
) -> Round:
    features = state.features
    numbers = state.estimation.average.numbers if state.estimation else features.told_size
    numbers = numbers or (spec.task.numbers if spec.task else 0)
    prices = state.multipliers.prices() if state.multipliers else None
    sample = sampled(options, state, spec, rng)
    if prices:
        sample.info["margin"] = sample.info["margin"] / prices.unit
    rows, recorded = sample.rows, None
    listed = len(tasks.distinct) if (tasks := TaskList.of(sample, features, numbers)) else 0
    if tasks and state.modelling:
        bare = partial(steps_of, options, state._replace(estimation=None, candidates=None), spec)
        recorded, shifted = bare(sample), tasks.shifted(sample, rng)
        model, unit = state.modelling.model.average, state.units.typical(discount(options, spec))
        sample = answered(shifted, recorded, bare(shifted), model, features, unit)
    elif tasks and state.estimation:
        tasks.warn_of_memorization(features)
    steps = steps_of(options, state, spec, sample)
    chances = row_chances(steps, rows, options.worst_case)
    if state.multipliers:
        chances = state.multipliers.focused(chances, np.asarray(steps.margin)[:rows])
    sizes = updates, int(state.trials), numbers
    return Round(steps, rows, chances, features, *sizes, prices, state.reach, listed, recorded)

"""All that `belief` learns and keeps, which is what a checkpoint holds."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from quickstudy.belief import critic_route, model_route
from quickstudy.belief.actor import BeliefActor, BeliefState, Explorer
from quickstudy.belief.calibration import Calibration
from quickstudy.belief.candidates import Candidates, with_candidates
from quickstudy.belief.constraints import Multipliers
from quickstudy.belief.contest import Contest
from quickstudy.belief.estimation import Estimation
from quickstudy.belief.estimator import Estimator
from quickstudy.belief.model_route import Modelling
from quickstudy.belief.networks import SAC, Features, Reach
from quickstudy.belief.options import (
    Options,
    defaults_for,
    discount,
    has_model,
    replayed_rows,
    schedule_for,
    task_vectors,
)
from quickstudy.belief.trials import RewardUnits, Sample, Steps, as_steps, with_trials
from quickstudy.belief.tuning import TUNING
from quickstudy.core.options import default_for
from quickstudy.core.specifications import Specifications
from quickstudy.core.types import AnyArray, Rollout, Spec
from quickstudy.learning.replay import Replay
from quickstudy.learning.updates import TrainState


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
    candidates: Candidates | None = None  # with a model, for numbers that only the reward shows

    @property
    def routes(self) -> tuple[str, ...]:
        """Those that now learn and play. The first one leads."""
        return self.contest.routes if self.contest else ("model" if self.modelling else "critic",)

    @property
    def reach(self) -> Reach | None:
        return self.modelling.policy.average.scale.reach() if self.modelling else None

    def actor(self, route: str) -> BeliefActor:
        if route == "model":
            policy = self.modelling and self.modelling.policy.average
        else:
            policy = self.sac and self.sac.average_policy
        assert policy
        estimator = self.estimation.average if self.estimation else None
        calibration, reach = self.calibration[1:], self.reach if route == "critic" else None
        return BeliefActor(
            self.features, policy, estimator, *calibration, self.start, reach, self.candidates
        )

    def explorer(self, route: str, *, is_random: bool = False, is_noise_free: bool = False) -> Any:
        return Explorer(self.actor(route), np.array(is_random), np.array(is_noise_free))


def initial_state(options: Options, spec: Spec, key: PRNGKeyArray) -> State:
    estimator_key, *critic_keys, model_key = jax.random.split(key, 5)
    knows, defaults = options.knows, defaults_for(options, spec)
    features = Features.empty(
        spec,
        remembers=knows != "nothing",
        told_task=knows == "truth",
        long_history=has_model(options, spec),
        ignored=options.ignored_observations,
        specifications=Specifications.of(options, spec),
    )
    estimator = sac = modelling = candidates = None
    if knows == "estimate":
        sizes = defaults.estimator_width, defaults.channels
        estimator = Estimator(features, spec.task, *sizes, key=estimator_key)
    beliefs = estimator.belief_size if estimator else features.told_size
    task_size = task_vectors(options, spec, []).shape[1]
    if options.route != "model":
        sac = critic_route.initial(features, beliefs, task_size, options.hidden_sizes, critic_keys)
    if features.long_history:
        hidden = [math.ceil(TUNING.policy_width_share * size) for size in options.hidden_sizes]
        modelling = model_route.initial(features, beliefs, task_size or beliefs, hidden, model_key)
        if estimator and spec.task and not spec.hides_reward:
            candidates = Candidates.of(spec.task, modelling.model.average)
    new_rows = (1 + TUNING.warm_up_iterations) * schedule_for(options, spec).most_steps
    return State(
        sac,
        modelling,
        Contest.empty(schedule_for(options, spec).rows) if sac and modelling else None,
        None if estimator is None else Estimation(TrainState.of(estimator), estimator),
        features,
        features,
        RewardUnits.empty(),
        Multipliers.empty(features.specifications),
        Calibration.empty(spec.task, features),
        BeliefState.empty(features, estimator, candidates),
        Replay.empty(spec.observation, 1, max(options.buffer_size, new_rows), new_rows),
        np.zeros((), np.int64),
        np.zeros((), np.float64),
        candidates,
    )


def stored(options: Options, state: State, spec: Spec, rollouts: list[Rollout]) -> State:
    """Add trials to the replay and to the statistics. The first rollout has the whole trials."""
    quantile = defaults_for(options, spec).reward_size_quantile
    state = state._replace(units=state.units.after(rollouts[0], discount(options, spec), quantile))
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


def sampled(options: Options, state: State, spec: Spec, rng: np.random.Generator) -> Sample:
    return Sample.of(state.replay, replayed_rows(options, spec), rng, state.features)


def steps_of(options: Options, state: State, spec: Spec, sample: Sample) -> Steps:
    """With the beliefs that the estimator would now hold."""
    estimator = state.estimation and state.estimation.estimator.parameters
    readers = (state.features, estimator, state.units, discount(options, spec))
    steps = as_steps(sample.stored, sample.info, *readers, defaults_for(options, spec).jump_period)
    if state.candidates is None:
        return steps
    return with_candidates(state.candidates, steps, sample.stored.reward)


def replayed_steps(
    options: Options, state: State, spec: Spec, rng: np.random.Generator
) -> tuple[Steps, int]:
    sample = sampled(options, state, spec, rng)
    return steps_of(options, state, spec, sample), sample.rows

"""`belief`'s options, and what follows from them for a given plant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from quickstudy.belief.settings import Settings
from quickstudy.belief.trials import Schedule
from quickstudy.belief.tuning import TUNING, Defaults
from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, default_for, option, unchosen
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Specifications, Specified
from quickstudy.core.tasks import Task
from quickstudy.core.types import Spec

_BY_PACE = "by the budget and the simulator's speed"


@dataclass(frozen=True, kw_only=True)
class Options(Specified):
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
        unchosen(1.0, lambda self, spec: defaults_for(self, spec).updates_per_step, _BY_PACE),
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


def _usual_route(spec: Spec) -> Any:
    is_small = spec.observation.size <= TUNING.max_modelled_size
    return "auto" if isinstance(spec.action, Box) and is_small else "critic"


def has_model(options: Options, spec: Spec) -> bool:
    is_continuous = isinstance(spec.action, Box)
    if options.route == "model" and not is_continuous:
        raise InputError("--route model needs continuous actions. Leave it out.")
    return is_continuous and default_for(options.route, options, spec) != "critic"


def defaults_for(options: Options, spec: Spec) -> Defaults:
    return TUNING.with_model if has_model(options, spec) else TUNING.without_model


def discount(options: Options, spec: Spec) -> float:
    low, high = TUNING.min_gamma, defaults_for(options, spec).max_gamma
    return min(max(1 - 2 / spec.horizon, low), high) if options.gamma is None else options.gamma


def _iteration_steps(options: Options, spec: Spec) -> int:
    """With a model, as many as earn one round of updates."""
    if not has_model(options, spec):
        return TUNING.updates_per_round
    ratio = default_for(options.updates_per_step, options, spec)
    return round(TUNING.updates_per_round / max(ratio, TUNING.with_model.updates_per_step))


def schedule_for(options: Options, spec: Spec) -> Schedule:
    return Schedule.of(default_for(options.iteration_steps, options, spec), spec.horizon)


def settings_for(options: Options, spec: Spec) -> Settings:
    look_ahead = TUNING.rollout_steps if options.gamma is None else round(1 / (1 - options.gamma))
    return Settings(
        options.learning_rate,
        options.batch_size,
        options.smoothness,
        min(look_ahead, spec.horizon, TUNING.max_rollout_steps),
        defaults_for(options, spec),
        Specifications.of(options, spec).envelope,
        (1 - discount(options, spec)) * TUNING.typical_value,
    )


def replayed_rows(options: Options, spec: Spec) -> int:
    """How many replayed steps have their beliefs recomputed for one round of updates."""
    schedule = schedule_for(options, spec)
    most = TUNING.model_rows if has_model(options, spec) else math.inf
    return int(max(min(20 * schedule.steps, most), min(32 * schedule.rows, 65_536), schedule.rows))


def task_vectors(options: Options, spec: Spec, tasks: Sequence[Task]) -> np.ndarray:
    """θ, for the critics and the estimator's loss. The oracle has it in its observation."""
    if spec.task is None or options.knows == "truth":
        return np.zeros((len(tasks), 0), np.float32)
    return spec.task.vectors(tasks).reshape(len(tasks), spec.task.size)

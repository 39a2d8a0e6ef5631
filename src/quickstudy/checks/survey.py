"""Find out, before training, how a host family must be run and whether its tasks really differ."""

import dataclasses
import time
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from quickstudy.checks.effects import EffectTest
from quickstudy.checks.scenarios import repeated_parts
from quickstudy.core.errors import InputError
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Cost, Task
from quickstudy.envs.adapters.host import probes, traits
from quickstudy.envs.adapters.host.family import HostFamily, declared_horizon
from quickstudy.envs.adapters.host.instance import OWN_TASK, Blueprint
from quickstudy.envs.adapters.host.masks import require_no_late_masks
from quickstudy.envs.adapters.host.probes import Trial, alike
from quickstudy.envs.keys.models import is_geometry
from quickstudy.envs.keys.parameters import is_numeric, numbers_in
from quickstudy.envs.keys.routes import Attribute, ModelField, needs_constructor
from quickstudy.envs.wrappers import unwrapped

_DRAWS, _VALUES_PER_KEY, _BASES = 64, 8, 3
_BUILDING_SECONDS = 1.0
# The most steps of an episode, and the most seconds that they may take.
_SHORT, _LONG = (100, 0.1), (1000, 1.0)


class Survey(NamedTuple):
    horizon: probes.Horizon
    cost: Cost
    habits: traits.Examination
    effects: dict[str, bool]  # whether some value of a key changed an observation or a reward
    in_place: tuple[str, ...]  # keys that need no new instance, though the constructor reads them
    steps: int  # of the longest trial episodes

    def applied_to(self, family: HostFamily) -> None:
        family.known_horizon, family.measured_cost = self.horizon.steps, self.cost
        family.adopt(self.habits.traits)
        for key in self.in_place:
            family.blueprint = _set_in_place(family.blueprint, key)


def survey(family: HostFamily, side_by_side: bool, pulse: probes.Pulse = probes.no_pulse) -> Survey:
    """`side_by_side` says that a process may hold more than one instance."""
    require_no_late_masks(family)
    if family.known_horizon is None:
        horizon = probes.find_horizon(family, pulse)
    else:
        horizon = probes.Horizon(family.known_horizon, guessed=False)
    family.known_horizon = horizon.steps
    cost = probes.measure_cost(family, pulse)
    short, long = (
        min(max(int(seconds / max(cost.step_seconds, 1e-7)), traits.BRIEF), most, horizon.steps)
        for most, seconds in (_SHORT, _LONG)
    )

    rng = np.random.default_rng(0)
    drawn = family.sample(rng, _DRAWS, "train")
    groups = {key: _groups(family, key, drawn, rng) for key in _keys(family)}
    for key, (tasks, *_) in groups.items():
        _require_same_shapes(family, key, tasks, pulse)

    habits = traits.examine(family, side_by_side, short, pulse)
    if habits.traits.one_start and long > short:  # its randomness may come late
        episodes = (probes.trace(family, drawn[0], Trial(seed), long, pulse) for seed in (0, 1))
        if not alike(*episodes):
            certain = dataclasses.replace(habits.traits, one_start=False)
            habits = habits._replace(traits=certain, reseeds=False)
    family.adopt(habits.traits)
    same_start, scheduled = repeated_parts(family, drawn[0], long, pulse)
    found = dataclasses.replace(habits.traits, same_start=same_start, scheduled=scheduled)
    habits = habits._replace(traits=found)

    test = EffectTest(family, long, pulse)
    effects = {key: test.differ(own, habits.reproducible) for key, own in groups.items()}
    pairs = {key: tasks[:2] for key, (tasks, *_) in groups.items()}
    in_place = _keys_to_set_in_place(family, pairs, short, pulse)
    family.blueprint = reduce(_set_in_place, in_place, family.blueprint)
    if cost.build_seconds < _BUILDING_SECONDS:
        # The first build read the source, and took routes that may now be cheaper. Its time would
        # leave the sampler with too few environments, and perhaps no workers.
        start = time.perf_counter()
        with probes.open_instance(family, drawn[0], pulse):
            cost = cost._replace(build_seconds=min(time.perf_counter() - start, cost.build_seconds))
    return Survey(horizon, cost, habits, effects, in_place, long)


def _keys(family: HostFamily) -> list[str]:
    own = [OWN_TASK] if family.blueprint.own_tasks else []
    return [*{**family.variation.usual, **family.variation.ood}, *own]


def _groups(
    family: HostFamily, key: str, drawn: list[Task], rng: np.random.Generator
) -> list[list[Task]]:
    """A few tasks, each with several values of the key: the lowest and the highest first."""
    values = [task[key] for task in drawn if key in task]
    if key in family.variation.ood:
        values += [family.variation.ood[key].sample(rng) for _ in range(_DRAWS)]
    values = list({task_id(value): value for value in values}.values())
    if all(map(is_numeric, values)):
        ends = [pick(values, key=np.sum) for pick in (min, max)]
        values = [*ends, *(value for value in values if all(value is not end for end in ends))]
    values = values[:_VALUES_PER_KEY] if len(values) > 1 else values * 2
    return [[{**base, key: value} for value in values] for base in drawn[:_BASES]]


def _require_same_shapes(
    family: HostFamily, key: str, tasks: list[Task], pulse: probes.Pulse
) -> None:
    limits, deadline = set(), time.monotonic() + _BUILDING_SECONDS
    for number, task in enumerate(tasks):
        if number < 2 or time.monotonic() < deadline:
            with probes.open_instance(family, task, pulse) as instance:
                family.check_spaces(instance.env, f"varying {key}")
                limits.add(declared_horizon(instance.env, family.team))
    if len(limits) > 1 and family.recipe.horizon is None:
        raise InputError(
            f"Varying {key} changes {family.name}'s step limit. Give the longest with "
            "--horizon N, and let the environment end the shorter episodes itself."
        )


def _keys_to_set_in_place(
    family: HostFamily, pairs: dict[str, list[Task]], steps: int, pulse: probes.Pulse
) -> tuple[str, ...]:
    """All that the constructor uses, if that leaves the same numbers and gives the same episodes.

    Or else none: while one is held in the constructor, it hides what the others leave stale.
    """
    safe = family.blueprint
    keys = tuple(key for key in pairs if needs_constructor(safe.route(key)))
    quick = reduce(_set_in_place, keys, safe)
    if any(needs_constructor(quick.route(key)) for key in keys):
        return ()

    def outcome(blueprint: Blueprint, first: Task, task: Task) -> tuple[int, list[probes.Row]]:
        family.blueprint = blueprint
        try:
            with seeded_globals(0), probes.open_instance(family, first, pulse) as instance:
                if task is not first:
                    with family.blame(task, "while changing task"):
                        instance.assign(task)
                rows = list(probes.episode(family, instance, task, Trial(0), steps, pulse))
                return task_id(numbers_in(unwrapped(instance.env), private=True)), rows
        finally:
            family.blueprint = safe

    for low, high in (pairs[key] for key in keys):
        built = outcome(safe, low, low), outcome(safe, high, high)
        if alike(built[0][1], built[1][1]):  # episodes this short would not show a stale value
            return ()
        for (numbers, rows), tasks in zip(built, ((high, low), (low, high)), strict=True):
            placed = outcome(quick, *tasks)
            if numbers != placed[0] or not alike(rows, placed[1]):
                return ()
    return keys


def _set_in_place(blueprint: Blueprint, key: str) -> Blueprint:
    route: Any = blueprint.route(key)
    is_field = isinstance(route, ModelField) and not is_geometry(route.inside)
    # What a shared object is lent does not show among the instance's numbers.
    if is_field or (isinstance(route, Attribute) and not route.shared):
        return blueprint.with_route(key, dataclasses.replace(route, at_source=False))
    return blueprint

"""Find out, before training, how a host family must be run, and what has an effect on it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, listed
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import SLOW_SECONDS, Cost, Traits
from quickstudy.plants.adapters.host import probes, traits
from quickstudy.plants.adapters.host.comparing import same
from quickstudy.plants.adapters.host.family import HostFamily, declared_horizon
from quickstudy.plants.adapters.host.instance import OWN_TASK, Blueprint
from quickstudy.plants.checks.effects import (
    GLANCE,
    Case,
    Effect,
    EffectTest,
    action_effects,
    key_groups,
)
from quickstudy.plants.keys.models import is_geometry
from quickstudy.plants.keys.parameters import numbers_in
from quickstudy.plants.keys.routes import Attribute, ModelField, needs_constructor
from quickstudy.plants.recording import FEWEST_STEPS, Episode, Player, Trial, alike, trial_tasks

ONE_START = (
    "The seed changes nothing: the same actions always give the same episode, so the proof covers "
    "one start."
)
_SEEDS, _SLOW_SEEDS, _MOST_NAMED = 6, 3, 5
_BUILDING_SECONDS = 1.0  # for the values between the keys' lowest and highest
# The most steps of an episode, and the most seconds that they may take.
_SHORT, _LONG = (100, 0.1), (1000, 1.0)


class Survey(NamedTuple):
    horizon: probes.Horizon
    cost: Cost
    habits: traits.Examination
    effects: dict[str, Effect]  # of each key, on the observations and the reward
    actions: dict[str, Effect]
    in_place: tuple[str, ...]  # keys that need no new instance, though the constructor reads them

    def applied_to(self, family: HostFamily) -> None:
        family.known_horizon, family.measured_cost = self.horizon.steps, self.cost
        family.adopt(self.habits.traits)
        for key in self.in_place:
            family.blueprint = _set_in_place(family.blueprint, key)


def survey(family: HostFamily, side_by_side: bool) -> Survey:
    """`side_by_side` says that a process may hold more than one instance."""
    if family.known_horizon is None:
        horizon = probes.find_horizon(family)
    else:
        horizon = probes.Horizon(family.known_horizon, guessed=False)
    family.known_horizon = horizon.steps
    family.measured_cost = cost = probes.measure_cost(family)
    is_slow = cost.fixed_seconds > SLOW_SECONDS
    short, long = (
        min(max(int(seconds / max(cost.step_seconds, 1e-7)), FEWEST_STEPS), most, horizon.steps)
        for most, seconds in (_SHORT, _LONG)
    )
    short = long if is_slow else short  # so that a few episodes serve all the checks

    drawn = trial_tasks(family)
    own = [OWN_TASK] if family.blueprint.own_tasks else []
    keys = [*{**family.variation.usual, **family.variation.ood}, *own]
    groups = {key: key_groups(family, key, drawn) for key in keys}
    with closing(_CheckingPlayer(family, drawn[0], cost)) as player:
        if cost.build_seconds < SLOW_SECONDS:
            player.check_shapes([tasks for tasks, *_ in groups.values()])
        habits = traits.examine(family, side_by_side, short, long)
        family.adopt(habits.traits)
        player.reuses = habits.reproducible and cost.build_seconds > SLOW_SECONDS

        glance = short if is_slow else GLANCE
        test = EffectTest(family, player.play, drawn[0], cost.step_seconds, glance, is_slow)
        for seed, episode in enumerate(habits.episodes if habits.reproducible else ()):
            test.keep(Case(drawn[0], Trial(seed)), short, episode)
        found = _repeated_parts(
            habits.traits, lambda trial: test.episode(Case(drawn[0], trial), long), is_slow
        )
        reseeds = habits.reseeds and found.one_start
        habits = habits._replace(traits=found, reseeds=reseeds, episodes=())
        if not habits.reproducible:
            test.look_for_noise()
        actions = action_effects(family, test, drawn)
        effects = {key: test.of_key(tasks) for key, tasks in groups.items()}

    # The first build may have imported the simulator. Its time would leave the sampler with too
    # few environments, and perhaps no workers.
    cost = cost._replace(build_seconds=player.build_seconds)
    in_place: tuple[str, ...] = ()
    if cost.reset_seconds < max(cost.build_seconds, SLOW_SECONDS):  # else a rebuild is cheap
        pairs = {key: tasks[:2] for key, (tasks, *_) in groups.items()}
        in_place = _keys_to_set_in_place(family, pairs, short)
    if in_place and cost.build_seconds < SLOW_SECONDS:  # the new routes build faster
        family.blueprint = reduce(_set_in_place, in_place, family.blueprint)
        player.check_shapes([drawn[:1]])
        cost = cost._replace(build_seconds=player.build_seconds)
    return Survey(horizon, cost, habits, effects, actions, in_place)


def _repeated_parts(traits: Traits, episode: Callable[[Trial], Episode], is_slow: bool) -> Traits:
    """Add whether the start is always the same, and which columns always take the same course.

    Held-out conditions are not held-out scenarios: a controller can learn such parts by heart.
    """
    usual = episode(Trial(0))
    # These episodes are longer than those that found one start, and randomness may come late.
    one_start = traits.one_start and alike(usual, episode(Trial(1)))
    first = usual.obs
    same_start, is_scheduled = True, np.ptp(first, axis=0) > 0
    for seed in range(1, _SLOW_SEEDS if is_slow else _SEEDS):
        if same_start or is_scheduled.any():
            other = episode(Trial(seed, actions=seed - 1)).obs[: len(first)]
            shared = first[: len(other)]
            same_start &= np.array_equal(shared[0], other[0])
            is_scheduled &= (shared == other).all(axis=0) & (np.ptp(shared, axis=0) > 0)
    scheduled = tuple(np.flatnonzero(is_scheduled).tolist())
    return dataclasses.replace(
        traits, one_start=one_start, same_start=same_start, scheduled=scheduled
    )


def scenario_warning(traits: Traits) -> str | None:
    columns = [f"obs[{column}]" for column in traits.scheduled[:_MOST_NAMED]]
    found = [ONE_START] if traits.one_start else []
    found += ["Every episode has the same start."] * (traits.same_start and not traits.one_start)
    if columns:
        found.append(f"Every episode has the same schedule of {listed(columns, 'and')}.")
    if not found:
        return None
    return " ".join(found) + (
        " A controller can learn that by heart, and still pass on held-out conditions. To vary it, "
        "draw it from self.np_random in reset."
    )


class _CheckingPlayer:
    """Plays episodes, and refuses a task whose spaces or step limit differ from the others'."""

    def __init__(self, family: HostFamily, usual: Task, cost: Cost) -> None:
        self._family, self._usual, self._limits = family, usual, set[int | None]()
        self._live: Player | None = None
        self.reuses = False  # an instance for the next episode of the same task
        self.build_seconds = cost.build_seconds

    def play(self, case: Case, steps: int, reference: Episode | None = None, /) -> Episode:
        return self._player(case.task).play(case.trial, steps, reference)

    def check_shapes(self, groups: Sequence[Sequence[Task]]) -> None:
        deadline = time.monotonic() + _BUILDING_SECONDS
        for tasks in groups:
            for number, task in enumerate(tasks):
                if number < 2 or time.monotonic() < deadline:
                    self._player(task)
        self.close()

    def close(self) -> None:
        player, self._live = self._live, None
        if player is not None:
            player.instance.close()

    def _player(self, task: Task) -> Player:
        if self.reuses and self._live and same(self._live.task, task):
            return self._live
        self.close()
        self._live = player = Player.seeded(self._family, task)
        family, env = self._family, player.instance.env
        self.build_seconds = min(self.build_seconds, player.build_seconds)
        changed = [key for key in task if not same(task[key], self._usual.get(key))]
        keys = listed(changed or task or ["the task"], "and")
        family.check_spaces(env, f"varying {keys}")
        self._limits.add(declared_horizon(env, family.team))
        if len(self._limits) > 1 and family.recipe.horizon is None:
            raise InputError(
                f"Varying {keys} changes {family.name}'s step limit. Give the longest with "
                "--horizon N, and let the environment end the shorter episodes itself."
            )
        return player


def _keys_to_set_in_place(
    family: HostFamily, pairs: dict[str, list[Task]], steps: int
) -> tuple[str, ...]:
    """The keys that the constructor uses, if setting them in place gives the same episodes.

    It is all or none: a key that forces a rebuild hides what the others leave stale.
    """
    safe = family.blueprint
    keys = tuple(key for key in pairs if needs_constructor(safe.route(key)))
    quick = reduce(_set_in_place, keys, safe)
    if any(needs_constructor(quick.route(key)) for key in keys):
        return ()

    def outcome(blueprint: Blueprint, first: Task, task: Task) -> tuple[int, Episode]:
        family.blueprint = blueprint
        try:
            with Player.seeded(family, first) as player:
                if task is not first:
                    player.assign(task)
                episode = player.play(Trial(0), steps)
                return task_id(numbers_in(player.core, private=True)), episode
        finally:
            family.blueprint = safe

    for low, high in (pairs[key] for key in keys):
        built = outcome(safe, low, low), outcome(safe, high, high)
        if alike(built[0][1], built[1][1]):  # episodes this short would not show a stale value
            return ()
        for (numbers, episode), tasks in zip(built, ((high, low), (low, high)), strict=True):
            placed = outcome(quick, *tasks)
            if numbers != placed[0] or not alike(episode, placed[1]):
                return ()
    return keys


def _set_in_place(blueprint: Blueprint, key: str) -> Blueprint:
    route: Any = blueprint.route(key)
    is_field = isinstance(route, ModelField) and not is_geometry(route.inside)
    # A value in a shared object does not show among the instance's numbers.
    if is_field or (isinstance(route, Attribute) and not route.shared):
        return blueprint.with_route(key, dataclasses.replace(route, at_source=False))
    return blueprint

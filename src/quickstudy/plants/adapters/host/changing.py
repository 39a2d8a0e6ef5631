"""Find out how each key can change in mid-episode, and refuse one that cannot."""

import dataclasses
from contextlib import suppress

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.comparing import same, seeded_entropy
from quickstudy.plants.adapters.host.instance import OWN_TASK
from quickstudy.plants.keys.parameters import numbers_in
from quickstudy.plants.keys.paths import parse_path
from quickstudy.plants.keys.routes import (
    Argument,
    Attribute,
    BySetter,
    ResetOption,
    Route,
    needs_constructor,
)
from quickstudy.plants.recording import Player, Trial

_STEPS = 30
_TOLERANCE = 1e-3  # of the key's effect; a solver's warm start may differ by a little


def find_live_routes(family: BlueprintFamily, examples: list[Task], option: str) -> None:
    """Setting a key just after a reset must give the episode of a simulator that was built so."""
    first = examples[0]
    for key in first:
        other = next((x[key] for x in examples if not same(x[key], first[key])), None)
        if other is None or key in family.blueprint.live:
            continue
        second = {**first, key: other}
        is_own = key == OWN_TASK and family.blueprint.own_tasks
        route = BySetter() if is_own else family.blueprint.route(key)
        routes = _places(family, key, first, second) if isinstance(route, Argument) else (route,)
        live = {**family.blueprint.live, key: routes}
        family.blueprint = dataclasses.replace(family.blueprint, live=live)
        is_start = isinstance(route, ResetOption) or getattr(route, "reset_modifies", False)
        if is_start or not (routes and _acts_as_if_built_so(family, first, second, route)):
            raise InputError(
                f"{key} cannot change in mid-episode, as {option} asks: setting it in a running "
                f"{family.name} is not the same as starting with it. Have step read it from an "
                "attribute, and work out there what follows from it. Or fix it with --env-arg."
            )


def _places(family: BlueprintFamily, key: str, first: Task, second: Task) -> tuple[Route, ...]:
    """The attributes in which the constructor keeps an argument, whatever it calls them."""
    kept = []
    for task in (first, second):
        with Player(family, task) as player:
            core = player.core
            numbers = numbers_in(core, private=True) | numbers_in(core) | vars(core)
            kept.append({name for name, x in numbers.items() if _is_copy(x, task[key])})
    paths = sorted(map(parse_path, kept[0] & kept[1]))
    return tuple(Attribute((), name, tuple(inside)) for name, *inside in paths)


def _is_copy(kept: object, value: object) -> bool:
    if isinstance(value, float | np.ndarray) and isinstance(kept, float | np.number | np.ndarray):
        return np.shape(kept) == np.shape(value) and np.allclose(kept, value, 1e-6, 0)
    return isinstance(kept, int | float | str | list | tuple) and same(kept, value)


def _acts_as_if_built_so(family: BlueprintFamily, first: Task, second: Task, route: Route) -> bool:
    def episode(start: Task, then: Task) -> np.ndarray:
        steps, trial = min(_STEPS, family.known_horizon or _STEPS), Trial(0, 0, hold=5)
        with seeded_globals(0), Player(family, start) as player:
            rows = player.rows(trial, steps)
            next(rows)
            if then is not start:
                player.instance.change(then)
            return np.array([[*row.obs, row.reward] for row in rows])

    def distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return np.abs(ours[: len(theirs)] - theirs[: len(ours)]).max(axis=0)

    with seeded_entropy():
        built = episode(second, second)
        effect = distance(built, episode(first, first))
        if distance(built, episode(second, second)).any() or not effect.any():
            return not needs_constructor(
                route
            )  # the episodes are noisy or equal, so judge by route
        with suppress(Exception):
            error = distance(built, episode(first, second))
            return bool((error <= _TOLERANCE * effect + 1e-6 * np.abs(built).max(axis=0)).all())
    return False

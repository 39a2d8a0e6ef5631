"""A task family with imperfect sensors and actuators, `--redraw-every` or `--drift`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.options import checked_value, flag
from quickstudy.core.tasks import LATER, LATER_DRAWS, Task, task_id, with_course
from quickstudy.core.types import Split
from quickstudy.plants.adapters.host.changing import find_live_routes
from quickstudy.plants.distributions import Distribution, plain
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.transforms.imperfections import DELAY, Imperfections
from quickstudy.plants.transforms.wrapped import Wrapped

_EXAMPLES = 16


class RealPlant(Wrapped):
    def __init__(self, inner: Family, recipe: Recipe) -> None:
        if inner.team is not None:
            raise InputError(
                f"{flag(min(recipe.real_plant))} is for one agent, with no --discount-rate."
            )
        self.imperfections = Imperfections.of(recipe, inner)
        self._drawn = {k: x for k, x in recipe.real_plant.items() if isinstance(x, Distribution)}
        super().__init__(inner, imperfections=self.imperfections, own_keys=tuple(self._drawn))
        self.recipe = recipe
        self._steps, self._glides = recipe.redraw_every or recipe.drift, bool(recipe.drift)
        if self._drawn or self._steps:
            self._add_conditions(recipe)

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        """The simulator's own keys are drawn first, so they are those of the plain family."""
        tasks = self.inner.sample(rng, count, split)
        if self._steps:
            later = self.inner.sample(rng, count * LATER_DRAWS, split)
            tasks = [
                with_course(task, later[n::count], self._steps, self._glides)
                for n, task in enumerate(tasks)
            ]
        return [
            {**task, **{key: _whole(key, x.sample(rng)) for key, x in self._drawn.items()}}
            for task in tasks
        ]

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """A task whose conditions stay fixed. A drawn imperfection that it leaves out is 0."""
        given = {key: plain(values.get(key, 0)) for key in self._drawn}
        Imperfections.of(dataclasses.replace(self.recipe, **given), self.inner)  # which checks them
        if DELAY in given:
            longest = self.imperfections.longest_delay
            checked_value("A task's action_delay", given[DELAY], int, at_most=longest)
        own = self.inner.task_from({k: x for k, x in values.items() if k not in given})
        return {**own, **{key: _whole(key, value) for key, value in given.items()}}

    def distinct_tasks(self, split: Split) -> int | None:
        return None if self._drawn else self.inner.distinct_tasks(split)

    def _add_conditions(self, recipe: Recipe) -> None:
        inner, option = self.inner, "--drift" if self._glides else "--redraw-every"
        if not inner.has_keys:
            raise InputError(
                f"{inner.name}'s tasks are a benchmark's own, so it takes only a fixed "
                "noise, bias, delay and lag."
            )
        if clash := [key for key in self._drawn if key in recipe.vary]:
            raise InputError(f"{clash[0]} is given by both --vary and {flag(clash[0])}. Drop one.")
        drawn = {**inner.variation.drawn, **self._drawn}
        self.variation = dataclasses.replace(inner.variation, drawn=drawn)
        self.varies = inner.varies or bool(self._drawn)
        if not self._steps:
            return
        if not inner.varies:
            raise InputError(f"Nothing varies in {inner.name}, so {option} needs a --vary.")
        if inner.has_lanes:
            raise InputError(
                f"{inner.name} is a vector environment, so {', '.join(inner.variation.usual)} "
                f"cannot change in mid-episode. For {option}, name a single one."
            )
        self.label_keys = inner.label_keys | {LATER}
        splits: list[Split] = ["train", "ood"] if inner.variation.ood else ["train"]
        for split in splits:
            examples = inner.sample(np.random.default_rng(0), _EXAMPLES, split)
            if self._glides:
                _require_real_numbers(inner, examples)
            if inner.has_instances:
                find_live_routes(inner.plain, examples, option)


def _whole(key: str, value: Any) -> Any:
    return round(value) if key == DELAY else np.asarray(value, float)[()]


def _require_real_numbers(family: Family, examples: list[Task]) -> None:
    listed = {k for k, x in family.variation.drawn.items() if x.kind == "choice"}
    for key, value in examples[0].items():
        is_real = isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f"
        is_measured = key in family.variation.usual and isinstance(value, int | float)
        has_one_value = len({task_id(task[key]) for task in examples}) == 1
        if not (is_real or is_measured) or (key in listed and not has_one_value):
            raise InputError(
                f"{key} cannot --drift, since nothing lies between its values. Give it a range, or "
                "use --redraw-every."
            )

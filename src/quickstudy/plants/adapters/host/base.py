"""What families of Python simulators share: a blueprint, and the routes that keys take."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.tasks import Task
from quickstudy.core.types import Split, Traits
from quickstudy.plants.adapters.host.instance import Blueprint
from quickstudy.plants.adapters.host.routing import Router
from quickstudy.plants.keys.paths import MISSING
from quickstudy.plants.keys.routes import Argument, ResetOption
from quickstudy.plants.recipe import Recipe, Variation
from quickstudy.plants.recording import blamed


class BlueprintFamily(Family):
    backend: Literal["host", "vector"] = "host"
    has_keys = True
    recipe: Recipe

    def __init__(self, recipe: Recipe, blueprint: Blueprint) -> None:
        self.recipe, self.name, self.blueprint = recipe, recipe.label, blueprint
        self._is_examined = blueprint.borrowed  # the user's live plant is not ours to try out
        rng = np.random.default_rng(0)
        usual, beyond = (
            {key: MISSING if x.kind == "scale" else x.sample(rng) for key, x in varied.items()}
            for varied in (recipe.vary, recipe.vary_ood)
        )
        self._varied = beyond | usual
        self._cells = recipe.conditions.examples() if recipe.conditions else {}
        self._examples = {key: x for key, x in usual.items() if x is not MISSING} | self._cells

    @property
    def env_class(self) -> Any:
        return getattr(self.blueprint.build, "creator", None)

    def blame(self, task: Task, doing: str = "while starting") -> AbstractContextManager[None]:
        return blamed(self, task, doing)

    def route_of(self, key: str) -> str:
        return str(self.blueprint.route(key))

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        return list(islice(self.variation.tasks(rng, split), count))

    def distinct_tasks(self, split: Split) -> int | None:
        return None if self.blueprint.own_tasks else self.variation.distinct_tasks(split)

    @property
    def is_examined(self) -> bool:
        return self._is_examined

    def adopt(self, found: Traits) -> None:
        self.blueprint, self._is_examined = replace(self.blueprint, traits=found), True

    @contextmanager
    def _router(self) -> Iterator[Router]:
        """The family keeps the routes that it finds."""
        router = Router(self.name, self.blueprint, self._examples, self.blame)
        yield router
        self.blueprint = router.blueprint

    def _route_keys(self, router: Router) -> None:
        """Find the routes of the recipe's keys, and from them the variation."""
        router.add(self.recipe.env_args, self._varied, self._cells)
        columns = []
        if (table := self.recipe.conditions) is not None:
            columns = table.keys_among(router.blueprint.routes, self.name, router.known_keys())
        self.variation = Variation.of(self.recipe, columns, partial(self._nominal, router))

    def _nominal(self, router: Router, key: str) -> Any:
        return router.nominal(key)

    def _route_task(self, task: Task, unrouted: Collection[str] = ()) -> list[str]:
        """Route a task that a user has described. Gives the keys that might go unread."""
        with self._router() as router:
            router.add({}, {key: value for key, value in task.items() if key not in unrouted}, {})
            router.require_arguments(task)
        varied, unsure = {*self.variation.usual, *self.variation.ood}, []
        for key in sorted(task.keys() - varied):  # the others are tried before training
            route = self.blueprint.route(key)
            is_undeclared = isinstance(route, Argument) and not route.is_declared
            if is_undeclared or isinstance(route, ResetOption):
                if offer := suggestion(key, varied - task.keys()):
                    raise InputError(f"{self.name} names no argument {key!r}.{offer}")
                unsure.append(key)
        return unsure

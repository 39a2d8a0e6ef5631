"""What families of Python simulators share: a blueprint, and the routes that keys take."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code, suggestion
from quickstudy.core.family import Family
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.watchdog import Watched
from quickstudy.plants.adapters.host.instance import Blueprint
from quickstudy.plants.adapters.host.routing import Router
from quickstudy.plants.keys.paths import MISSING
from quickstudy.plants.keys.routes import Argument, ResetOption
from quickstudy.plants.recipe import Recipe, Variation


class BlueprintFamily(Family):
    backend: Literal["host", "vector"] = "host"
    has_keys = True
    recipe: Recipe

    def __init__(self, recipe: Recipe, blueprint: Blueprint) -> None:
        self.recipe, self.name, self.blueprint = recipe, recipe.label, blueprint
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

    def open(self, task: Task) -> Any:
        """An `Instance` that also has the user's `env`."""
        raise NotImplementedError

    @contextmanager
    def blame(self, task: Task, doing: str = "while starting", advice: str = "") -> Iterator[None]:
        """Report an exception as the environment's, with its task."""
        try:
            with Watched(self.name, starting=doing == "while starting"):
                yield
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            unexpected = isinstance(error, TypeError) and "unexpected keyword" in str(error)
            if unexpected and any(repr(key) in str(error) for key in self.blueprint.arguments):
                raise InputError(f"{self.name} refused an --env-arg: {error}.") from error
            where = f"{self.name} failed {doing} on {describe_task(task)}"
            raise raised_by_user_code(where, error, advice) from error

    @contextmanager
    def _router(self) -> Iterator[Router]:
        """The family keeps the routes that it finds."""
        router = Router(self.name, self.blueprint, self._examples, self.blame)
        yield router
        self.blueprint = router.blueprint

    def _route_keys(self, router: Router) -> None:
        """Of the recipe, which gives the variation."""
        router.add(self.recipe.env_args, self._varied, self._cells)
        columns = []
        if (table := self.recipe.conditions) is not None:
            columns = table.keys_among(router.blueprint.routes, self.name, router.known_keys())
        self.variation = Variation.of(self.recipe, columns, partial(self._nominal, router))

    def _nominal(self, router: Router, key: str) -> Any:
        return router.nominal(key)

    def _route_task(self, task: Task, unrouted: Collection[str] = ()) -> list[str]:
        """Of one that a user has described. Gives the keys that may be swallowed unread."""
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

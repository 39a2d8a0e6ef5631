"""What the probes of a host environment need of its family."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import Task
from quickstudy.envs.adapters.host.instance import Blueprint
from quickstudy.envs.tasks.recipe import Recipe


class BlueprintFamily(Family):
    backend: Literal["host", "vector"] = "host"
    recipe: Recipe
    blueprint: Blueprint

    def open(self, task: Task) -> Any:
        """An `Instance` that also has the user's `env`."""
        raise NotImplementedError

    @contextmanager
    def blame(self, task: Task, doing: str = "while starting", advice: str = "") -> Iterator[None]:
        """Report an exception as the environment's, with its task."""
        try:
            yield
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            unexpected = isinstance(error, TypeError) and "unexpected keyword" in str(error)
            if unexpected and any(repr(key) in str(error) for key in self.blueprint.arguments):
                raise InputError(f"{self.name} refused an --env-arg: {error}.") from error
            where = f"{self.name} failed {doing} on {describe_task(task)}"
            raise raised_by_user_code(where, error, advice) from error

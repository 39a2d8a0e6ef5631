"""Tasks that are dicts of numbers, as compiled and MuJoCo families have."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, blamed_on, suggestion
from quickstudy.core.family import Family
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import Split
from quickstudy.plants.names import FAMILIES
from quickstudy.plants.recipe import Recipe, Variation, shuffled


class FieldTasks(Family):
    """A varied key replaces that field of the environment's own task, or adds an optional one."""

    has_keys = True
    recipe: Recipe
    env: Any

    def __init__(self, recipe: Recipe, env: Any, optional_fields: Mapping[str, Any]) -> None:
        self.recipe, self.name = recipe, recipe.label
        self.is_builtin = self.name in FAMILIES
        if recipe.setter is not None:
            raise InputError(f"{self.name} takes no setter: vary the fields of its task.")
        rng, self._sample_task = np.random.default_rng(0), env.sample_task
        with blamed_on(f"{self.name} failed to give its tasks"):
            self.own_fields, self._sets = env.sample_task(rng), env.task_sets()
        if not isinstance(self.own_fields, Mapping):
            raise InputError(f"{self.name}.sample_task must give a dict, not {self.own_fields!r}.")
        for task in (task for tasks in self._sets.values() for task in tasks):
            if not isinstance(task, Mapping) or task.keys() != self.own_fields.keys():
                raise InputError(
                    f"{self.name}.task_sets has the task {task!r}. Each must be a dict with the "
                    "same keys as sample_task gives, so define that too."
                )
        self._example = {**optional_fields, **self.own_fields}
        self.variation = Variation.of(recipe, self._measured_keys(), self._nominal)
        self.varies = bool(self.own_fields or self.variation.usual)
        for key, distribution in (*self.variation.usual.items(), *self.variation.ood.items()):
            for _ in range(16):
                self._field(key, distribution.sample(rng))

    @property
    def env_class(self) -> Any:
        return type(self.env)

    def parameters(self) -> dict[str, Any]:
        return dict(self._example)

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        own = self._own_tasks(rng, split)
        has_ood_set = split == "ood" and split in self._sets and not self.variation.ood
        tasks: list[Task] = []
        for varied in islice(self.variation.tasks(rng, "test" if has_ood_set else split), count):
            fields = {key: self._field(key, value) for key, value in varied.items()}
            tasks.append({**next(own), **fields})
        return tasks

    def distinct_tasks(self, split: Split) -> int | None:
        if not self.own_fields.keys() - self.variation.usual.keys() and self.variation.units:
            return self.variation.distinct_tasks(split)
        fixed = not (self.variation.usual or (split == "ood" and self.variation.ood))
        return len(self._sets[split]) if fixed and self._sets.get(split) else None

    def task_from(self, values: Mapping[str, Any]) -> Task:
        task = {key: self._field(key, value) for key, value in values.items()}
        if missing := [key for key in self.own_fields if key not in task]:
            wanted = " ".join(f"{key}=..." for key in missing)
            raise InputError(f"A task of {self.name} also needs --task {wanted}")
        return task

    def _own_tasks(self, rng: np.random.Generator, split: Split) -> Iterator[Task]:
        if fixed := self._sets.get(split):
            yield from shuffled(fixed, rng)
        while True:
            yield self._sample_task(rng)

    def _measured_keys(self) -> list[str]:
        if (table := self.recipe.conditions) is None:
            return []
        return table.keys_among(self._example, self.name, self._example)

    def _nominal(self, key: str) -> Any:
        self._field(key, self._example.get(key))
        rng = np.random.default_rng(0)
        if len({task_id(self._sample_task(rng).get(key)) for _ in range(8)}) > 1:
            raise InputError(
                f"{self.name} draws its own {key}, so there is no one value to scale. Give a range."
            )
        return self._example[key]

    def _field(self, key: str, value: Any) -> np.ndarray:
        """The value as an array like the environment's own. Refuse a wrong key or shape."""
        if key not in self._example:
            raise InputError(
                f"A task of {self.name} has no {key!r}.{suggestion(key, self._example)} "
                f"It has: {', '.join(self._example) or 'nothing'}."
            )
        example = np.asarray(self._example[key])
        array = np.asarray(value, object)
        numeric = all(isinstance(x, int | float) and np.isfinite(x) for x in array.flat)
        if array.shape != example.shape or not numeric:
            raise InputError(
                f"{self.name}'s {key} must be finite numbers of shape {example.shape}, "
                f"not {array.tolist()!r}."
            )
        whole = example.dtype.kind != "f" and all(x == int(x) for x in array.flat)
        return array.astype(example.dtype if whole else float)

"""Tasks that are dicts of numbers, as compiled and MuJoCo families have."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, blamed_on, suggestion
from quickstudy.core.spaces import ActionSpace, Space
from quickstudy.core.types import Spec, Split, Task
from quickstudy.envs.recipe import Recipe


class FieldTasks:
    """A varied key replaces that field of the environment's own task, or adds an optional one."""

    spaces: tuple[Space, ActionSpace]
    spec: Spec

    def __init__(self, recipe: Recipe, env: Any, optional_fields: Mapping[str, Any]) -> None:
        self.recipe, self.name, self.variation = recipe, recipe.label, recipe.variation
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
        self.varies = bool(self.own_fields or recipe.vary)
        for key, distribution in (*recipe.vary.items(), *recipe.vary_ood.items()):
            for _ in range(16):
                self._field(key, distribution.sample(rng))

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        own = self._own_tasks(rng, split)
        has_ood_set = split == "ood" and split in self._sets and not self.variation.ood
        tasks: list[Task] = []
        for _ in range(count):
            varied = self.variation.sample(rng, "test" if has_ood_set else split)
            fields = {key: self._field(key, value) for key, value in varied.items()}
            tasks.append({**next(own), **fields})
        return tasks

    def distinct_tasks(self, split: Split) -> int | None:
        """The size of a fixed split."""
        fixed = not (self.variation.usual or (split == "ood" and self.variation.ood))
        return len(self._sets[split]) if fixed and self._sets.get(split) else None

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """The task that a user has described."""
        task = {key: self._field(key, value) for key, value in values.items()}
        if missing := [key for key in self.own_fields if key not in task]:
            wanted = " ".join(f"{key}=..." for key in missing)
            raise InputError(f"A task of {self.name} also needs --task {wanted}")
        return task

    def _own_tasks(self, rng: np.random.Generator, split: Split) -> Iterator[Task]:
        """A fixed set is drawn without replacement, and begun again once it is used up."""
        while True:
            if fixed := self._sets.get(split):
                yield from (fixed[index] for index in rng.permutation(len(fixed)))
            else:
                yield self._sample_task(rng)

    def _field(self, key: str, value: Any) -> np.ndarray:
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

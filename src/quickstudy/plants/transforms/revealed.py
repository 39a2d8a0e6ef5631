"""A task family whose observations include the task: what an oracle is trained on."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import masked
from quickstudy.core.spaces import Box, Group, Masked, without_mask
from quickstudy.core.tasks import Task, at_start, task_id
from quickstudy.plants.transforms.rules import Fields
from quickstudy.plants.transforms.wrapped import Wrapped

_EXAMPLES = 64


@dataclass(frozen=True)
class _Fields:
    """A task as named vectors: a key's numbers, or a flag for each value that it can choose.

    The names become part of the space, so a run refuses tasks that would mean something else.
    """

    # For each key, the names and ids of its values if they are not numbers.
    choices: tuple[tuple[str, tuple[tuple[str, int], ...]], ...]

    def __call__(self, task: Task, xp: Any = np) -> dict[str, Any]:
        fields = {}
        for key, values in self.choices:
            if key not in task:
                raise InputError(f"To reveal a task, it needs a value for {key}.")
            if not values:
                fields[key] = xp.concatenate(_numbers(task[key], xp))
            for name, chosen in values:
                fields[f"{key}={name}"] = np.array([task_id(task[key]) == chosen], np.float32)
        return fields


class _Revealed(Wrapped):
    """All but the observations is the plain family's."""

    reveals_task = True

    def __init__(self, plain: Family, fields: Fields, example: Task):
        super().__init__(plain, fields=fields)
        self.shown = fields
        shown = fields(example)
        boxes = (Box(x.shape, (-np.inf,), (np.inf,), "float32") for x in shown.values())
        own, action = plain.spaces
        parts = (without_mask(own), Group(tuple(shown), tuple(boxes)))
        seen = Group(("observation", "task"), parts)
        self.spaces = masked(seen, action) if isinstance(own, Masked) else seen, action

    def observed(self, obs: Any, task: Task) -> dict[str, Any]:
        return self.with_task(obs, self.shown(task))

    def with_task(self, obs: Any, shown: dict[str, Any]) -> dict[str, Any]:
        """A mask that came apart from the observation stays apart."""
        if isinstance(self.spaces[0], Masked):
            return obs | {"observation": {"observation": obs["observation"], "task": shown}}
        return {"observation": obs, "task": shown}


def revealed(family: Family) -> Family:
    if not family.varies:
        raise InputError(
            f"{family.name} has only one task, so there is nothing to reveal. Say what varies, as "
            'in --vary "KEY=uniform(1,5)", or "KEY=choice(2)" for one value.'
        )
    examples = family.sample(np.random.default_rng(0), _EXAMPLES, "train")
    if family.task_fields(examples[0]) is not None:
        return _Revealed(family, family.task_fields, examples[0])
    keys = sorted(at_start(examples[0]))
    fields = _Fields(tuple((key, _choices(family, key, examples)) for key in keys))
    return _Revealed(family, fields, examples[0])


def revealed_columns(family: Family, tasks: Sequence[Task]) -> np.ndarray:
    """What a `revealed` family adds to the observation, at the start of each task."""
    assert isinstance(family, _Revealed)
    shown = (family.shown(at_start(task)).values() for task in tasks)
    return np.array([np.concatenate([np.ravel(x) for x in each]) for each in shown])


def _choices(family: Family, key: str, examples: list[Task]) -> tuple[tuple[str, int], ...]:
    drawn = [each[key] for each in (family.variation.usual, family.variation.ood) if key in each]
    listed = [value for each in drawn if each.kind == "choice" for value in each.arguments]
    try:
        values = [*listed, *(task[key] for task in examples)]
        if len({sum(part.size for part in _numbers(value, np)) for value in values} - {0}) == 1:
            return ()
    except (TypeError, ValueError):
        pass
    if not listed:
        raise InputError(
            f"{family.name}'s {key} cannot be revealed: it is not the same count of numbers in "
            "every task, nor drawn by choice(...). Leave out --reveal-task, or in compare give "
            "--no-oracle."
        )
    return tuple(sorted({(str(value), task_id(value)) for value in listed}))


def _numbers(value: Any, xp: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [part for item in value for part in _numbers(item, xp)]
    if xp is np and np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"{value!r} is not a number")
    return [xp.asarray(value, np.float32).reshape(-1)]

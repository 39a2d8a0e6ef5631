"""A task family whose observations include the task: what an oracle is trained on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import masked
from quickstudy.core.protocols import Instance, Simulations
from quickstudy.core.spaces import Box, Group, Masked, without_mask
from quickstudy.core.tasks import LATER, Task, at_start, task_id
from quickstudy.core.types import BatchStep, Spec
from quickstudy.plants.transforms.wrapped import Wrapped

_EXAMPLES = 64

Fields = Callable[..., Any]  # of a task, its named vectors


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
        super().__init__(plain)
        self._fields = fields
        shown = fields(example)
        boxes = (Box(x.shape, (-np.inf,), (np.inf,), "float32") for x in shown.values())
        own, action = plain.spaces
        parts = (without_mask(own), Group(tuple(shown), tuple(boxes)))
        seen = Group(("observation", "task"), parts)
        self.spaces = masked(seen, action) if isinstance(own, Masked) else seen, action
        if plain.backend == "compiled":
            self.dynamics = _RevealedDynamics(plain.dynamics, fields, self.spec)

    def observed(self, obs: Any, task: Task) -> dict[str, Any]:
        return self.with_task(obs, self._fields(task))

    def with_task(self, obs: Any, shown: dict[str, Any]) -> dict[str, Any]:
        """A mask that came apart from the observation stays apart."""
        if isinstance(self.spaces[0], Masked):
            return obs | {"observation": {"observation": obs["observation"], "task": shown}}
        return {"observation": obs, "task": shown}

    def open(self, task: Task) -> Instance:
        return _RevealedInstance(self.inner.open(task), self, task)

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        own = without_mask(self.inner.spaces[0]).size
        return _RevealedSimulations(self.inner.open_batch(num_envs, threads), self._fields, own)


class _RevealedInstance:
    def __init__(self, plain: Any, family: _Revealed, task: Task) -> None:
        self._plain, self._fields, self._task = plain, family._fields, family._fields(task)
        self._changes = LATER in task
        self._with_task = family.with_task
        self.step: Any = self._step
        self.close = plain.close

    def assign(self, task: Task) -> None:
        self._plain.assign(task)
        self._task, self._changes = self._fields(task), LATER in task

    def reset(self, seed: int | None) -> Any:
        return self._shown(self._plain.reset(seed))

    def _step(self, action: Any) -> tuple[Any, ...]:
        obs, *rest = self._plain.step(action)
        return self._shown(obs), *rest

    def _shown(self, obs: Any) -> Any:
        now = self._fields(self._plain.conditions) if self._changes else self._task
        return self._with_task(obs, now)


class _RevealedSimulations:
    def __init__(self, plain: Any, fields: Fields, own: int) -> None:
        self._plain, self._fields, self.state = plain, fields, plain.state
        self._own = own  # columns before a mask that comes apart from the observation

    def assign(self, tasks: Sequence[Task]) -> None:
        self._plain.assign(tasks)
        self._tasks, self._changes = tasks, LATER in tasks[0]
        self._told: tuple[Any, np.ndarray] = (None, np.zeros(0))

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self._shown(self._plain.reset(env_ids, seeds))

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        self._plain.advance(env_ids, actions)

    def outcome(self) -> BatchStep:
        result = self._plain.outcome()
        return result._replace(obs=self._shown(result.obs))

    def _shown(self, obs: np.ndarray) -> np.ndarray:
        now = self._plain.conditions if self._changes else self._tasks
        if now is not self._told[0]:
            self._told = now, np.stack([np.concatenate([*self._fields(t).values()]) for t in now])
        return np.hstack([obs[:, : self._own], self._told[1], obs[:, self._own :]])


@dataclass(frozen=True)
class _RevealedDynamics:
    plain: Any
    fields: Fields
    spec: Spec

    def reset(self, task: Task, key: Any) -> tuple[Any, Any]:
        state, obs = self.plain.reset(task, key)
        return state, self._with_task(obs, task, state)

    def step(self, task: Task, state: Any, action: Any, key: Any) -> Any:
        state, obs, *rest = self.plain.step(task, state, action, key)
        return state, self._with_task(obs, task, state), *rest

    def _with_task(self, obs: Any, task: Task, state: Any) -> Any:
        task = self.plain.conditions(task, state) if LATER in task else task
        xp = obs.__array_namespace__()  # JAX, which a worker that reads this file must not import
        return xp.concatenate([obs, *self.fields(task, xp).values()])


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

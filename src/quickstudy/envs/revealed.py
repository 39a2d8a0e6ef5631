"""A task family whose observations include the task: what an oracle is trained on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.masks import masked
from quickstudy.core.protocols import (
    BatchTasks,
    Dynamics,
    HostTasks,
    Instance,
    Simulations,
    TaskFamily,
)
from quickstudy.core.spaces import Box, Group, Masked, without_mask
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Array, BatchStep, Cost, Key, Spec, Task
from quickstudy.envs.adapters.meta_world.family import MetaWorldFamily

if TYPE_CHECKING:
    from quickstudy.envs.adapters.compiled.family import CompiledFamily
    from quickstudy.envs.adapters.host.family import HostFamily
    from quickstudy.envs.tasks.field_tasks import FieldTasks

    Plain = HostFamily | FieldTasks | MetaWorldFamily

_EXAMPLES = 64

Fields = Callable[..., dict[str, Array]]


@dataclass(frozen=True)
class _Fields:
    """A task as named vectors: a key's numbers, or a flag for each value that it can choose.

    The names become part of the space, so a run refuses tasks that would mean something else.
    """

    # For each key, the names and ids of its values if they are not numbers.
    choices: tuple[tuple[str, tuple[tuple[str, int], ...]], ...]

    def __call__(self, task: Task, xp: Any = np) -> dict[str, Array]:
        fields = {}
        for key, values in self.choices:
            if key not in task:
                raise InputError(f"To reveal a task, it needs a value for {key}.")
            if not values:
                fields[key] = xp.concatenate(_numbers(task[key], xp))
            for name, chosen in values:
                fields[f"{key}={name}"] = np.array([task_id(task[key]) == chosen], np.float32)
        return fields


class _Revealed:
    def __init__(self, plain: "Plain", fields: Fields, example: Task):
        self.plain, self.fields = plain, fields
        self.name, self.recipe, self.varies = plain.name, plain.recipe, plain.varies
        self.sample, self.task_from = plain.sample, plain.task_from
        shown = fields(example)
        boxes = (Box(x.shape, (-np.inf,), (np.inf,), "float32") for x in shown.values())
        own, action = plain.spaces
        parts = (without_mask(own), Group(tuple(shown), tuple(boxes)))
        seen = Group(("observation", "task"), parts)
        self.spaces = masked(seen, action) if isinstance(own, Masked) else seen, action

    @property
    def spec(self) -> Spec:
        return Spec(*self.spaces, self.plain.spec.horizon)

    def with_task(self, obs: Any, shown: dict[str, Array]) -> dict[str, Any]:
        """From an observation of the plain family. A mask that came apart from it stays apart."""
        if isinstance(self.spaces[0], Masked):
            return obs | {"observation": {"observation": obs["observation"], "task": shown}}
        return {"observation": obs, "task": shown}


class _RevealedHost(_Revealed):
    plain: "HostFamily | MetaWorldFamily"

    def open(self, task: Task) -> Instance:
        return _RevealedInstance(self.plain.open(task), self, task)

    def cost(self) -> Cost:
        return self.plain.cost()


class _RevealedInstance:
    def __init__(self, plain: Instance, family: _Revealed, task: Task) -> None:
        self._plain, self._fields, self._task = plain, family.fields, family.fields(task)
        self._with_task = family.with_task
        self.step: Any = self._step
        self.close = plain.close

    def assign(self, task: Task) -> None:
        self._plain.assign(task)
        self._task = self._fields(task)

    def reset(self, seed: int | None) -> Any:
        return self._with_task(self._plain.reset(seed), self._task)

    def _step(self, action: Any) -> tuple[Any, ...]:
        obs, *rest = self._plain.step(action)
        return self._with_task(obs, self._task), *rest


class _RevealedBatch(_Revealed):
    def open_batch(self, lanes: int, threads: int) -> Simulations:
        assert isinstance(self.plain, BatchTasks)
        return _RevealedSimulations(self.plain.open_batch(lanes, threads), self.fields)


class _RevealedSimulations:
    def __init__(self, plain: Simulations, fields: Fields) -> None:
        self._plain, self._fields, self.state = plain, fields, plain.state

    def assign(self, tasks: Sequence[Task]) -> None:
        self._plain.assign(tasks)
        self._tasks = np.stack([np.concatenate([*self._fields(t).values()]) for t in tasks])

    def reset(self, lanes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return np.hstack([self._plain.reset(lanes, seeds), self._tasks])

    def advance(self, lanes: np.ndarray, actions: np.ndarray) -> None:
        self._plain.advance(lanes, actions)

    def outcome(self) -> BatchStep:
        result = self._plain.outcome()
        return result._replace(obs=np.hstack([result.obs, self._tasks]))


class _RevealedCompiled(_Revealed):
    plain: "CompiledFamily"

    @property
    def dynamics(self) -> Dynamics:
        return _RevealedDynamics(self.plain.dynamics, self.fields, self.spec)


@dataclass(frozen=True)
class _RevealedDynamics:
    plain: Dynamics
    fields: Fields
    spec: Spec

    def reset(self, task: Task, key: Key) -> tuple[Any, Array]:
        state, obs = self.plain.reset(task, key)
        return state, self._with_task(obs, task)

    def step(self, task: Task, state: Any, action: Array, key: Key) -> Any:
        state, obs, *rest = self.plain.step(task, state, action, key)
        return state, self._with_task(obs, task), *rest

    def _with_task(self, obs: Array, task: Task) -> Array:
        xp = obs.__array_namespace__()  # JAX, which a worker that reads this file must not import
        return xp.concatenate([obs, *self.fields(task, xp).values()])


def revealed(family: "Plain") -> TaskFamily:
    if not family.varies:
        raise InputError(
            f"{family.name} has only one task, so there is nothing to reveal. Say what varies, as "
            "in --vary 'KEY=uniform(1,5)', or 'KEY=choice(2)' for one value."
        )
    examples = family.sample(np.random.default_rng(0), _EXAMPLES, "train")
    if isinstance(family, MetaWorldFamily):
        return _RevealedHost(family, family.task_fields, examples[0])
    fields = _Fields(tuple((key, _choices(family, key, examples)) for key in sorted(examples[0])))
    if isinstance(family, BatchTasks):
        return _RevealedBatch(family, fields, examples[0])
    kind = _RevealedHost if isinstance(family, HostTasks) else _RevealedCompiled
    return kind(family, fields, examples[0])


def unrevealed(family: TaskFamily) -> TaskFamily:
    return family.plain if isinstance(family, _Revealed) else family


def _choices(
    family: "HostFamily | FieldTasks", key: str, examples: list[Task]
) -> tuple[tuple[str, int], ...]:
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


def _numbers(value: Any, xp: Any) -> list[Array]:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [part for item in value for part in _numbers(item, xp)]
    if xp is np and np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"{value!r} is not a number")
    return [xp.asarray(value, np.float32).reshape(-1)]

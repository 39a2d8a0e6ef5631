"""A task family made from a compiled environment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.spaces import describe_action_space, describe_space
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Spec, Split, Task
from quickstudy.envs.compiled_env import CompiledEnv
from quickstudy.envs.recipe import Recipe


@dataclass(frozen=True)
class FlatDynamics:
    """The environment on flat observations and a policy's actions.

    Two with equal settings compare equal, and so share their compiled programs.
    """

    env: CompiledEnv = field(compare=False)
    settings: tuple[type, int]
    spec: Spec
    reset_seed: int | None

    def reset(self, task: Task, key: Array) -> tuple[Any, Array]:
        if self.reset_seed is not None:
            key = jax.random.key(self.reset_seed)
        state, obs = self.env.reset(task, key)
        return state, self.spec.observation.flatten(obs, jnp)

    def step(
        self, task: Task, state: Any, action: Array, key: Array
    ) -> tuple[Any, Array, Array, Array, dict[str, Array]]:
        legal = self.spec.action.legal(action, jnp)
        state, obs, reward, terminated, info = self.env.step(task, state, legal, key)
        return state, self.spec.observation.flatten(obs, jnp), reward, terminated, info


class CompiledFamily:
    """A varied key replaces that field of the environment's own task, or adds an optional one."""

    def __init__(
        self, recipe: Recipe, env: CompiledEnv, optional_fields: Mapping[str, Any] | None = None
    ) -> None:
        name, variation = recipe.label, recipe.variation
        for needed in ("observation_space", "action_space", "horizon"):
            if not hasattr(env, needed):
                raise InputError(f"{name} needs a {needed} attribute.")
        if recipe.setter is not None:
            raise InputError("A compiled environment takes no setter: vary the fields of its task.")
        self.recipe, self.name, self.env, self.variation = recipe, name, env, variation
        self.spaces = describe_space(env.observation_space), describe_action_space(env.action_space)
        self.spec = Spec(*self.spaces, recipe.horizon or int(env.horizon))
        if min(self.spec.horizon, *(space.size for space in self.spaces)) < 1:
            raise InputError(f"{name} has an empty space or no steps. Check its arguments.")
        settings = (type(env), task_id(vars(env)))
        self.dynamics = FlatDynamics(env, settings, self.spec, recipe.reset_seed)

        rng = np.random.default_rng(0)
        self.own_fields, self._sets = env.sample_task(rng), env.task_sets()
        self._example = {**(optional_fields or {}), **self.own_fields}
        self.varies = bool(self.own_fields or variation.usual)
        for key, distribution in (*variation.usual.items(), *variation.ood.items()):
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
                yield self.env.sample_task(rng)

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

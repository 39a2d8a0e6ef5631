"""A task family made from a compiled environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from quickstudy.core.errors import InputError
from quickstudy.core.rewards import not_one_number
from quickstudy.core.spaces import describe_action_space, describe_space
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Spec, Task
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv
from quickstudy.envs.adapters.compiled.gymnasium_view import GymnasiumView
from quickstudy.envs.tasks.field_tasks import FieldTasks
from quickstudy.envs.tasks.recipe import Recipe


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
        if jnp.size(reward) != 1:
            raise not_one_number(type(self.env).__name__, f"has shape {jnp.shape(reward)}")
        return state, self.spec.observation.flatten(obs, jnp), reward, terminated, info


class CompiledFamily(FieldTasks):
    backend = "compiled"
    env: CompiledEnv

    def __init__(
        self, recipe: Recipe, env: CompiledEnv, optional_fields: Mapping[str, Any] | None = None
    ) -> None:
        for needed in ("observation_space", "action_space", "horizon"):
            if not hasattr(env, needed):
                raise InputError(f"{recipe.label} needs a {needed} attribute.")
        self.env = env
        self.spaces = describe_space(env.observation_space), describe_action_space(env.action_space)
        self.known_horizon = recipe.horizon or int(env.horizon)
        if min(self.spec.horizon, *(space.size for space in self.spaces)) < 1:
            raise InputError(f"{recipe.label} has an empty space or no steps. Check its arguments.")
        settings = (type(env), task_id(vars(env)))
        self.dynamics = FlatDynamics(env, settings, self.spec, recipe.reset_seed)
        super().__init__(recipe, env, optional_fields or {})

    def open(self, task: Task) -> "_Instance":
        """For a few trial episodes. The sampler uses `dynamics`."""
        return _Instance(self.env, task, self.spec.horizon)


class _Instance:
    def __init__(self, env: CompiledEnv, task: Task, horizon: int) -> None:
        self._view = view = GymnasiumView(env, task)
        view.max_episode_steps = horizon
        self.step: Any = view.step

    def assign(self, task: Task) -> None:
        self._view.set_task(task)

    def close(self) -> None:
        self._view.close()

    def reset(self, seed: int | None) -> Any:
        return self._view.reset(seed=seed)[0]

"""A simulator that JAX compiles: its base class, its task family, and a Gymnasium view of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.episodes import not_one_number
from quickstudy.core.errors import InputError
from quickstudy.core.spaces import describe_action_space, describe_space
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import Spec, Split
from quickstudy.plants.adapters.field_tasks import FieldTasks
from quickstudy.plants.names import builtin_class
from quickstudy.plants.recipe import Recipe


class CompiledEnv(ABC):
    """A task family written as pure JAX functions of one episode.

    It also has `observation_space` and `action_space` (Gymnasium's) and a `horizon`. Its
    attributes are compiled in as constants; whatever differs between tasks belongs in the task.
    """

    observation_space: Any
    action_space: Any
    horizon: int

    @abstractmethod
    def sample_task(self, rng: np.random.Generator) -> Task:
        """A dict of numbers and NumPy arrays, with the same shapes every time."""

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        """Fixed tasks for some splits. The other splits draw from `sample_task`."""
        return {}

    @abstractmethod
    def reset(self, task: Task, key: PRNGKeyArray) -> tuple[Any, Any]:
        """The first state and observation."""

    @abstractmethod
    def step(
        self, task: Task, state: Any, action: Array, key: PRNGKeyArray
    ) -> tuple[Any, Any, Float[Array, ""], Bool[Array, ""], dict[str, Array]]:
        """The next state, observation, reward, terminated and info. The action is a legal one."""


class GymnasiumView(gymnasium.Env[Any, Any]):
    """A compiled environment behind Gymnasium's interface, for other libraries.

    The task holds across resets. Until one is set it is a fixed one, the same everywhere.
    """

    def __init__(self, env: CompiledEnv, task: Task | None = None) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = env.horizon
        self.task = env.sample_task(np.random.default_rng(0)) if task is None else task
        self._env = env
        self._reset = jax.jit(lambda task, seed: env.reset(task, jax.random.key(seed)))
        self._step = jax.jit(
            lambda task, state, action, seed: env.step(task, state, action, jax.random.key(seed))
        )
        self._state: Any = None
        self._steps = 0

    def sample_tasks(self, count: int) -> list[Task]:
        return [self._env.sample_task(self.np_random) for _ in range(count)]

    def set_task(self, task: Task) -> None:
        self.task = {key: np.asarray(value) for key, value in task.items()}

    reset_task = set_task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, obs = self._reset(self.task, self._seed())
        self._steps = 0
        return self._on_host(obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, obs, reward, terminated, info = self._step(
            self.task, self._state, np.asarray(action), self._seed()
        )
        self._steps += 1
        truncated = self._steps >= self.max_episode_steps and not terminated
        return self._on_host(obs), float(reward), bool(terminated), truncated, jax.device_get(info)

    def _seed(self) -> np.uint32:
        return self.np_random.integers(2**32, dtype=np.uint32)

    def _on_host(self, obs: Any) -> Any:
        if isinstance(self.observation_space, gymnasium.spaces.Discrete):
            return np.int64(obs)
        return jax.tree.map(np.array, obs)


def make_builtin(family: str, task: Task | None = None, **arguments: Any) -> GymnasiumView:
    return GymnasiumView(builtin_class(family)(**arguments), task)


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

    def open(self, task: Task) -> Any:
        """An instance for trial episodes. The sampler uses `dynamics`."""
        return _Instance(self.env, task, self.spec.horizon)


class _Instance:
    def __init__(self, env: CompiledEnv, task: Task, horizon: int) -> None:
        self._view = view = GymnasiumView(env, task)
        view.max_episode_steps = horizon
        self.step: Any = view.step
        self.assign, self.close = view.set_task, view.close

    def reset(self, seed: int | None) -> Any:
        return self._view.reset(seed=seed)[0]

"""One live environment on the host. It hides the differences between Gymnasium and old Gym."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.global_random import seeded_globals
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Task
from quickstudy.envs.attributes import (
    find_in_layers,
    layers,
    seed_own_generators,
    unwrapped,
    write_path,
)

# The key under which a task holds what the environment's own `sample_tasks` gave.
OWN_TASK = "task"

Setter = Callable[[Any, Task], None]


@dataclass(frozen=True)
class Blueprint:
    """How to get an environment for a task."""

    build: Callable[..., Any]
    arguments: Mapping[str, Any]
    constructor_keys: frozenset[str] = frozenset()  # the other keys of a task are attributes
    own_tasks: bool = False
    setter: Setter | None = None
    reset_seed: int | None = None
    edits_arguments: bool = False  # as a path like config.drag may; each instance then gets a copy
    borrowed: bool = False  # the user's own live object, which is not ours to close


class HostInstance:
    def __init__(self, blueprint: Blueprint, task: Task) -> None:
        self._blueprint = blueprint
        self._built_for: Any = None
        self._stream = np.random.default_rng(0)
        self.env: Any = None
        self.reset_info: Mapping[Any, Any] = {}
        self.step: Callable[[Any], Any] = self._first_step
        self.assign(task)

    def assign(self, task: Task) -> None:
        """Switch task. Only a changed constructor argument needs a new environment."""
        blueprint = self._blueprint
        task = _private_copy(task)
        arguments = {key: task[key] for key in task if key in blueprint.constructor_keys}
        # With other keys, an attribute that the last task set would linger.
        built_for = (task_id(arguments), sorted(task))
        if built_for != self._built_for:
            self.close()
            fixed = blueprint.arguments
            fixed = _private_copy(fixed) if blueprint.edits_arguments else fixed
            self.env = blueprint.build(**{**fixed, **arguments})
            self._built_for = built_for
            self._resets_with_seed: bool | None = None
            self.step = self._first_step

        rest = {key: value for key, value in task.items() if key not in arguments}
        if blueprint.own_tasks and OWN_TASK in rest:
            find_in_layers(self.env, "reset_task", "set_task")(rest.pop(OWN_TASK))
        if blueprint.setter is not None and rest:
            blueprint.setter(self.env, rest)
        else:
            for path, value in rest.items():
                write_path(self.env, path, value)

    def reset(self, seed: int | None) -> Any:
        if self._blueprint.reset_seed is None:
            return self._reset(seed)
        if seed is not None:
            self._stream = np.random.default_rng(seed)
        with seeded_globals(self._blueprint.reset_seed):
            obs = self._reset(self._blueprint.reset_seed)
        # Only the start is fixed: what happens next is still random.
        self.seed(int(self._stream.integers(2**31)))
        return obs

    def seed(self, seed: int) -> None:
        """Seed the environment's generators without a reset."""
        seed_own_generators(self.env, seed)
        if callable(old_seed := find_in_layers(self.env, "seed")):
            old_seed(seed)
        elif isinstance(inner := unwrapped(self.env), gymnasium.Env):
            inner.np_random = np.random.default_rng(seed)

    def close(self) -> None:
        env, self.env, self._built_for = self.env, None, None
        if hasattr(env, "close") and not self._blueprint.borrowed:
            env.close()

    def _reset(self, seed: int | None) -> Any:
        if self._resets_with_seed is None:
            self._resets_with_seed = all(map(_reset_takes_seed, layers(self.env)))
        if self._resets_with_seed:
            if seed is not None:
                seed_own_generators(self.env, seed)
            result = self.env.reset(seed=seed)
        else:
            if seed is not None:
                self.seed(seed)
            result = self.env.reset()
        obs, self.reset_info = result if self._has_info(result) else (result, {})
        return obs

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        # An old environment's Tuple observation can look the same.
        is_tuple = type(self.env.observation_space).__name__ == "Tuple"
        return bool(self._resets_with_seed) or not is_tuple

    def _first_step(self, action: Any) -> Any:
        """See which API it speaks. Later steps go straight to a Gymnasium environment."""
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise TypeError(
                "step must return (observation, reward, terminated, truncated, info), "
                f"not {result!r}"
            )
        if len(result) == 5:
            self.step = self.env.step
            return result
        self.step = lambda action: _from_old_step(*self.env.step(action))
        return _from_old_step(*result)


def _private_copy(values: Mapping[str, Any]) -> dict[str, Any]:
    """An environment may edit what it is given, and other instances are given the same."""
    copies = dict(values)
    for key, value in values.items():
        with contextlib.suppress(TypeError):  # a lock or a handle, which is meant to be shared
            copies[key] = copy.deepcopy(value)
    return copies


def _reset_takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters
    forwards = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    innermost_old_gym = env is unwrapped(env) and not isinstance(env, gymnasium.Env)
    return "seed" in parameters or (forwards and not innermost_old_gym)


def _from_old_step(obs: Any, reward: Any, done: Any, info: Any) -> tuple[Any, ...]:
    truncated = bool(done and info and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not truncated, truncated, info

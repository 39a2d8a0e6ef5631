"""One live environment on the host. It hides the differences between Gymnasium and old Gym."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.episodes import charge, one_number
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import (
    Group,
    describe_action_space,
    describe_space,
    flat_action,
    nested_action,
)
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import FAILED, Setter, Traits
from quickstudy.plants.adapters.host.sources import is_kept
from quickstudy.plants.keys.applying import Assignment, Editors
from quickstudy.plants.keys.parameters import seed_inner_generators
from quickstudy.plants.keys.paths import parse_path
from quickstudy.plants.keys.routes import Attribute, BySetter, Route, needs_constructor
from quickstudy.plants.keys.writing import Loans, private_copy
from quickstudy.plants.recording import is_usable
from quickstudy.plants.wrappers import find_in_layers, layers, seed_own_generators, unwrapped

# The key under which a task holds what the environment's own `sample_tasks` gave.
OWN_TASK = "task"


@dataclass(frozen=True)
class Blueprint:
    """How to get an environment for a task."""

    build: Callable[..., Any]
    arguments: Mapping[str, Any]
    fixed: Mapping[str, Any] = field(default_factory=dict)  # --env-arg's other keys
    routes: Mapping[str, Route] = field(default_factory=dict)
    live: Mapping[str, tuple[Route, ...]] = field(default_factory=dict)  # for mid-episode
    own_tasks: bool = False
    setter: Setter | None = None
    reset_seed: int | None = None
    traits: Traits = field(default_factory=Traits)
    borrowed: bool = False  # the user's own live object, which is not ours to close

    def route(self, key: str) -> Route:
        if key in self.routes:
            return self.routes[key]
        name, *inside = parse_path(key)
        return Attribute((), name, tuple(inside)) if self.setter is None else BySetter()

    def with_route(self, key: str, route: Route) -> "Blueprint":
        return replace(self, routes={**self.routes, key: route})


class HostInstance:
    def __init__(self, blueprint: Blueprint, task: Task) -> None:
        self._blueprint = blueprint
        self._built_for: Any = None
        self._has_played = False
        self._stream = np.random.default_rng(0)
        self.env: Any = None
        self.loans = Loans()  # in force during each call into the environment
        self.reset_info: Mapping[Any, Any] = {}
        self.step: Callable[[Any], Any] = self._first_step
        try:
            self.assign(task)
        except BaseException:
            self.close()
            raise

    def assign(self, task: Task) -> None:
        """Switch task. Only a value that the constructor uses needs a new environment."""
        blueprint, self._task = self._blueprint, task
        values = {key: private_copy(x) for key, x in {**blueprint.fixed, **task}.items()}
        own = [values.pop(OWN_TASK)] if blueprint.own_tasks and OWN_TASK in values else []
        routes = {key: blueprint.route(key) for key in values}
        self.assignment = Assignment(routes, values, self.loans)
        # With other keys, an attribute that the last task set would linger.
        used = {key: values[key] for key in values if needs_constructor(routes[key])}
        built_for = (task_id(used), sorted(task))
        if built_for != self._built_for or blueprint.traits.rebuilds:
            self._build()
            self._built_for = built_for

        passed = {key: values[key] for key in values if isinstance(routes[key], BySetter)}
        self._set(own, self.assignment, passed)

    def change(self, task: Task) -> None:
        """Take on other values in mid-episode, along the routes that `changing.py` has found."""
        live = self._blueprint.live
        values = {key: private_copy(task[key]) for key in live if key in task}
        own = [values.pop(OWN_TASK)] if self._blueprint.own_tasks and OWN_TASK in values else []
        passed = {key: values[key] for key in values if live[key] == (BySetter(),)}
        # An argument may be kept in several places, and each needs a name.
        named = [
            (k + "'" * n, route, x) for k, x in values.items() for n, route in enumerate(live[k])
        ]
        routes, values = {k: route for k, route, _ in named}, {k: x for k, _, x in named}
        self._set(own, Assignment(routes, values, self.loans), passed)

    def reset(self, seed: int | None) -> Any:
        blueprint = self._blueprint
        if blueprint.traits.remembers and self._has_played:
            self.rebuild()
        self._has_played = True
        always_seeds = blueprint.traits.seeds_every_reset or blueprint.traits.remembers
        if blueprint.reset_seed is None and not always_seeds:
            return self._reset(seed)
        if seed is not None:
            self._stream = np.random.default_rng(seed)
        if blueprint.reset_seed is None:
            return self._reset(int(self._stream.integers(2**31)) if seed is None else seed)
        with seeded_globals(blueprint.reset_seed):
            obs = self._reset(blueprint.reset_seed)
        # Only the start is fixed: what happens next is still random.
        self.seed(int(self._stream.integers(2**31)))
        return obs

    def rebuild(self) -> None:
        """Put the same task on a new environment."""
        self.close()
        self.assign(self._task)

    def seed(self, seed: int) -> None:
        """Seed the environment's generators without a reset."""
        seed_own_generators(self.env, seed)
        if callable(old_seed := find_in_layers(self.env, "seed")):
            old_seed(seed)
        elif isinstance(inner := unwrapped(self.env), gymnasium.Env):
            inner.np_random = np.random.default_rng(seed)

    def close(self) -> None:
        env, self.env, self._built_for = self.env, None, None
        if env is None or self._blueprint.borrowed:
            return
        self.loans.clear()
        self._undoing.set_in_place(env, self._editors)
        self._close(env)

    def _set(self, own: list[Any], assignment: Assignment, for_setter: Task) -> None:
        with self.loans:
            if own:
                find_in_layers(self.env, "reset_task", "set_task")(*own)
            assignment.set_in_place(self.env, self._editors)
            if self._blueprint.setter is not None and for_setter:
                self._blueprint.setter(self.env, for_setter)

    def _close(self, env: Any) -> None:
        if hasattr(env, "close") and not is_kept(self._blueprint.build, env):
            env.close()

    def _build(self) -> None:
        self.close()
        blueprint = self._blueprint
        given = blueprint.arguments
        if blueprint.setter is not None:  # which may edit them
            given = {key: private_copy(value) for key, value in given.items()}
        with self.loans:
            arguments = self.assignment.arguments(given)
            with self.assignment.constructing():
                self.env = blueprint.build(**arguments)
            if self.assignment.may_lend and self.loans.others:
                # The constructor may have read a shared object before the task was written into it.
                first, self.env = self.env, None
                self._close(first)
                with self.assignment.constructing():
                    self.env = blueprint.build(**self.assignment.arguments(given))
        self._undoing = self.assignment.undoing(self.env)
        self._editors: Editors = {}
        self._has_played = False
        self._resets_with_seed: bool | None = None
        self.step = self._first_step

    def _reset(self, seed: int | None) -> Any:
        if self._resets_with_seed is None:
            self._resets_with_seed = reset_takes(self.env, "seed")
        if self._blueprint.traits.remembers and seed is not None:
            # Each new instance would otherwise repeat the same noise.
            seed_inner_generators(self.env, seed)
        given = {"options": options} if (options := self.assignment.reset_options()) else {}
        if self._resets_with_seed:
            given["seed"] = seed  # type: ignore[assignment]
            if seed is not None:
                seed_own_generators(self.env, seed)
        elif seed is not None:
            self.seed(seed)
        with self.loans:
            if self.assignment.acts_in_reset:
                with self.assignment.resetting(self.env, self._editors):
                    result = self.env.reset(**given)
            else:
                result = self.env.reset(**given)
        obs, self.reset_info = result if self._has_info(result) else (result, {})
        return obs

    def _has_info(self, result: Any) -> bool:
        # A vector environment may give a list, with one for each lane.
        kinds = dict | list if hasattr(self.env, "single_action_space") else dict
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], kinds)):
            return False
        # An old environment's Tuple observation can look the same.
        is_tuple = type(self.env.observation_space).__name__ == "Tuple"
        return bool(self._resets_with_seed) or not is_tuple

    def _first_step(self, action: Any) -> Any:
        """Detect old Gym's four-value step. Later steps go straight to a Gymnasium environment."""
        lends = self.loans.others or self.assignment.may_lend
        step = self._step_with_loans if lends else self.env.step
        if (parts := _action_parts(self.env)) is not None:
            step = partial(_step_nested, step, parts)
        result = step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise TypeError(
                "step must return (observation, reward, terminated, truncated, info), "
                f"not {result!r}"
            )
        if len(result) == 5:
            self.step = step
            return result
        self.step = lambda action: _from_old_step(*step(action))
        return _from_old_step(*result)

    def _step_with_loans(self, action: Any) -> Any:
        with self.loans:
            return self.env.step(action)


def reset_takes(env: Any, name: str) -> bool:
    def takes(layer: Any) -> bool:
        parameters = inspect.signature(layer.reset).parameters
        forwards = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        innermost_old_gym = layer is unwrapped(layer) and not isinstance(layer, gymnasium.Env)
        return name in parameters or (forwards and not (innermost_old_gym and name == "seed"))

    return all(map(takes, layers(env)))


def _action_parts(env: Any) -> Group | None:
    space = getattr(env, "action_space", None)
    if not hasattr(space, "spaces") or hasattr(env, "single_action_space"):
        return None
    return describe_action_space(space, may_nest=True).parts


def _step_nested(step: Callable[[Any], Any], parts: Group, action: Any) -> Any:
    return step(nested_action(parts, flat_action(parts, action)))


def _from_old_step(obs: Any, reward: Any, done: Any, info: Any) -> tuple[Any, ...]:
    truncated = bool(done and info and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not truncated, truncated, info


class EndingOnFailure:
    """`--on-failure end`: a step that raises, or that gives NaN or infinity, ends its episode.

    Where rewards are costs, ending early would pay. So a failure is charged the worst reward
    known, for each step that the episode had left.
    """

    def __init__(self, host: HostInstance, name: str, horizon: int, worst_reward: float) -> None:
        self._host, self._name, self._horizon, self._known_worst = host, name, horizon, worst_reward
        self._flatten = describe_space(host.env.observation_space).flatten
        self._stream = np.random.default_rng(0)
        self.error: BaseException | None = None  # that ended the last episode
        self.step: Callable[[Any], Any] = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._stream = np.random.default_rng(seed)
        if self.error is not None:  # its solver may be left in any state
            self._host.rebuild()
            seed = int(self._stream.integers(2**31)) if seed is None else seed
        self.error, self._left, self._worst = None, self._horizon, self._known_worst
        obs = self._host.reset(seed)
        self._last = private_copy(obs)
        return obs

    def _step(self, action: Any) -> tuple[Any, ...]:
        try:
            obs, reward, *rest = self._host.step(action)
        except (InputError, RunError):  # such as an FMU that may not be called again
            raise
        except (Exception, SystemExit) as error:
            return self._failure(error)
        reward = reward if isinstance(reward, float) else one_number(reward, self._name)
        with np.errstate(over="ignore"):
            is_finite = is_usable(self._flatten(obs), reward)
        if not is_finite:
            return self._failure(FloatingPointError("step gave NaN or infinity"))
        self._left, self._worst = self._left - 1, min(self._worst, reward)
        self._last = obs.copy() if isinstance(obs, np.ndarray) else private_copy(obs)
        return obs, reward, *rest

    def _failure(self, error: BaseException) -> tuple[Any, ...]:
        self.error = error
        return self._last, charge(self._worst, max(self._left, 1)), True, False, FAILED

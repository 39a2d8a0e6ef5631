"""A task family made from an ordinary Python environment."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code, suggestion, warn
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.spaces import ActionSpace, Space, describe_action_space, describe_space
from quickstudy.core.tasks import describe_task, task_id
from quickstudy.core.teams import Team
from quickstudy.core.types import Cost, Spec, Split, Task
from quickstudy.envs import probes
from quickstudy.envs.attributes import (
    MISSING,
    find_in_layers,
    nested_path,
    read_path,
    unwrapped,
    write_path,
)
from quickstudy.envs.distributions import task_value
from quickstudy.envs.instance import OWN_TASK, Blueprint, HostInstance
from quickstudy.envs.recipe import Recipe
from quickstudy.envs.sources import Source
from quickstudy.envs.teams.description import declared_rows, describe_team, members_of
from quickstudy.envs.teams.instance import TeamInstance


class HostFamily:
    """Its tasks hold the varied values and, under OWN_TASK, the environment's own task."""

    def __init__(self, recipe: Recipe, blueprint: Blueprint, horizon: int | None) -> None:
        name, variation = recipe.label, recipe.variation
        self.recipe, self.name, self.blueprint, self.variation = recipe, name, blueprint, variation
        self.known_horizon = horizon
        self.known_cost: Cost | None = None
        self.team: Team | None = None

        rng = np.random.default_rng(0)
        self._examples = {key: each.sample(rng) for key, each in variation.usual.items()}
        self._add_keys(
            {**{key: each.sample(rng) for key, each in variation.ood.items()}, **self._examples}
        )
        with self._plain_instance() as instance:
            env = instance.env
            self.team = team = describe_team(instance, recipe)
            self.spaces = spaces_of(env, name) if team is None else team.spaces
            own_tasks = not blueprint.borrowed and _has_own_tasks(env, name)
            self.known_horizon = horizon or declared_horizon(env, team)
        self.blueprint = dataclasses.replace(self.blueprint, own_tasks=own_tasks)
        self.varies = own_tasks or bool(variation.usual)

    @property
    def spec(self) -> Spec:
        if self.known_horizon is None:
            self.known_horizon = probes.find_horizon(self).steps
        return Spec(*self.spaces, self.known_horizon, self.team)

    def cost(self) -> Cost:
        if self.known_cost is None:
            self.known_cost = probes.measure_cost(self)
        return self.known_cost

    def open(self, task: Task) -> HostInstance | TeamInstance:
        instance = HostInstance(self.blueprint, task)
        return instance if self.team is None else TeamInstance(instance, self.team)

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        tasks = [self.variation.sample(rng, split) for _ in range(count)]
        if self.blueprint.own_tasks:
            for task, own in zip(tasks, self._sample_own(rng, count), strict=True):
                task[OWN_TASK] = own
        return list(tasks)

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """The task that a user has described. What it leaves out keeps its default."""
        task = {key: task_value(value) for key, value in values.items()}
        if self.blueprint.own_tasks and task:
            task = self._gather_own(task)
        own = [OWN_TASK] if self.blueprint.own_tasks else []
        self._add_keys({key: value for key, value in task.items() if key not in own})
        self._check_unvaried_keys(task)
        self._check_arguments(task)
        with self.blame(task), closing(self.open(task)) as instance:
            self.check_spaces(instance.env, describe_task(task))
        return task

    def check_spaces(self, env: Any, cause: str) -> None:
        pairs: Any
        if self.team is None:
            pairs = zip(self.spaces, spaces_of(env, self.name), strict=True)
        else:
            agents = members_of(env, self.name, any(x.mask_in_info for x in self.team.agents))
            pairs = [(self.team, dataclasses.replace(self.team, agents=agents))]
        for usual, found in pairs:
            if found != usual:
                raise InputError(
                    f"All tasks must share their spaces, but {cause} changes {self.name}'s "
                    f"{usual} to {found}. Keep that fixed, or give the environment spaces that "
                    "cover every task."
                )

    @contextmanager
    def blame(self, task: Task, doing: str = "while starting") -> Iterator[None]:
        """Report an exception as the environment's, with its task."""
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:
            unexpected = isinstance(error, TypeError) and "unexpected keyword" in str(error)
            if unexpected and any(repr(key) in str(error) for key in self.blueprint.arguments):
                raise InputError(f"{self.name} refused an --env-arg: {error}.") from error
            where = f"{self.name} failed {doing} on {describe_task(task)}"
            raise raised_by_user_code(where, error) from error

    def _gather_own(self, values: dict[str, Any]) -> dict[str, Any]:
        """Turn the fields of the environment's own task, given one by one, into such a task."""
        (example,) = self._sample_own(np.random.default_rng(0), 1)
        fields, build = _fields_of(example)
        if OWN_TASK in values and (not fields or isinstance(values[OWN_TASK], type(example))):
            return values
        if not fields or any(field not in values for field in fields):
            wanted = " ".join(f"{field}=..." for field in fields or [OWN_TASK])
            raise InputError(f"A task of {self.name} is given as --task {wanted}")
        rest = {key: value for key, value in values.items() if key not in fields}
        return {**rest, OWN_TASK: build(**{field: values[field] for field in fields})}

    def _check_unvaried_keys(self, task: Task) -> None:
        """A constructor with **kwargs may swallow a misspelt key, and these were never probed."""
        source, varied = self.blueprint.build, {*self.variation.usual, *self.variation.ood}
        named = source.parameters()[0] if isinstance(source, Source) else set()
        for key in sorted(task.keys() & self.blueprint.constructor_keys - named - varied):
            if offer := suggestion(key, varied - task.keys()):
                raise InputError(f"{self.name} names no argument {key!r}.{offer}")
            warn(f"{key} goes to {self.name}'s **kwargs, and may have no effect there.")

    def _sample_own(self, rng: np.random.Generator, count: int) -> list[Any]:
        seed = int(rng.integers(2**31))
        with seeded_globals(seed), self._plain_instance("in sample_tasks") as instance:
            sample_tasks = find_in_layers(instance.env, "sample_tasks")
            # Some environments seed their generator only in reset, which may need a task.
            find_in_layers(instance.env, "reset_task", "set_task")(next(iter(sample_tasks(1))))
            instance.reset(seed)
            instance.seed(seed)
            with seeded_globals(seed):
                tasks = list(sample_tasks(count))
        if len(tasks) != count:
            raise InputError(
                f"{self.name}.sample_tasks({count}) gave {len(tasks)} tasks. It must give as many "
                "as it is asked for; they may repeat."
            )
        return tasks

    @contextmanager
    def _plain_instance(self, doing: str = "while starting") -> Iterator[HostInstance]:
        """An instance with no attribute set. A varied argument may be a required one."""
        keys = self.blueprint.constructor_keys
        task = {key: value for key, value in self._examples.items() if key in keys}
        self._check_arguments(task)
        with self.blame(task, doing), closing(HostInstance(self.blueprint, task)) as instance:
            yield instance

    def _check_arguments(self, task: Task) -> None:
        if isinstance(source := self.blueprint.build, Source):
            given = {key: task[key] for key in task if key in self.blueprint.constructor_keys}
            source.check_arguments({**self.blueprint.arguments, **given})

    def _add_keys(self, examples: Mapping[str, Any]) -> None:
        """Find out whether each key is a constructor argument or an attribute."""
        source = self.blueprint.build
        if self.blueprint.setter is not None or not all(key.isidentifier() for key in examples):
            self.blueprint = dataclasses.replace(self.blueprint, edits_arguments=True)
        if self.blueprint.setter is not None or not isinstance(source, Source):
            return
        named, takes_any = source.parameters()
        self._add_constructor_keys(named & examples.keys())
        for key, value in examples.items():
            if key in self.blueprint.constructor_keys:
                continue
            with self._plain_instance() as instance:
                default = read_path(instance.env, key)
                known = [*named, *getattr(unwrapped(instance.env), "__dict__", ())]
                nested = nested_path(instance.env, key) if default is MISSING else None
                problem = None if default is MISSING else _try_writing(instance.env, key, value)
            if takes_any and key.isidentifier() and self._constructor_uses(key, value, default):
                self._add_constructor_keys({key})
            elif default is MISSING or callable(default):
                hint = f" Did you mean {nested}?" if nested else suggestion(key, known)
                raise InputError(
                    f"{key!r} is neither a constructor argument nor an attribute of {self.name}."
                    + (hint or " Name one of those, or a path such as config.drag.")
                )
            elif problem:
                raise InputError(f"Cannot set {self.name}'s {key} to {value!r}: {problem}.")

    def _add_constructor_keys(self, keys: set[str]) -> None:
        keys = keys | self.blueprint.constructor_keys
        self.blueprint = dataclasses.replace(self.blueprint, constructor_keys=frozenset(keys))

    def _constructor_uses(self, key: str, value: Any, default: Any) -> bool:
        """A constructor with **kwargs may pass a key on, reject it or swallow it."""
        keys = self.blueprint.constructor_keys | {key}
        task = {**{k: v for k, v in self._examples.items() if k in keys}, key: value}
        with self.blame(task):
            try:
                instance = HostInstance(
                    dataclasses.replace(self.blueprint, constructor_keys=keys), task
                )
            except TypeError as error:
                if key in str(error):
                    return False
                raise
            with closing(instance):
                result = task_id(read_path(instance.env, key))
        return default is MISSING or result != task_id(default) or result == task_id(value)


def spaces_of(env: Any, name: str) -> tuple[Space, ActionSpace]:
    for needed in ("reset", "step", "observation_space", "action_space"):
        if getattr(env, needed, None) is None:
            raise InputError(
                f"{name} is not an environment: it has no {needed}. It needs reset, step, "
                "observation_space and action_space, as a gymnasium.Env has."
            )
    return describe_space(env.observation_space), describe_action_space(env.action_space)


def _fields_of(task: Any) -> tuple[list[str], Callable[..., Any]]:
    if dataclasses.is_dataclass(task):
        return [field.name for field in dataclasses.fields(task) if field.init], type(task)
    if hasattr(task, "_fields"):
        return list(task._fields), type(task)
    return list(task) if isinstance(task, Mapping) else [], dict


def _try_writing(env: Any, key: str, value: Any) -> str | None:
    try:
        write_path(env, key, value)
    except (AttributeError, TypeError, ValueError) as error:
        return str(error)
    return None


def _has_own_tasks(env: Any, name: str) -> bool:
    samples = callable(find_in_layers(env, "sample_tasks"))
    if samples and not callable(find_in_layers(env, "reset_task", "set_task")):
        raise InputError(f"{name} has sample_tasks, so it also needs reset_task or set_task.")
    return samples


def declared_horizon(env: Any, team: Team | None) -> int | None:
    limit = find_in_layers(env, "_max_episode_steps", "max_episode_steps")
    limit = limit or (team and declared_rows(env, team))
    return int(limit) if isinstance(limit, int | np.integer) and limit > 0 else None

"""A task family made from an ordinary Python environment."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.extensions import extension
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import (
    ActionSpace,
    Space,
    describe_action_space,
    describe_space,
    without_bounds,
)
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.teams import Team
from quickstudy.core.types import Cost, Spec, Split, Traits
from quickstudy.plants.adapters.declared import DeclaredEnv
from quickstudy.plants.adapters.host import masks, probes, traits
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.instance import (
    OWN_TASK,
    Blueprint,
    EndingOnFailure,
    HostInstance,
)
from quickstudy.plants.adapters.host.sources import Source
from quickstudy.plants.distributions import task_value
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.recording import Player
from quickstudy.plants.wrappers import find_in_layers, timing_of, unwrapped


class HostFamily(BlueprintFamily):
    """A task holds the varied values and, under OWN_TASK, the environment's own task."""

    def __init__(self, recipe: Recipe, blueprint: Blueprint, horizon: int | None) -> None:
        super().__init__(recipe, blueprint)
        self.known_horizon = horizon
        self.measured_cost: Cost | None = None

        with self._router() as router:
            self._route_keys(router)
            with router.plain() as instance:
                env = instance.env
                if timing_of(env) or recipe.multi_agent or recipe.discount_rate is not None:
                    self.team = extension("describe_team")(instance, recipe)
                team = self.team
                self.spaces = spaces_of(env, self.name) if team is None else team.spaces
                own_tasks = not blueprint.borrowed and _has_own_tasks(env, self.name)
                self.known_horizon = horizon or declared_horizon(env, team)
                core = unwrapped(env)
                if (
                    isinstance(core, DeclaredEnv)
                    and env.observation_space is core.observation_space
                ):
                    self.set_points = core.tracked_columns()
                has_mask_method = masks.has_mask_method(env)
        self.blueprint = dataclasses.replace(self.blueprint, own_tasks=own_tasks)
        self.varies = own_tasks or bool(self.variation.usual)
        self._own_spaces, self._own_team = self.spaces, self.team
        masks.find_masks(self, has_mask_method)

    @property
    def spec(self) -> Spec:
        if self.known_horizon is None:
            self.known_horizon = probes.find_horizon(self).steps
        return super().spec

    @property
    def known_cost(self) -> Cost | None:
        return self.measured_cost

    def cost(self) -> Cost:
        if self.measured_cost is None:
            self.measured_cost = probes.measure_cost(self)
        return self.measured_cost

    @property
    def traits(self) -> Traits:
        return self.blueprint.traits if self._is_examined else Traits()

    def examine(self, side_by_side: bool) -> Traits:
        return traits.examine(self, side_by_side).traits

    def check_info(self, info: Any) -> None:
        masks.require_no_late_mask(self, info)

    def recall(self, horizon: int, traits: Traits) -> None:
        self.known_horizon = self.known_horizon or horizon
        self.blueprint = dataclasses.replace(self.blueprint, traits=traits)

    def parameters(self) -> dict[str, Any]:
        with self._router() as router:
            return router.parameters()

    def open(self, task: Task) -> Any:
        instance: Any = HostInstance(self.blueprint, task)
        if self.recipe.on_failure == "end":
            worst, horizon = self.blueprint.traits.worst_reward, self.known_horizon or 1
            instance = EndingOnFailure(instance, self.name, horizon, worst)
        instance = masks.with_masks(self, instance)
        return instance if self.team is None else extension("TeamInstance")(instance, self.team)

    def open_to_render(self, task: Task) -> Any:
        source, rendering = self.blueprint.build, copy.copy(self)
        named, takes_any = source.signature if isinstance(source, Source) else ({}, False)
        if "render_mode" in named or takes_any:
            arguments = {**self.blueprint.arguments, "render_mode": "rgb_array"}
            rendering.blueprint = dataclasses.replace(self.blueprint, arguments=arguments)
            try:
                return rendering.open(task)
            except TypeError as error:  # its **kwargs went on to something that has no such mode
                if "render_mode" not in str(error):
                    raise
        return self.open(task)

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        tasks = super().sample(rng, count, split)
        if self.blueprint.own_tasks:
            pairs = zip(tasks, self._sample_own(rng, count), strict=True)
            return [{**task, OWN_TASK: own} for task, own in pairs]
        return tasks

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """What the values leave out keeps its default."""
        task = {key: task_value(value) for key, value in values.items()}
        if self.blueprint.own_tasks and task:
            task = self._gather_own(task)
        own = [OWN_TASK] if self.blueprint.own_tasks else []
        unsure = self._route_task(task, own)
        with Player(self, task) as player:
            self.check_spaces(player.instance.env, describe_task(task))
        probes.require_read(self, task, unsure)
        return task

    def check_spaces(self, env: Any, cause: str) -> None:
        """An observation's bounds may differ, since no network reads them."""
        pairs: Any
        if self.team is None:
            pairs = zip(self._own_spaces, spaces_of(env, self.name), strict=True)
        else:
            agents = extension("members_of")(
                env, self.name, any(x.mask_in_info for x in self.team.agents)
            )
            pairs = [(self._own_team, dataclasses.replace(self.team, agents=agents))]
        for is_action, (usual, found) in enumerate(pairs):
            if found != usual and (is_action or _unbounded(found) != _unbounded(usual)):
                raise InputError(
                    f"All tasks must share their spaces, but {cause} changes {self.name}'s "
                    f"{usual} to {found}. Keep that fixed, or give the environment spaces that "
                    "cover every task."
                )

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

    def _sample_own(self, rng: np.random.Generator, count: int) -> list[Any]:
        seed = int(rng.integers(2**31))
        with (
            self._router() as router,
            self.blame(router.needed, "in sample_tasks"),
            router.opened(seed=seed) as instance,
        ):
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


def spaces_of(env: Any, name: str) -> tuple[Space, ActionSpace]:
    for needed in ("reset", "step", "observation_space", "action_space"):
        if getattr(env, needed, None) is None:
            raise InputError(
                f"{name} is not an environment: it has no {needed}. It needs reset, step, "
                "observation_space and action_space, as a gymnasium.Env has."
            )
    return describe_space(env.observation_space), describe_action_space(
        env.action_space, may_nest=True
    )


def _unbounded(seen: Space | Team) -> Any:
    if isinstance(seen, Team):
        return [(x.name, without_bounds(x.observation), x.action) for x in seen.agents]
    return without_bounds(seen)


def _fields_of(task: Any) -> tuple[list[str], Callable[..., Any]]:
    if dataclasses.is_dataclass(task):
        return [field.name for field in dataclasses.fields(task) if field.init], type(task)
    if hasattr(task, "_fields"):
        return list(task._fields), type(task)
    return list(task) if isinstance(task, Mapping) else [], dict


def _has_own_tasks(env: Any, name: str) -> bool:
    samples = callable(find_in_layers(env, "sample_tasks"))
    if samples and not callable(find_in_layers(env, "reset_task", "set_task")):
        raise InputError(f"{name} has sample_tasks, so it also needs reset_task or set_task.")
    return samples


def declared_horizon(env: Any, team: Team | None) -> int | None:
    limit = find_in_layers(env, "_max_episode_steps", "max_episode_steps")
    limit = limit or (team and extension("declared_rows")(env, team))
    return int(limit) if isinstance(limit, int | np.integer) and limit > 0 else None

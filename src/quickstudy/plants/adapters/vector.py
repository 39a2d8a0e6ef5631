"""A task family made from a vector environment. Each lane has a task of its own."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.masks import flag_span, masked, require_no_stray_mask
from quickstudy.core.spaces import Choices, describe_action_space, describe_space
from quickstudy.core.tasks import Task
from quickstudy.core.types import Traits
from quickstudy.plants.adapters.host import probes, traits
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.family import declared_horizon
from quickstudy.plants.adapters.host.instance import Blueprint, HostInstance
from quickstudy.plants.adapters.host.masks import has_mask_method
from quickstudy.plants.adapters.host.routing import Router, start
from quickstudy.plants.adapters.host.sources import Source
from quickstudy.plants.adapters.lanes import KEY, Lanes, OneLane, by_lane, pool_config
from quickstudy.plants.distributions import task_value
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.wrappers import find_in_layers, layers, unwrapped


class VectorFamily(BlueprintFamily):
    """Keys find their routes as on any simulator, in an instance with one lane."""

    backend = "vector"

    def __init__(self, recipe: Recipe, source: Source) -> None:
        super().__init__(recipe, Blueprint(source, {"num_envs": 1}, reset_seed=recipe.reset_seed))
        named, takes_any = source.signature
        if "num_envs" not in named and not takes_any:
            raise InputError(
                f"{self.name} makes a vector environment, whose size must follow the batch. Give "
                "it an argument num_envs."
            )
        if recipe.setter is not None:
            raise InputError(f"{self.name} takes no setter: vary its arguments or attributes.")
        if "num_envs" in recipe.env_args:
            raise InputError("The batch sets num_envs. Drop that --env-arg; --num-envs caps it.")
        self.takes_seed = "seed" in named or takes_any
        with self._router() as router:
            self._route_keys(router)
            with router.plain() as instance, ExitStack() as stack:
                # A SyncVectorEnv or an AsyncVectorEnv has members, with wrappers of their own.
                core = unwrapped(instance.env)
                self._has_members = hasattr(core, "env_fns")
                member = getattr(core, "envs", [None])[0] if self._has_members else None
                if self._has_members and member is None:
                    stack.callback((member := core.env_fns[0]()).close)
                self._describe(instance.env, member)
                self._find_masks(instance, member)
        self.varies = bool(self.variation.usual)

    def examine(self, side_by_side: bool) -> Traits:
        look = partial(traits.examine, self, self._has_members)
        found = look().traits
        # Rare noise may pass for shared state, so a second look must confirm that.
        if self._has_members and found.one_per_process and look().traits.one_per_process:
            raise InputError(
                f"The members of {self.name} share state, so its lanes would disturb each other. "
                "Name the single environment, whose instances then get a process each."
            )
        return Traits(rebuilds=found.rebuilds)

    def open(self, task: Task) -> OneLane:
        return OneLane(self, task)

    def parameters(self) -> dict[str, Any]:
        with self._router() as router:
            found = {} if self._is_pool else router.parameters()  # EnvPool takes no arrays
        return {key: _of_a_lane(x) for key, x in found.items() if key != "num_envs"}

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """What the values leave out keeps its default."""
        task = {key: task_value(value) for key, value in values.items()}
        probes.require_read(self, task, self._route_task(task))
        return task

    def open_batch(self, num_envs: int, threads: int) -> Lanes:
        return Lanes(self, num_envs)

    def _nominal(self, router: Router, key: str) -> Any:
        return _of_a_lane(router.nominal(key))

    def _find_masks(self, instance: HostInstance, member: Any) -> None:
        self.calls_masks = has_mask_method(instance.env) or has_mask_method(member)
        if isinstance(self.spaces[1], Choices) and not flag_span(*self.spaces):
            if not self.calls_masks and not self._is_pool:
                start(instance)
            if self.calls_masks or by_lane(instance.reset_info, KEY):
                self.spaces = masked(*self.spaces), self.spaces[1]
            require_no_stray_mask(self.name, *self.spaces)

    def _describe(self, env: Any, member: Any) -> None:
        # Trial episodes find other such wrappers, but cannot look into an AsyncVectorEnv.
        for layer in (*layers(env), *layers(member)):
            is_known = type(layer).__name__ in ("NormalizeObservation", "NormalizeReward")
            if is_known and getattr(layer, "update_running_mean", True):
                raise traits.running_statistics(self.name, type(layer).__name__)
        self.spaces = (
            describe_space(env.single_observation_space),
            describe_action_space(env.single_action_space),
        )
        self._is_pool = bool(pool_config(env))
        mode = env.metadata.get("autoreset_mode", gymnasium.vector.AutoresetMode.NEXT_STEP)
        self.autoreset = gymnasium.vector.AutoresetMode(mode).value
        self.known_horizon = (
            self.recipe.horizon
            or find_in_layers(env, "max_episode_steps")
            or pool_config(env).get("max_episode_steps")
            or getattr(env.spec, "max_episode_steps", None)
            or declared_horizon(member, None)
        )
        if not self.known_horizon:
            raise InputError(f"{self.name} declares no step limit. Give one with --horizon N.")


def _of_a_lane(value: Any) -> Any:
    """A simulator may keep a value for each lane."""
    return value[0].tolist() if isinstance(value, np.ndarray) and value.shape[:1] == (1,) else value

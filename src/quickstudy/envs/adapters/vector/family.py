"""A task family made from a vector environment. Each lane has a task of its own."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import describe_action_space, describe_space
from quickstudy.core.types import Split, Task
from quickstudy.envs.adapters.host.base import BlueprintFamily
from quickstudy.envs.adapters.host.instance import Blueprint
from quickstudy.envs.adapters.host.routing import Router
from quickstudy.envs.adapters.host.sources import Source
from quickstudy.envs.adapters.vector.lanes import Lanes, pool_config
from quickstudy.envs.tasks.distributions import task_value
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.envs.wrappers import find_in_layers, layers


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
            with router.plain() as instance:
                self._describe(instance.env)
        self.varies = bool(self.variation.usual)

    def parameters(self) -> dict[str, Any]:
        with self._router() as router:
            found = {} if self._is_pool else router.parameters()  # EnvPool takes no arrays
        return {key: _of_a_lane(x) for key, x in found.items() if key != "num_envs"}

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        return list(islice(self.variation.tasks(rng, split), count))

    def distinct_tasks(self, split: Split) -> int | None:
        return self.variation.distinct_tasks(split)

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """What the values leave out keeps its default."""
        task = {key: task_value(value) for key, value in values.items()}
        self._route_task(task)
        return task

    def open_batch(self, num_envs: int, threads: int) -> Lanes:
        return Lanes(self, num_envs)

    def _nominal(self, router: Router, key: str) -> Any:
        return _of_a_lane(router.nominal(key))

    def _describe(self, env: Any) -> None:
        for name in (type(layer).__name__ for layer in layers(env)):
            if name in ("NormalizeObservation", "NormalizeReward"):
                raise InputError(
                    f"{self.name} is wrapped in {name}, whose running statistics would be in no "
                    "checkpoint or export. Remove it: quickstudy normalizes by itself."
                )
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
        )
        if not self.known_horizon:
            raise InputError(f"{self.name} declares no step limit. Give one with --horizon N.")


def _of_a_lane(value: Any) -> Any:
    """A simulator may keep a value for each lane."""
    return value[0].tolist() if isinstance(value, np.ndarray) and value.shape[:1] == (1,) else value

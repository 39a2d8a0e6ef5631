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
from quickstudy.envs.keys.paths import MISSING
from quickstudy.envs.tasks.distributions import task_value
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.envs.tasks.variation import Variation
from quickstudy.envs.wrappers import find_in_layers, layers


class VectorFamily(BlueprintFamily):
    """Keys find their routes as on any simulator, in an instance with one lane."""

    backend = "vector"
    has_keys = True

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.recipe, self.name = recipe, recipe.label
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
        self.blueprint = Blueprint(source, {"num_envs": 1}, reset_seed=recipe.reset_seed)

        rng, varied = np.random.default_rng(0), {**recipe.vary_ood, **recipe.vary}
        examples = {k: MISSING if x.kind == "scale" else x.sample(rng) for k, x in varied.items()}
        cells = recipe.conditions.examples() if recipe.conditions else {}
        self._examples = {
            k: x for k, x in examples.items() if k in recipe.vary and x is not MISSING
        }
        self._examples |= cells
        router = self._router()
        router.add(recipe.env_args, examples, cells)
        self.blueprint, table = router.blueprint, recipe.conditions
        known = router.known_keys() if table else {}
        columns = table.keys_among(self.blueprint.routes, self.name, known) if table else []
        self.variation = Variation.of(recipe, columns, lambda key: _of_a_lane(router.nominal(key)))
        self.varies = bool(self.variation.usual)
        with router.plain() as instance:
            self._describe(instance.env)

    @property
    def env_class(self) -> Any:
        return getattr(self.blueprint.build, "creator", None)

    def parameters(self) -> dict[str, Any]:
        found = {} if self._is_pool else self._router().parameters()  # EnvPool takes no arrays
        return {key: _of_a_lane(x) for key, x in found.items() if key != "num_envs"}

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        return list(islice(self.variation.tasks(rng, split), count))

    def distinct_tasks(self, split: Split) -> int | None:
        return self.variation.distinct_tasks(split)

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """What the values leave out keeps its default."""
        task, router = {key: task_value(value) for key, value in values.items()}, self._router()
        router.add({}, task, {})
        router.require_arguments(task)
        self.blueprint = router.blueprint
        return task

    def open_batch(self, num_envs: int, threads: int) -> Lanes:
        return Lanes(self, num_envs)

    def _router(self) -> Router:
        return Router(self.name, self.blueprint, self._examples, self.blame)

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

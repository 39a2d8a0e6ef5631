"""A Meta-World benchmark as a task family. A task is a class with one of its goals."""

import dataclasses
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.options import checked_value
from quickstudy.core.spaces import Box
from quickstudy.core.types import Cost, Split, Task
from quickstudy.envs.adapters.meta_world.goals import Goals, benchmark_goals
from quickstudy.envs.adapters.meta_world.instance import MetaWorldInstance, Shelf
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.envs.tasks.variation import shuffled

# From docs/evaluation/evaluation.md in Meta-World 3.1.
GOALS_PER_CLASS, ADAPTATION_EPISODES, SCORED_EPISODES = 40, 10, 3
_HORIZON = 500
_MOST_POSITIONS = 6
_DEFAULT_ARGUMENTS = {"seed": 0, "reward_function_version": "v2"}
# Typical of its classes. Only the order of magnitude matters, to the number of environments.
_COST = Cost(step_seconds=7e-4, build_seconds=0.2, memory_bytes=60_000_000)
# Its default view is from so far off that the table is a few pixels.
_CAMERA = {"lookat": np.array([0, 0.6, 0.1]), "distance": 1.3, "azimuth": 215, "elevation": -25}


class MetaWorldFamily(Family):
    backend = "host"
    varies = is_builtin = True
    spaces = Box((39,), (-np.inf,), (np.inf,), "float64"), Box((4,), (-1.0,), (1.0,), "float32")
    scored_episodes, label_keys = SCORED_EPISODES, frozenset(["goal"])

    def __init__(self, recipe: Recipe) -> None:
        self.name, arguments = recipe.label, _checked_arguments(recipe)
        self.recipe = dataclasses.replace(recipe, env_args=arguments)
        self.known_horizon = recipe.horizon or _HORIZON
        self._goals = benchmark_goals(self.name, arguments["seed"])
        self._shelf = Shelf(arguments["reward_function_version"])

    def goals(self, split: Split) -> Goals:
        """The benchmark sets no goals aside for validation, so that uses the training ones."""
        if split == "ood":
            raise InputError(f"{self.name} has no ood split. Its held-out tasks are --split test.")
        return self._goals["test" if split == "test" else "train"]

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        """The classes in turn, and each one's goals without replacement."""
        classes = list(self.goals(split).values())
        order = rng.permutation(len(classes))
        turns = zip(*(shuffled(classes[index], rng) for index in order), strict=True)
        return list(islice((task for turn in turns for task in turn), count))

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """A class's test goals where it has them. By default, the first one of the first."""
        classes = self._goals["train"] | self._goals["test"]
        if unknown := sorted(values.keys() - {"name", "goal"}):
            raise InputError(
                f"A task of {self.name} has no {unknown[0]!r}. Give --task name=CLASS goal=N."
            )
        name = str(values.get("name", next(iter(self._goals["test"]))))
        if name not in classes:
            raise InputError(
                f"{self.name} has no class {name!r}.{suggestion(name, classes)} "
                f"It has: {', '.join(classes)}."
            )
        last = len(classes[name]) - 1
        goal = checked_value("The goal", values.get("goal", 0), int, at_least=0, at_most=last)
        return classes[name][goal]

    def distinct_tasks(self, split: Split) -> int:
        return sum(map(len, self.goals(split).values()))

    def scored_tasks(self, split: Split) -> int:
        return GOALS_PER_CLASS * len(self.goals(split))

    def departures(self) -> list[str]:
        candidates = {
            "the task is revealed": self.recipe.reveal_task,
            "v1 rewards": self.recipe.env_args["reward_function_version"] == "v1",
            f"episodes cut at {self.known_horizon} steps": self.known_horizon != _HORIZON,
        }
        return [text for text, holds in candidates.items() if holds]

    def task_fields(self, task: Task) -> dict[str, np.ndarray]:
        classes, positions = self._goals["train"] | self._goals["test"], task["positions"]
        return {
            "name": np.array([task["name"] == name for name in classes], np.float32),
            "positions": np.pad(positions, (0, _MOST_POSITIONS - len(positions))),
        }

    def open(self, task: Task) -> MetaWorldInstance:
        return MetaWorldInstance(self._shelf, task)

    def open_to_render(self, task: Task) -> MetaWorldInstance:
        instance = self.open(task)
        instance.env.mujoco_renderer.default_cam_config = _CAMERA
        return instance

    @property
    def known_cost(self) -> Cost:
        return _COST

    def cost(self) -> Cost:
        return _COST


def _checked_arguments(recipe: Recipe) -> dict[str, Any]:
    name, arguments = recipe.label, {**_DEFAULT_ARGUMENTS, **recipe.env_args}
    if recipe.vary or recipe.vary_ood or recipe.setter or recipe.conditions:
        option = "--conditions" if recipe.conditions else "--vary"
        raise InputError(f"{name}'s tasks are the benchmark's own. Leave out {option}.")
    if (recipe.horizon or 0) > _HORIZON:
        raise InputError(f"{name}'s episodes end after {_HORIZON} steps. Lower --horizon.")
    for key in arguments.keys() - _DEFAULT_ARGUMENTS.keys():
        raise InputError(
            f"{name} takes no argument {key!r}.{suggestion(key, _DEFAULT_ARGUMENTS)} "
            f"It takes: {', '.join(_DEFAULT_ARGUMENTS)}."
        )
    if (version := arguments["reward_function_version"]) not in ("v1", "v2"):
        raise InputError(f"{name}'s reward_function_version must be v1 or v2, not {version!r}.")
    seed = checked_value(f"{name}'s seed", arguments["seed"], int, at_least=0, at_most=2**31)
    return arguments | {"seed": seed}

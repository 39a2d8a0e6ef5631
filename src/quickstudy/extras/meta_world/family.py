"""A Meta-World benchmark as a task family. A task is a class with one of its goals."""

import contextlib
import dataclasses
import json
import pickle
import tempfile
from collections.abc import Callable, Mapping
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, install_line, suggestion
from quickstudy.core.family import Family
from quickstudy.core.machine import cache_folder
from quickstudy.core.options import checked_value
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.types import Cost, Split
from quickstudy.plants.names import META_WORLD_PREFIX
from quickstudy.plants.recipe import Recipe, shuffled

# A benchmark's goals, as plain data. Meta-World needs a reset for each, so they are cached.

NAMES = ("metaworld/ML1/CLASS", "metaworld/ML10", "metaworld/ML45")

Goals = dict[str, list[Task]]  # by class


def import_metaworld(name: str) -> Any:
    try:
        import metaworld
    except ImportError as error:
        raise InputError(
            f"{name} needs Meta-World ({error}). It pins MuJoCo 3.3, so give it a virtual "
            f"environment of its own. {install_line('metaworld')}"
        ) from error
    return metaworld


def benchmark_goals(name: str, seed: int) -> dict[str, Goals]:
    """Those of `train` and of `test`."""
    benchmark, *arguments = _parts(name)
    label = "-".join([metadata.version("metaworld"), benchmark, *arguments, str(seed)])
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return _as_goals(json.loads((cache_folder("metaworld") / f"{label}.json").read_text()))
    positions = _build(getattr(import_metaworld(name), benchmark)(*arguments, seed=seed))
    with contextlib.suppress(OSError):  # a full disk only makes the next start slower
        folder = cache_folder("metaworld")
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(positions, file)
        Path(file.name).replace(folder / f"{label}.json")
    return _as_goals(positions)


def _parts(name: str) -> list[str]:
    classes = import_metaworld(name).ML1.ENV_NAMES
    known = [*NAMES[1:], *(f"{META_WORLD_PREFIX}ML1/{each}" for each in classes)]
    if name not in known:
        raise InputError(
            f"There is no benchmark {name!r}.{suggestion(name, known)} There are "
            f"{', '.join(NAMES)}, where CLASS is one such as reach-v3."
        )
    return name.split("/")[1:]


def _build(benchmark: Any) -> dict[str, dict[str, list[list[float]]]]:
    """From the benchmark itself, because the id Meta-World/ML1-train serves the test goals."""
    positions: dict[str, dict[str, list[list[float]]]] = {"train": {}, "test": {}}
    for split, by_class in positions.items():
        for task in getattr(benchmark, f"{split}_tasks"):
            drawn = pickle.loads(task.data)["rand_vec"]  # which this process has just pickled
            by_class.setdefault(task.env_name, []).append(drawn.tolist())
    return positions


def _as_goals(positions: Any) -> dict[str, Goals]:
    return {
        split: {
            name: [
                {"name": name, "goal": goal, "positions": np.array(vector, float)}
                for goal, vector in enumerate(vectors)
            ]
            for name, vectors in positions[split].items()
        }
        for split in ("train", "test")
    }


# One instance of Meta-World. Each class is a simulator of its own, so instances trade them.

_MOST_SPARES = 8  # each holds about 60 MB, and takes about 250 steps' time to build


class Shelf:
    """The simulators of one process that no instance is using, the oldest first."""

    def __init__(self, reward_function_version: str) -> None:
        self._version = reward_function_version
        self._spares: list[Any] = []

    def take(self, cls: type) -> Any:
        for index, env in enumerate(self._spares):
            if type(env) is cls:
                return self._spares.pop(index)
        return cls(reward_function_version=self._version)

    def put(self, env: Any) -> None:
        self._spares.append(env)
        if len(self._spares) > _MOST_SPARES:
            self._spares.pop(0).close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self._version,)


class MetaWorldInstance:
    step: Callable[[Any], Any]

    def __init__(self, shelf: Shelf, task: Task) -> None:
        self._shelf = shelf
        self.env: Any = None
        self.assign(task)

    def assign(self, task: Task) -> None:
        metaworld = import_metaworld(task["name"])
        cls = metaworld.env_dict.ALL_V3_ENVIRONMENTS[task["name"]]
        if type(self.env) is not cls:
            earlier, self.env = self.env, self._shelf.take(cls)
            self.step = self.env.step
            if earlier is not None:
                self._shelf.put(earlier)
        data = {"env_cls": cls, "rand_vec": task["positions"], "partially_observable": True}
        self._task = metaworld.Task(task["name"], pickle.dumps(data))

    def reset(self, seed: int | None) -> Any:
        """The goal fixes the start, and nothing after it is random."""
        self.env.set_task(self._task)
        return self.env.reset()[0]

    def close(self) -> None:
        self.env.close()


# A Meta-World benchmark as a task family.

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

"""Meta-World's benchmarks as task families, and its rules for scoring.

A task is one of Meta-World's classes with one of its goals.
"""

import contextlib
import dataclasses
import json
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, import_extra, suggestion
from quickstudy.core.family import Family
from quickstudy.core.machine import cache_folder
from quickstudy.core.options import checked_value
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.types import Cost, Split
from quickstudy.plants.names import META_WORLD_PREFIX
from quickstudy.plants.recipe import Recipe, shuffled

NAMES = ("metaworld/ML1/CLASS", "metaworld/ML10", "metaworld/ML45")

# From docs/evaluation/evaluation.md in Meta-World 3.1.
_GOALS_PER_CLASS, _ADAPTATION_EPISODES, _SCORED_EPISODES = 40, 10, 3
_HORIZON = 500
_MOST_POSITIONS = 6  # the longest `rand_vec`: the coordinates of an object and of a goal
_DEFAULT_ARGUMENTS = {"seed": 0, "reward_function_version": "v2"}
# Typical of all classes. Only the order of magnitude matters, to the number of environments.
_COST = Cost(step_seconds=7e-4, build_seconds=0.2, memory_bytes=60_000_000)
# The default view is from so far off that the table is a few pixels.
_CAMERA = {"lookat": np.array([0, 0.6, 0.1]), "distance": 1.3, "azimuth": 215, "elevation": -25}
_MOST_SPARES = 8  # each holds about 60 MB, and takes about 250 steps' time to build
_EVALUATOR_ENVS = 20  # that Meta-World's own evaluator runs side by side

Goals = dict[str, list[Task]]  # by class


class MetaWorldFamily(Family):
    backend = "host"
    varies = is_builtin = True
    spaces = Box((39,), (-np.inf,), (np.inf,), "float64"), Box((4,), (-1.0,), (1.0,), "float32")
    scored_episodes, label_keys = _SCORED_EPISODES, frozenset(["goal"])
    # The goal's, where a class draws one. No probe can find that out: with a goal too near the
    # object, `reset` never returns.
    reward_only = ("positions[3]", "positions[4]", "positions[5]")

    def __init__(self, recipe: Recipe) -> None:
        self.name, arguments = recipe.label, _checked_arguments(recipe)
        self.recipe = dataclasses.replace(recipe, env_args=arguments)
        self.known_horizon = recipe.horizon or _HORIZON
        self._goals = _benchmark_goals(self.name, arguments["seed"])
        self._spares = SpareSimulators(arguments["reward_function_version"])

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
        """Goals are test goals where the class has any. The default is the first test task."""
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
        return _GOALS_PER_CLASS * len(self.goals(split))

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

    def open(self, task: Task) -> "MetaWorldInstance":
        return MetaWorldInstance(self._spares, task)

    def open_to_render(self, task: Task) -> "MetaWorldInstance":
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


def _import_metaworld(name: str) -> Any:
    need = f"{name} needs Meta-World, in a virtual environment of its own as it pins MuJoCo 3.3"
    return import_extra("metaworld", "metaworld", need)


def _benchmark_goals(name: str, seed: int) -> dict[str, Goals]:
    """The goals of `train` and of `test`. They are cached, since drawing each costs a reset."""
    benchmark, *arguments = _parts(name)
    label = "-".join([metadata.version("metaworld"), benchmark, *arguments, str(seed)])
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return _as_goals(json.loads((cache_folder("metaworld") / f"{label}.json").read_text()))
    positions = _build(getattr(_import_metaworld(name), benchmark)(*arguments, seed=seed))
    with contextlib.suppress(OSError):  # a full disk only makes the next start slower
        folder = cache_folder("metaworld")
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(positions, file)
        Path(file.name).replace(folder / f"{label}.json")
    return _as_goals(positions)


def _parts(name: str) -> list[str]:
    classes = _import_metaworld(name).ML1.ENV_NAMES
    known = [*NAMES[1:], *(f"{META_WORLD_PREFIX}ML1/{each}" for each in classes)]
    if name not in known:
        raise InputError(
            f"There is no benchmark {name!r}.{suggestion(name, known)} There are "
            f"{', '.join(NAMES)}, where CLASS is one such as reach-v3."
        )
    return name.split("/")[1:]


def _build(benchmark: Any) -> dict[str, dict[str, list[list[float]]]]:
    """Read the goals from the benchmark, as the id Meta-World/ML1-train serves the test goals."""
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


class SpareSimulators:
    """A process's idle simulators, oldest first. Each class needs a simulator of its own, so an
    instance swaps one here when its task changes class."""

    def __init__(self, reward_function_version: str) -> None:
        self._version = reward_function_version
        self._idle: list[Any] = []

    def take(self, cls: type) -> Any:
        for index, env in enumerate(self._idle):
            if type(env) is cls:
                return self._idle.pop(index)
        return cls(reward_function_version=self._version)

    def put(self, env: Any) -> None:
        self._idle.append(env)
        if len(self._idle) > _MOST_SPARES:
            self._idle.pop(0).close()

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareSimulators, (self._version,)


class MetaWorldInstance:
    step: Callable[[Any], Any]

    def __init__(self, spares: SpareSimulators, task: Task) -> None:
        self._spares = spares
        self.env: Any = None
        self.assign(task)

    def assign(self, task: Task) -> None:
        metaworld = _import_metaworld(task["name"])
        cls = metaworld.env_dict.ALL_V3_ENVIRONMENTS[task["name"]]
        if type(self.env) is not cls:
            earlier, self.env = self.env, self._spares.take(cls)
            self.step = self.env.step
            if earlier is not None:
                self._spares.put(earlier)
        data = {"env_cls": cls, "rand_vec": task["positions"], "partially_observable": True}
        self._task = metaworld.Task(task["name"], pickle.dumps(data))

    def reset(self, seed: int | None) -> Any:
        """The goal fixes the start, and nothing after it is random."""
        self.env.set_task(self._task)
        return self.env.reset()[0]

    def close(self) -> None:
        self.env.close()


@dataclass(frozen=True)
class MetaWorldScores:
    """The scores that Meta-World's protocol asks for, at the last stage of adaptation."""

    departures: tuple[str, ...]  # from the protocol
    adaptation_episodes: float
    classes: tuple[dict[str, Any], ...]
    goals: tuple[dict[str, Any], ...]
    first_to_finish_success: float

    def rows(self) -> list[tuple[str, ...]]:
        cells = [
            (each["name"], str(each["goals"]), f"{each['return']:.0f}", f"{each['success']:.2f}")
            for each in self.classes
        ]
        return [("class", "goals", "return", "success"), *cells]

    def notes(self) -> list[str]:
        verdict = f"departs from it: {'; '.join(self.departures)}" if self.departures else "does"
        return [
            "Counting only the first episodes of a class to finish, as Meta-World's evaluator "
            f"does, success would read {self.first_to_finish_success:.2f}.",
            f"To compare with published scores, follow Meta-World's protocol. This {verdict}.",
        ]


def meta_world_scores(
    tasks: Sequence[Task],
    returns: np.ndarray,
    succeeded: np.ndarray,
    steps_to_success: np.ndarray,
    adaptation_episodes: float,
    departures: Sequence[str],
) -> MetaWorldScores:
    """The arrays are [tasks, episodes]. `departures` are those that only the caller can see."""
    names = np.array([task["name"] for task in tasks])
    members = {name: np.flatnonzero(names == name) for name in sorted(set(names.tolist()))}

    def means(rows: Any) -> dict[str, float]:
        return {"return": float(returns[rows].mean()), "success": float(succeeded[rows].mean())}

    departures = list(departures)
    if (fewest := min(map(len, members.values()))) < _GOALS_PER_CLASS:
        departures.append(f"{fewest} of {_GOALS_PER_CLASS} goals for a class")
    if returns.shape[1] != _SCORED_EPISODES:
        departures.append(f"{returns.shape[1]} scored episodes, not {_SCORED_EPISODES}")
    if adaptation_episodes > _ADAPTATION_EPISODES:
        departures.append(f"{adaptation_episodes:g} episodes to adapt, not {_ADAPTATION_EPISODES}")

    side_by_side = max(_EVALUATOR_ENVS // len(members), 1)
    rounds = [
        rows[start : start + side_by_side]
        for rows in members.values()
        for start in range(0, len(rows), side_by_side)
    ]
    return MetaWorldScores(
        tuple(departures),
        adaptation_episodes,
        tuple({"name": name, "goals": len(rows), **means(rows)} for name, rows in members.items()),
        tuple({"name": t["name"], "goal": t["goal"], **means(i)} for i, t in enumerate(tasks)),
        float(np.mean([first_to_finish(succeeded[r], steps_to_success[r]) for r in rounds])),
    )


def first_to_finish(succeeded: np.ndarray, steps_to_success: np.ndarray) -> float:
    """What `metaworld.evaluation` reads for goals of one class that run side by side.

    That evaluator keeps only the first episodes of a class to finish, as many as one goal should
    have. Success ends an episode, so the kept ones are mostly successes.
    """
    order = np.argsort(steps_to_success.cumsum(axis=1), axis=None, kind="stable")
    return float(succeeded.ravel()[order[: succeeded.shape[1]]].mean())

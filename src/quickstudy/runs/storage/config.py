"""A run's settings, budget, inputs and progress, and their form in `config.json`."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, checked_value, option
from quickstudy.core.spaces import Group, space_from_json, space_to_json
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.teams import team_from_json, team_to_json
from quickstudy.core.types import Names, Plan, Spec, Traits
from quickstudy.core.user_code import pin_reference
from quickstudy.plants.conditions import Conditions
from quickstudy.plants.distributions import Distribution, is_literal, parse_literal, plain
from quickstudy.plants.recipe import REAL_PLANT, Recipe
from quickstudy.sampling.layout import Layout

# Format 2 lacks what an episode's end means, and the simulator's fingerprint. Format 1 also lacks
# the table of conditions, what a failure does, the traits and the preset.
FORMAT_VERSION = 3
# Runs of format 1 also lack these options, and behaved as these values do.
_FORMAT_1_OPTIONS: dict[str, dict[str, Any]] = {
    "tesp": {"outer_rounds": "last", "encoder_inputs": "steps"},
    **{name: {"overlap": False} for name in ("sac", "td3", "ddpg", "dqn")},
}

_LIBRARIES = (
    "quickstudy",
    "jax",
    "jaxlib",
    "equinox",
    "optax",
    "numpy",
    "gymnasium",
    "gymnax",
    "mujoco",
    "metaworld",
    "gymnasium-robotics",
    "ray",
    "pettingzoo",
    "simpy",
    "fmpy",
)


@dataclass(frozen=True)
class Progress:
    """How far training has come."""

    iteration: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    validation_steps: int = 0
    worker_restarts: int = 0
    failures: int = 0
    best_return: float | None = None
    stopped_early: bool = False  # the algorithm has said that more training would not help
    # Time that --minutes counts besides training: start-up, closing, and any unusable remainder.
    overhead_seconds: float = 0.0

    @property
    def minutes(self) -> float:
        return (self.seconds + self.overhead_seconds) / 60


@dataclass(frozen=True)
class Budget:
    """Totals for the whole run. Training stops at the first that is reached."""

    iterations: int | None = option(None, "train until this many iterations", at_least=1)
    steps: int | None = option(None, "train until this many environment steps", at_least=1)
    minutes: float | None = option(None, "end the whole command within this many minutes", above=0)

    def __post_init__(self) -> None:
        check_options(self)

    def __bool__(self) -> bool:
        return any((self.iterations, self.steps, self.minutes))

    def share_used(self, progress: Progress) -> float:
        if progress.iteration == 0:  # however small the budget, there is one iteration
            return 0.0
        if progress.stopped_early:
            return 1.0
        spent = (progress.iteration, progress.env_steps, progress.minutes)
        limits = (self.iterations, self.steps, self.minutes)
        return max(used / limit for used, limit in zip(spent, limits, strict=True) if limit)

    def seconds_left(self, progress: Progress, iterations: float, steps: float) -> float:
        """The time to the first limit, at a rate of `iterations` and `steps` per second."""
        spent = (progress.iteration, progress.env_steps, progress.minutes)
        limits = (self.iterations, self.steps, self.minutes)
        triples = zip(spent, limits, (iterations, steps, 1 / 60), strict=True)
        return max(min((limit - x) / max(pace, 1e-9) for x, limit, pace in triples if limit), 0)


def default_budget(plan: Plan) -> Budget:
    return Budget(iterations=plan.iterations, minutes=5)


def limits_minutes(budget: Budget, plan: Plan) -> bool:
    """Whether a recorded budget has minutes that the user asked for."""
    return budget.minutes is not None and budget != default_budget(plan)


@dataclass(frozen=True)
class Inputs:
    """What a run starts from: demonstrations, a baseline, or another run's policy or skills."""

    demos: Any = None  # a path, or from Python a list of episodes
    columns: Mapping[str, str | Sequence[str]] | None = None
    init: Any = None  # a run's path, or from Python an agent
    reset_std: bool = False
    skills: Any = None  # like `init`
    baseline: Any = None  # FILE.py:NAME, or from Python a function or a class
    baseline_arg: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checked_value("reset_std", self.reset_std, bool)
        if self.columns and self.demos is None:
            raise InputError("--columns needs --demos.")
        if self.reset_std and self.init is None:
            raise InputError("--reset-std needs --init.")

    def recordable(self) -> "Inputs":
        """The inputs with absolute paths. A Python object, which has none, becomes empty text."""

        def path(source: Any) -> str | None:
            if isinstance(source, str | os.PathLike):
                return source and str(Path(source).expanduser().absolute())  # type: ignore[return-value]
            return None if source is None else ""

        paths = {name: path(getattr(self, name)) for name in ("demos", "init", "skills")}
        named = self.baseline and (self.baseline if isinstance(self.baseline, str) else "")
        given = (self.baseline_arg or {}).items()
        texts = literals_to_json({k: x for k, x in given if not isinstance(x, str)})
        return dataclasses.replace(
            self,
            **paths,  # type: ignore[arg-type]
            baseline=named and pin_reference(named)[0],
            baseline_arg={**dict(given), **texts} or None,
        )


@dataclass(frozen=True)
class RunOptions:
    seed: int = option(0, "of every random stream", at_least=0)
    validate_every: int | None = option(
        None,
        "iterations between the validations that pick the best checkpoint (default: 20 or more)",
        at_least=1,
    )
    validation_tasks: int | None = option(
        None, "tasks in a validation (default: by the batch size)", at_least=1, at_most=100_000
    )
    keep_every: int | None = option(None, "also keep every Nth iteration's checkpoint", at_least=1)

    def __post_init__(self) -> None:
        check_options(self)

    def resolved(self, plan: Plan, horizon: int) -> "RunOptions":
        every, tasks = 20, 2 * plan.tasks
        if plan.rows:
            # Validating cuts off a host simulator's running episodes, so let ten finish between.
            every = max(every, math.ceil(10 * horizon / plan.rows))
            tasks = plan.tasks * math.ceil(10 / plan.tasks)
        if plan.frugal:
            every, tasks = 50, plan.tasks * math.ceil(16 / plan.tasks)
        return dataclasses.replace(
            self,
            validate_every=self.validate_every or every,
            validation_tasks=self.validation_tasks or tasks,
        )


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` did to make this run. `task` is None if it adapted to a live environment."""

    task: Mapping[str, Any] | None
    stages: int
    env_steps: int


@dataclass(frozen=True)
class Config:
    algorithm: str  # a built-in name, file.py:Class, or the name of a class passed from Python
    options: Mapping[str, Any]
    env_name: str
    recipe: Recipe  # its `env` is None where Python objects made the family
    spec: Spec
    run: RunOptions = field(default_factory=RunOptions)
    budget: Budget = field(default_factory=Budget)
    layout: Layout = field(default_factory=Layout)
    adaptation: Adaptation | None = None
    algorithm_import_path: str | None = None
    inputs: Inputs = field(default_factory=Inputs)
    traits: Traits = field(default_factory=Traits)
    preset: str | None = None  # the preset's name
    trained_on: Mapping[str, str] = field(default_factory=dict)  # each key's range, for exports
    without_effect: tuple[str, ...] = ()  # keys that changed no trial episode


def recordable(recipe: Recipe) -> Recipe:
    """The part of a recipe that a file can hold. If that is not all of it, `env` is None."""
    env_args = {key: value for key, value in recipe.env_args.items() if is_literal(value)}
    distributions = [*recipe.vary.values(), *recipe.vary_ood.values()]
    literal_tasks = recipe.setter is None and all(is_literal(d.arguments) for d in distributions)
    whole = isinstance(recipe.env, str) and len(env_args) == len(recipe.env_args) and literal_tasks
    return dataclasses.replace(
        recipe,
        env=recipe.env if whole else None,
        env_args=env_args,
        vary=recipe.vary if literal_tasks else {},
        vary_ood=recipe.vary_ood if literal_tasks else {},
        setter=None,
    )


def recordable_task(values: Mapping[str, Any] | None) -> dict[str, Any] | None:
    literals = None if values is None else {key: plain(value) for key, value in values.items()}
    return literals if is_literal(literals) else None


def recipe_to_json(recipe: Recipe) -> dict[str, Any]:
    def written(value: Any) -> Any:
        if isinstance(value, Mapping):
            return literals_to_json(value)
        if isinstance(value, Conditions):
            return dataclasses.asdict(value)
        return str(value) if isinstance(value, Distribution) else value

    unused = {"setter", *REAL_PLANT} - recipe.real_plant.keys()
    values = {name: written(x) for name, x in vars(recipe).items() if name not in unused}
    return values | {"on_failure": recipe.on_failure or "stop"}


def literals_to_json(values: Mapping[str, Any]) -> dict[str, str]:
    """Each value as a flag takes it, because JSON has no tuple and no infinity."""
    return {k: str(x) if isinstance(x, Distribution) else repr(plain(x)) for k, x in values.items()}


def as_json_value(value: Any) -> Any:
    """A value for display. What JSON cannot hold becomes text."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_json_parts))
    except (TypeError, ValueError):
        return repr(value)


def _json_parts(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else vars(value)


def config_to_json(config: Config) -> dict[str, Any]:
    adaptation = None
    if config.adaptation is not None:
        task = recordable_task(config.adaptation.task)
        adaptation = dict(vars(config.adaptation))
        adaptation["task"] = None if task is None else literals_to_json(task)
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": config.algorithm,
        "algorithm_import_path": config.algorithm_import_path,
        "preset": config.preset,
        "trained_on": dict(config.trained_on),
        "without_effect": config.without_effect,
        "options": dict(config.options),
        "env_name": config.env_name,
        "environment": recipe_to_json(config.recipe),
        "run": dataclasses.asdict(config.run),
        "budget": dataclasses.asdict(config.budget),
        "layout": config.layout.settings(),
        "inputs": dataclasses.asdict(config.inputs),
        "traits": dataclasses.asdict(config.traits),
        "adaptation": adaptation,
        "spec": {
            "observation": space_to_json(config.spec.observation),
            "action": space_to_json(config.spec.action),
            "horizon": config.spec.horizon,
            "team": config.spec.team and team_to_json(config.spec.team),
            "task": config.spec.task and dataclasses.asdict(config.spec.task),
            "hides_reward": config.spec.hides_reward,
            "names": config.spec.names and config.spec.names._asdict(),
        },
        "versions": _versions(),
    }


def config_from_json(data: Any, where: str) -> Config:
    try:
        version = data["format_version"]
        if version in range(1, FORMAT_VERSION + 1):
            return _read_config(data)
        newer = version > FORMAT_VERSION
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{where} is damaged: {problem}. Restore it from a copy.") from error
    if newer:
        raise InputError(
            f"{where} has format version {version}, from a newer quickstudy; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade quickstudy."
        )
    raise InputError(f"{where} is damaged: there is no format version {version}.")


def _read_config(data: Mapping[str, Any]) -> Config:
    environment = dict(data["environment"])
    for each in dataclasses.fields(Recipe):
        if "read" in each.metadata and each.name in environment:
            environment[each.name] = _from_texts(environment[each.name], each.metadata["read"])
    if table := environment.get("conditions"):
        environment["conditions"] = Conditions(**table)
    recipe = Recipe(**environment)
    names, preset = (data["algorithm"], data["env_name"]), data.get("preset")
    optional_names = (recipe.env, recipe.import_path, data["algorithm_import_path"], preset)
    if not all(isinstance(name, str) for name in (*names, *(x or "" for x in optional_names))):
        raise TypeError("a name is not text")

    adaptation = None
    if (adapted := data["adaptation"]) is not None:
        task = None if adapted["task"] is None else _from_texts(adapted["task"], parse_literal)
        adaptation = Adaptation(task, int(adapted["stages"]), int(adapted["env_steps"]))
    implied = _FORMAT_1_OPTIONS.get(data["algorithm"], {}) if data["format_version"] == 1 else {}
    if data["format_version"] < 3 and {"knows", "smoothness"} <= data["options"].keys():
        # `belief`, or a subclass of it, had no other route.
        implied = {"route": "critic"}
    return Config(
        algorithm=data["algorithm"],
        options=implied | dict(data["options"]),
        env_name=data["env_name"],
        recipe=recipe,
        spec=_read_spec(data["spec"]),
        run=RunOptions(**data["run"]),
        budget=Budget(**data["budget"]),
        layout=Layout.of(data["layout"]),
        adaptation=adaptation,
        algorithm_import_path=data["algorithm_import_path"],
        inputs=Inputs(**data.get("inputs", {})),
        traits=Traits(**data.get("traits", {})),
        preset=preset,
        without_effect=tuple(map(str, data.get("without_effect", ()))),
        trained_on={key: str(x) for key, x in data.get("trained_on", {}).items()},
    )


def _read_spec(data: Mapping[str, Any]) -> Spec:
    observation, action = (space_from_json(data[part]) for part in ("observation", "action"))
    if isinstance(action, Group) or min(observation.size, action.size, data["horizon"]) < 1:
        raise ValueError("its spaces or horizon are impossible")
    team = team_from_json(data["team"]) if data.get("team") else None
    if team is not None and team.spaces != (observation, action):
        raise ValueError("its agents do not fit its spaces")
    task = TaskSpace.from_json(data["task"]) if data.get("task") else None
    names = None
    if own := data.get("names"):
        columns = tuple(map(str, own["observation"])), tuple(map(str, own["action"]))
        units, seconds = tuple((str(a), str(b)) for a, b in own["units"]), own["sample_seconds"]
        names = Names(
            *columns, units, seconds and float(seconds), tuple(map(float, own.get("biases", ())))
        )
    hides_reward = bool(data.get("hides_reward"))
    return Spec(observation, action, int(data["horizon"]), team, task, hides_reward, names)


def _from_texts(values: Mapping[str, Any], read: Callable[[str], Any]) -> dict[str, Any]:
    return {key: read(x) if isinstance(x, str) else x for key, x in values.items()}


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions

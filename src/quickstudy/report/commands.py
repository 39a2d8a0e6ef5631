"""The commands that a report offers, to repeat a run or a comparison."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError, shell_line
from quickstudy.core.options import default_for, flag, flagged_fields
from quickstudy.core.specifications import SPECIFICATIONS
from quickstudy.learning.registry import ALGORITHMS, algorithm_class, make_algorithm
from quickstudy.plants.conditions import Conditions
from quickstudy.plants.recipe import Recipe
from quickstudy.proof.comparison_results import Comparison
from quickstudy.runs.configure import preset_for
from quickstudy.runs.storage.config import Config, RunOptions, literals_to_json

Flag = Sequence[str]  # a flag and then its values

_LINE = 88
_CONTROLS = ("blind", "oracle")


def python_objects(config: Config) -> list[str]:
    """The parts of a run that were given from Python, and that no command can name."""
    given = {
        "environment": config.recipe.env is None,
        "algorithm": config.algorithm not in ALGORITHMS and ":" not in config.algorithm,
        "inputs": ""
        in (config.inputs.demos, config.inputs.init, config.inputs.skills, config.inputs.baseline),
    }
    return [part for part, is_object in given.items() if is_object]


def train_command(run: str, config: Config, iterations: int) -> str:
    """The command that repeats a run. `iterations` replaces --minutes, which is not repeatable."""
    budget = {"iterations": iterations} if config.budget.minutes and iterations else None
    changed = _changed_options(config)
    if all(map(_has_flag, changed.values())):
        words = [config.algorithm, config.recipe.env]
        settings = {**(budget or vars(config.budget)), "seed": config.run.seed, **changed}
        recipe = dataclasses.replace(config.recipe, hide_reward=config.spec.hides_reward)
        flags = [*_environment_flags(recipe), *_flags(settings), *_input_flags(config)]
    else:
        words = []
        flags = [_flag("config", str(Path(run, "config.json"))), *_flags(budget or {})]
    if config.adaptation is None:
        return _wrapped(["train", *words], flags)

    commands = [_wrapped(["train", *words], [*flags, ("--out", "trained")])]
    pairs = _pairs("task", literals_to_json(config.adaptation.task or {}))
    stages = _flags({"stages": config.adaptation.stages, "out": "adapted"})
    return "\n".join([*commands, _wrapped(["adapt", "trained"], [*pairs, *stages])])


def compare_command(comparison: Comparison, configs: Mapping[str, Config]) -> str:
    """The command that repeats a comparison. `configs` has one run of each method, by name."""
    roles = {method.name: method.role for method in comparison.methods}
    named = [each.algorithm for name, each in configs.items() if roles.get(name) == "method"]
    recipe = dataclasses.replace(next(iter(configs.values())).recipe, reveal_task=False)
    shared = {
        "steps": comparison.steps,
        "seeds": len(comparison.seeds),
        "seed": comparison.seeds[0],
        "tasks": comparison.tasks if comparison.tasks > 1 else None,
        "episodes": comparison.episodes,
        "split": comparison.split if comparison.split != "test" else None,
        "deterministic": comparison.deterministic or None,
        "no_oracle": ("non-adapting" in roles.values() and "oracle" not in roles) or None,
    }
    # Without --stages, methods that were trained for different numbers keep their own.
    last = {x.curve[-1].stage for x in comparison.methods if len(x.curve) > 1}
    flags = [*_environment_flags(recipe), *_flags(shared)]
    flags += _flags({"stages": min(last)} if len(last) == 1 else {})
    for name, config in configs.items():
        changed = _changed_options(config)
        # A control inherits --set from the method with its algorithm, so list only its own changes.
        peers = [
            x for x in configs if x not in _CONTROLS and configs[x].algorithm == config.algorithm
        ]
        if name in _CONTROLS and peers:
            own, theirs = _settings(config), _settings(configs[peers[0]])
            changed = {key: value for key, value in own.items() if value != theirs.get(key)}
        changed |= {"init": config.inputs.init, "reset_std": config.inputs.reset_std or None}
        texts = {f"{name}.{flag(key)[2:]}": _text(x) for key, x in changed.items() if x is not None}
        flags += _pairs("set", texts)
        inputs = (x for x in _input_flags(config) if x[0] not in ("--init", "--reset-std"))
        flags += [each for each in inputs if each not in flags]
    return _wrapped(["compare", ",".join(named or ["ppo"]), recipe.env], flags)


def _settings(config: Config) -> dict[str, Any]:
    settings = {**config.options, **vars(config.run)}
    del settings["seed"]
    return {key: tuple(x) if isinstance(x, list) else x for key, x in settings.items()}


def _changed_options(config: Config) -> dict[str, Any]:
    """The options that differ from the preset and the default. A user's class is not imported."""
    settings, fields = _settings(config), dataclasses.fields(RunOptions)
    run, scaled = RunOptions(), {}
    cls: type = object
    if config.algorithm in ALGORITHMS:
        fields += dataclasses.fields(cls := algorithm_class(config.algorithm))
        with contextlib.suppress(InputError):
            algorithm = make_algorithm(cls, config.options)
            run = run.resolved(algorithm.plan(config.spec), config.spec.horizon)
            scaled = {x.name: default_for(x.default, algorithm, config.spec) for x in fields}
    defaults = {field.name: field.default for field in fields} | scaled | vars(run)
    refused = {field.name for field in fields if "derived" in field.metadata}
    refused -= set(SPECIFICATIONS)
    if config.inputs.init and not config.inputs.reset_std:
        refused.add("initial_std")
    if config.spec.team is not None and config.spec.team.discount_rate is not None:
        refused.add("gamma")

    changed: dict[str, Any] = {}
    for _ in range(2):  # a changed option can select another preset
        usual = {**defaults, **preset_for(cls, config.recipe, changed).values}
        changed |= {k: x for k, x in settings.items() if k not in refused and x != usual.get(k)}
    return changed


def _environment_flags(recipe: Recipe) -> Iterator[Flag]:
    chosen = recipe.chosen()
    for name, field in flagged_fields(recipe).items():
        value = chosen.get(field.name)
        if isinstance(value, Mapping):
            yield from _pairs(name, literals_to_json(value))
        elif isinstance(value, Conditions):
            yield _flag(name, value.file)
        elif value is not None and (name, value) != ("on_failure", "stop"):
            yield _flag(name, list(value) if isinstance(value, tuple) else value)


def _input_flags(config: Config) -> Iterator[Flag]:
    inputs = config.inputs
    yield from _flags({"demos": inputs.demos, "init": inputs.init, "skills": inputs.skills})
    yield from _flags({"baseline": inputs.baseline})
    yield from _pairs("baseline_arg", inputs.baseline_arg or {})
    yield from _flags({"reset_std": inputs.reset_std or None})
    columns = (inputs.columns or {}).items()
    yield from _pairs("columns", {k: x if isinstance(x, str) else ",".join(x) for k, x in columns})


def _has_flag(value: Any) -> bool:
    items = value if isinstance(value, tuple) else [value]
    return all(isinstance(item, str | int | float) for item in items)


def _pairs(name: str, values: Mapping[str, Any]) -> list[Flag]:
    return [_flag(name, f"{key}={value}") for key, value in values.items()]


def _flags(settings: Mapping[str, Any]) -> list[Flag]:
    """A specification's flag is repeated for each of its texts."""
    pairs = (
        (name, each)
        for name, x in settings.items()
        for each in (x if name in SPECIFICATIONS and isinstance(x, tuple) else [x])
    )
    return [_flag(name, value) for name, value in pairs if value is not None]


def _flag(name: str, value: Any) -> Flag:
    if isinstance(value, bool):
        return (flag(name if value else f"no_{name}"),)
    if isinstance(value, tuple):
        return flag(name), *map(str, value)
    # By itself, -1e-05 would be read as a flag.
    return (f"{flag(name)}={value}",) if str(value).startswith("-") else (flag(name), str(value))


def _text(value: Any) -> str:
    return ",".join(map(str, value)) or "[]" if isinstance(value, tuple) else str(value)


def _wrapped(words: Sequence[str], flags: Sequence[Flag]) -> str:
    lines = [shell_line(["quickstudy", *words])]
    for text in map(shell_line, flags):
        if len(lines[-1]) + len(text) < _LINE:
            lines[-1] += f" {text}"
        else:
            lines.append(f"  {text}")
    return " \\\n".join(lines)

"""What a run is asked to do, before its defaults are filled in, and the inputs it starts from."""

import dataclasses
import hashlib
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.core.errors import InputError, listed
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family
from quickstudy.core.options import field_names, take_options
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Steps
from quickstudy.learning.registry import builtin_name, builtins_that, capabilities_of
from quickstudy.runs.agent import Agent, load
from quickstudy.runs.baselines.baseline import Baseline, baselines_of
from quickstudy.runs.storage.config import Budget, Inputs, RunOptions
from quickstudy.sampling.layout import Layout

_NO_TASKS = np.zeros(0, np.uint64)


class StartingPoint(NamedTuple):
    demonstrations: Steps | None = None
    policy: Any = None  # or skills, for the algorithm's `_started_from`
    seen_tasks: np.ndarray = _NO_TASKS  # the ids of the tasks that the inputs came from

    def policy_digest(self) -> str:
        arrays = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.policy))
        return hashlib.sha256(b"".join(arrays)).hexdigest()


def require_wanted(name: str, algorithm: Algorithm[Any], family: Family, given: Inputs) -> None:
    """Refuse inputs that the algorithm would ignore, and the lack of any that it needs."""
    if algorithm.plan(family.spec).demonstrations:
        if not given.demos:
            raise InputError(f"{name} learns from demonstrations. Give them with --demos FILE.")
    elif given.demos is not None:
        raise InputError(
            f"{name} does not learn from --demos. Use mcpo, or train bc and give its run to ppo "
            "or trpo with --init."
        )
    if given.baseline is not None and not capabilities_of(type(algorithm)).takes_baseline:
        raise InputError(
            f"{name} cannot start from --baseline. belief can. To score {name} beside it, give it "
            "to eval."
        )
    start = capabilities_of(type(algorithm)).starts_from
    if given.init is not None and start != "init":
        able = builtins_that(lambda other: other.starts_from == "init")
        raise InputError(f"{name} cannot start from --init. {listed(able, 'and')} can.")
    if given.init is not None and family.spec.team is not None:
        raise InputError("--init does not work with several agents or with --discount-rate.")
    if start == "skills" and given.skills is None:
        raise InputError(f"{name} needs --skills RUN. Make one with `quickstudy train skills`.")
    if given.skills is not None and start != "skills":
        raise InputError(f"{name} takes no --skills. Use manager.")


def require_spread_used(chosen: Collection[str], inputs: Inputs) -> None:
    """`chosen` names the options that the user set."""
    if inputs.init is not None and "initial_std" in chosen and not inputs.reset_std:
        raise InputError("--init brings its own spread. To use --initial-std, add --reset-std.")


def with_skills(algorithm: Any, given: Inputs) -> Algorithm[Any]:
    """A manager records its skills' shape among its own options."""
    if given.skills is None or capabilities_of(type(algorithm)).starts_from != "skills":
        return algorithm
    return dataclasses.replace(algorithm, **extension("skill_settings")(agent_of(given.skills)))


def read_inputs(algorithm: Algorithm[Any], family: Family, given: Inputs) -> StartingPoint:
    steps, start, seen = None, None, _NO_TASKS
    if given.skills is not None:
        source = agent_of(given.skills)
        skills = extension("frozen_skills")(source, family)
        return StartingPoint(None, skills, source._checkpoint.seen_tasks)
    if given.init is not None:
        source = agent_of(given.init)
        start = extension("start_from")(source, algorithm, family, given.reset_std)
        seen = source._checkpoint.seen_tasks
    if given.demos is not None:
        steps, shown = extension("demonstrated_steps")(given.demos, given.columns, family)
        seen = np.union1d(seen, np.array(list(shown), np.uint64))
    return StartingPoint(steps, start, seen)


def read_baseline(given: Inputs) -> Baseline | None:
    if given.baseline == "":
        raise InputError("The run's baseline was a Python object. Train anew, and pass it again.")
    first, *others = baselines_of(given.baseline, given.baseline_arg) or [None]  # type: ignore[list-item]
    if others:
        raise InputError("Training starts from one --baseline. Keep one.")
    return first


def agent_of(source: Any) -> Agent:
    if isinstance(source, Agent):
        return source
    if not source or not isinstance(source, str | os.PathLike):
        raise InputError("--init and --skills take a run's folder, or from Python an agent.")
    return load(source)


class Settings(NamedTuple):
    algorithm: Algorithm[Any]
    name: str  # of the algorithm, as a run records it
    import_path: str | None
    run: RunOptions
    budget: Budget
    layout: Layout
    inputs: Inputs
    preset: str | None

    @classmethod
    def of(
        cls,
        algorithm: Algorithm[Any],
        values: Mapping[str, Any],
        inputs: Inputs,
        preset: str | None,
    ) -> "Settings":
        """`values` are by their flags' names."""
        run, budget = take_options(RunOptions, values), take_options(Budget, values)
        layout, algorithm = Layout.of(values), with_skills(algorithm, inputs)
        return cls(algorithm, name_of(algorithm), None, run, budget, layout, inputs, preset)


class UsedPreset(NamedTuple):
    """What `preset` leaves on an algorithm, for `train` to take the run's settings from."""

    name: str | None
    values: Mapping[str, Any]


def with_preset(algorithm: Algorithm[Any], preset: UsedPreset) -> Algorithm[Any]:
    """The preset is not a dataclass field, so it affects neither equality nor stored options."""
    object.__setattr__(algorithm, "_preset", preset)
    return algorithm


def preset_of(algorithm: Algorithm[Any]) -> UsedPreset:
    return getattr(algorithm, "_preset", UsedPreset(None, {}))


def name_of(algorithm: Algorithm[Any]) -> str:
    return builtin_name(type(algorithm)) or type(algorithm).__name__


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers override earlier ones. A budget replaces an earlier one, whatever its unit."""
    values: dict[str, Any] = {}
    totals = set(field_names(Budget))
    for layer in layers:
        if totals & layer.keys():
            values = {name: x for name, x in values.items() if name not in totals}
        values |= layer
    return values

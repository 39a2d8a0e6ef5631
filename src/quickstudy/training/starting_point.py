"""Read a run's inputs, and refuse those that its algorithm would ignore or cannot use."""

import dataclasses
import hashlib
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.agents.agent import Agent, load
from quickstudy.algorithms.registry import builtins_that, capabilities_of
from quickstudy.core.errors import InputError, listed
from quickstudy.core.family import Family
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Steps
from quickstudy.data.demos.task_marks import UNKNOWN_TASK, task_of
from quickstudy.storage.inputs import Inputs
from quickstudy.training.frozen_skills import frozen_skills, skill_settings
from quickstudy.training.warm_start import start_from

_NO_TASKS = np.zeros(0, np.uint64)


class StartingPoint(NamedTuple):
    demonstrations: Steps | None = None
    policy: Any = None  # or skills, for the algorithm's `_started_from`
    seen_tasks: np.ndarray = _NO_TASKS  # the ids of those that the inputs came from

    def policy_digest(self) -> str:
        arrays = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.policy))
        return hashlib.sha256(b"".join(arrays)).hexdigest()


def require_wanted(name: str, algorithm: Algorithm[Any], family: Family, given: Inputs) -> None:
    if algorithm.plan(family.spec).demonstrations:
        if not given.demos:
            raise InputError(f"{name} learns from demonstrations. Give them with --demos FILE.")
    elif given.demos is not None:
        raise InputError(
            f"{name} does not learn from --demos. Use mcpo, or train bc and give its run to ppo "
            "or trpo with --init."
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


def with_skills(algorithm: Any, given: Inputs) -> Algorithm[Any]:
    """A manager records its skills' shape among its own options."""
    if given.skills is None or capabilities_of(type(algorithm)).starts_from != "skills":
        return algorithm
    return dataclasses.replace(algorithm, **skill_settings(agent_of(given.skills)))


def read_inputs(algorithm: Algorithm[Any], family: Family, given: Inputs) -> StartingPoint:
    steps, start, seen = None, None, _NO_TASKS
    if given.skills is not None:
        source = agent_of(given.skills)
        return StartingPoint(None, frozen_skills(source, family), source._checkpoint.seen_tasks)
    if given.init is not None:
        source = agent_of(given.init)
        start = start_from(source, algorithm, family, given.reset_std)
        seen = source._checkpoint.seen_tasks
    if given.demos is not None:
        # Only now, as the readers take a while to import.
        from quickstudy.data.demos.fitting import fitted_steps
        from quickstudy.data.demos.reading import read_demonstrations

        found = read_demonstrations(given.demos, given.columns, family.spec.horizon)
        steps = fitted_steps(found, *family.spaces)
        shown = {task_of(each) or UNKNOWN_TASK for each in found.episodes}
        seen = np.union1d(seen, np.array(list(shown), np.uint64))
    return StartingPoint(steps, start, seen)


def agent_of(source: Any) -> Agent:
    if isinstance(source, Agent):
        return source
    if not source or not isinstance(source, str | os.PathLike):
        raise InputError("--init and --skills take a run's folder, or from Python an agent.")
    return load(source)

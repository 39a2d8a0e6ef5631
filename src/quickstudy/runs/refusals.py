"""Reasons to refuse a run before any work is done."""

from typing import Any

import numpy as np

from quickstudy.algorithms.registry import ALGORITHMS
from quickstudy.core.errors import InputError, warn
from quickstudy.core.machine import usable_memory
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.core.spaces import Box, Space, without_bounds
from quickstudy.core.types import Spec
from quickstudy.envs.revealed import unrevealed


def require_suitable(name: str, algorithm: Algorithm[Any], family: TaskFamily) -> None:
    if name in ALGORITHMS and (misfit := ALGORITHMS[name].misfit(*family.spaces)):
        others = [other for other, entry in ALGORITHMS.items() if not entry.misfit(*family.spaces)]
        raise InputError(
            f"{name} does not suit {family.name}: it {misfit}. Use one of {', '.join(others)}."
        )
    action = family.spaces[1]
    squashes = name in ALGORITHMS and ALGORITHMS[name].actions == "continuous"
    if squashes and isinstance(action, Box) and np.abs(action.policy_bounds).max() > 1.001:
        warn(
            f"{name} acts only within ±1 where an action lacks a bound, and {family.name}'s are "
            f"{action}. Give them both bounds."
        )
    # Any horizon will do, and finding the true one could take a while.
    adapts = algorithm.plan(Spec(*family.spaces, horizon=1)).stages > 0
    if adapts and not family.varies:
        raise InputError(
            f"{name} learns to adapt across tasks, and {family.name} has only one. Say what "
            "varies, as in --vary 'KEY=uniform(1,5)' for a constructor argument or an attribute, "
            "or give the environment sample_tasks and set_task methods. For one task, use ppo."
        )
    if adapts and unrevealed(family) is not family:
        raise InputError(
            f"{name} learns to find out the task, so --reveal-task would defeat it. Use that with "
            "a method that does not adapt, such as ppo."
        )


def require_memory(needed_bytes: float, what: str, advice: str) -> None:
    if needed_bytes > usable_memory():
        raise InputError(
            f"{what} would need about {needed_bytes / 2**30:,.1f} GiB of memory, and this machine "
            f"has {usable_memory() / 2**30:.1f}. {advice}"
        )


def require_same_spaces(trained: Spec, family: TaskFamily) -> None:
    observation, action = family.spaces
    was: Space
    now: Space
    # The bounds of observations are never used, so another simulator may declare others.
    if without_bounds(observation) != without_bounds(trained.observation):
        part, was, now = "observations", trained.observation, observation
    elif action != trained.action:
        part, was, now = "actions", trained.action, action
    else:
        return
    raise InputError(
        f"The agent was trained with {part} in {was}, but {family.name}'s are in {now}. Use an "
        "environment with the same spaces."
    )

"""Conditions that change inside an episode. The task holds their whole course, so it stays data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickstudy.core.types import Task

LATER = "later conditions"  # a task's key
LATER_DRAWS = 15  # after these, the course begins again


def with_course(task: Task, later: Sequence[Task], steps: int, glides: bool) -> Task:
    """Every so many `steps` it jumps to the next of `later`, or has glided there."""
    values = {key: [task[key], *(each[key] for each in later)] for key in later[0]}
    return {**task, LATER: {"values": values, "steps": steps, "glides": glides}}


def at_start(task: Task) -> dict[str, Any]:
    return {key: value for key, value in task.items() if key != LATER}


def conditions_at(task: Task, step: int) -> Task:
    """Those of an episode's step, from 0."""
    if LATER not in task:
        return task
    course, now = task[LATER], at_start(task)
    leg, along = divmod(step, course["steps"])
    for key, values in course["values"].items():
        now[key] = start = values[leg % len(values)]
        if course["glides"]:
            end = values[(leg + 1) % len(values)]
            now[key] = start + np.subtract(end, start) * (along / course["steps"])
    return now


def changes_at(task: Task, step: int) -> bool:
    """Whether this step's conditions may differ from those of the one before."""
    return LATER in task and (task[LATER]["glides"] or step % task[LATER]["steps"] == 0)

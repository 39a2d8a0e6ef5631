"""Tasks are data: a task's id and description, and its conditions at each step of an episode."""

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Task = Mapping[str, Any]

UNKNOWN_TASK = 0  # the id of an unidentified task, which may be a test task

# Where conditions change inside an episode, the task holds their schedule under this key.
LATER = "later conditions"
LATER_DRAWS = 15  # the length of a schedule, which then repeats
_LONGEST_DESCRIPTION = 300


def with_course(task: Task, later: Sequence[Task], steps: int, glides: bool) -> Task:
    """A task whose conditions jump or glide to the next of `later` every `steps` steps."""
    values = {key: [task[key], *(each[key] for each in later)] for key in later[0]}
    return {**task, LATER: {"values": values, "steps": steps, "glides": glides}}


def at_start(task: Task) -> dict[str, Any]:
    return {key: value for key, value in task.items() if key != LATER}


def conditions_at(task: Task, step: int) -> Task:
    """The conditions at an episode's step, counted from 0."""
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


def task_id(task: Any) -> int:
    """A 64-bit id that equal tasks share, in any process."""
    digest = hashlib.blake2b(repr(_canonical(task, 0)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _canonical(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return int(float(value)) if float(value).is_integer() else float(value)
    if depth > 12:  # a user's object may refer to itself
        return type(value).__name__
    if isinstance(value, Mapping):
        return sorted((str(key), _canonical(item, depth + 1)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_canonical(item, depth + 1) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size > 16 and array.dtype.kind in "biuf":
            return array.shape, hashlib.blake2b(array.astype(np.float64).tobytes()).hexdigest()
        return _canonical(array.tolist(), depth + 1)
    if isinstance(value, set | frozenset):
        return sorted(repr(_canonical(item, depth + 1)) for item in value)
    # Identify an object by its attributes, slots included, since its repr may leave some out.
    state = None if callable(value) else object.__getstate__(value)
    return repr(value) if state is None else (type(value).__name__, _canonical(state, depth + 1))


def describe_task(task: Task) -> str:
    if not task:
        return "the default task"
    with np.printoptions(threshold=12):
        pairs = ", ".join(f"{key}={value}" for key, value in at_start(task).items())
    text = " ".join(pairs.split())
    if len(text) > _LONGEST_DESCRIPTION:
        text = text[:_LONGEST_DESCRIPTION] + "..."
    return f"task {text}"

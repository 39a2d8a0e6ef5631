"""Gymnasium-Robotics' goal interface, on batches of flat observations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.spaces import Box, Choices, Group, without_bounds, without_mask
from quickstudy.plants.info_fields import example_info
from quickstudy.plants.recording import Player, Trial
from quickstudy.plants.wrappers import find_in_layers

_KEYS = ("achieved_goal", "desired_goal")
_STALE = ("success", "is_success")  # fields of `info` that describe the goal before relabelling

Info = Mapping[str, np.ndarray]


class GoalInterface:
    """Computes relabelled rewards. `info` has an example of each field that must be recorded."""

    def __init__(self, family: Family, env: Any, info: Info) -> None:
        self._name, self.info = family.name, info
        self._space, self.achieved, self.desired = _goal_columns(family)
        self._functions = {
            name: find_in_layers(env, name) for name in ("compute_reward", "compute_terminated")
        }
        if not callable(self._functions["compute_reward"]):
            raise InputError(
                f"--her needs {family.name} to have a method compute_reward(achieved_goal, "
                "desired_goal, info). Add it, or leave out --her."
            )
        self._one_by_one: set[str] = set()

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Info) -> np.ndarray:
        return self._ask("compute_reward", achieved, desired, info).astype(np.float32)

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Info) -> Any:
        if not callable(self._functions["compute_terminated"]):
            return None
        try:
            return self._ask("compute_terminated", achieved, desired, info).astype(bool)
        except NotImplementedError:  # as GoalEnv leaves it
            self._functions["compute_terminated"] = None
            return None

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray, info: Info) -> np.ndarray:
        """Call it on all rows at once, as Stable-Baselines3 does, or else row by row."""
        function, count = self._functions[name], len(achieved)
        infos = np.full(count, {}, object)
        if info:
            typed = [values.astype(self.info[key].dtype) for key, values in info.items()]
            infos[:] = [dict(zip(info, row, strict=True)) for row in zip(*typed, strict=True)]
        arguments = (_raw(self._space, achieved), _raw(self._space, desired), infos)
        if name not in self._one_by_one:
            if (answers := _at_once(function, arguments)) is not None:
                return answers
            self._one_by_one.add(name)
        try:
            return np.array(list(map(function, *arguments))).reshape(count)
        except Exception as error:
            if isinstance(error, NotImplementedError) and name == "compute_terminated":
                raise
            where = f"{self._name}.{name} failed. Its info holds the numbers {list(self.info)}"
            raise raised_by_user_code(where, error) from error


@contextmanager
def open_goals(family: Family) -> Iterator[GoalInterface]:
    """A host environment answers from an extra instance, in this process."""
    if family.has_lanes:
        raise InputError(f"{family.name} is a vector environment. For --her, name a single one.")
    _goal_columns(family)
    if family.recipe.on_failure == "end" or family.recipe.on_end == "failure":
        raise InputError(
            "--her cannot be used with --on-failure end or --on-end failure: a relabelled step "
            "would lose the charge for its failure. Leave one out."
        )
    info = {name: x for name, x in example_info(family).items() if name not in _STALE}
    if not family.has_instances:
        yield GoalInterface(family, family.env, info)
        return

    (task,) = family.sample(np.random.default_rng(0), 1, "train")
    with Player(family, task) as player:
        player.play(Trial(0), 0)  # a reset, since some make their parts only then
        yield GoalInterface(family, player.instance.env, info)


def _goal_columns(family: Family) -> tuple[Box | Choices, slice, slice]:
    if family.reveals_task:
        raise InputError("--her cannot be used with --reveal-task. Leave one out.")
    space = without_mask(family.spaces[0])
    members = dict(zip(space.keys or (), space.members)) if isinstance(space, Group) else {}  # noqa: B905
    if missing := [key for key in _KEYS if key not in members]:
        raise InputError(
            f"--her needs observations that are a Dict with {' and '.join(missing)}, and a method "
            f"compute_reward, as in Gymnasium-Robotics. {family.name}'s are {space}. Add what is "
            "missing, or leave out --her."
        )
    achieved, desired = (members[key] for key in _KEYS)
    if isinstance(achieved, Group) or without_bounds(achieved) != without_bounds(desired):
        raise InputError(
            f"--her needs achieved_goal and desired_goal to be arrays of one kind and shape. "
            f"{family.name}'s are {achieved} and {desired}."
        )
    sizes = [member.size for member in members.values()]
    first, second = (sum(sizes[: list(members).index(key)]) for key in _KEYS)
    return achieved, slice(first, first + achieved.size), slice(second, second + achieved.size)


def _raw(space: Box | Choices, flat: np.ndarray) -> np.ndarray:
    """The inverse of `flatten`, for a batch."""
    if isinstance(space, Choices) and space.kind != "MultiBinary":
        parts = np.split(flat, np.cumsum(space.counts)[:-1], axis=1)
        return space.legal(np.stack([part.argmax(axis=1) for part in parts], axis=1))
    return flat.reshape(len(flat), *space.shape).astype(space.dtype)


def _at_once(function: Callable[..., Any], arguments: tuple[Any, ...]) -> np.ndarray | None:
    """An answer for each row, or None. A row is added where a wrong shape could look right."""
    count = len(arguments[0])
    rows = np.append(np.arange(count), 0) if count in (1, *arguments[0].shape[1:]) else slice(None)
    padded = [each[rows] for each in arguments]
    try:
        answers = np.asarray(function(*padded))
    except Exception:
        return None
    return answers[:count] if answers.shape == (len(padded[0]),) else None

"""The episodes that every reader of demonstrations returns, and the checks that readers share."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, QuickstudyWarning, import_extra
from quickstudy.core.tasks import UNKNOWN_TASK
from quickstudy.extras.demos.roles import Columns, Roles, picked

TASK_KEY = "quickstudy_task"  # an episode's task id, which a run counts as seen in training
LARGEST_BYTES = 2 << 30
PICKLE_ADVICE = (
    "Loading one can run any code, so quickstudy never does. If you trust it, load it yourself "
    "and save it with numpy.savez(file, observations=..., actions=..., rewards=..., dones=...)."
)

# The members of a Dict or a Tuple are keyed by path, such as "arm/angles" or "0".
Observations = np.ndarray | Mapping[str, np.ndarray]


class Episode(NamedTuple):
    """T steps, in the environment's own units."""

    observations: Observations  # T rows, or T + 1 with the last one
    actions: np.ndarray
    rewards: np.ndarray | None = None
    terminated: bool | None = None  # False if truncated; None if the file does not say


class Demonstrations(NamedTuple):
    name: str
    format: str
    episodes: list[Episode]
    ordered: bool = True  # False if the format does not keep the order of observation members
    roles: Roles | None = None  # for formats whose columns are found by name

    def summary(self) -> dict[str, Any]:
        first, lengths = self.episodes[0], [len(each.actions) for each in self.episodes]
        rewards = [each.rewards for each in self.episodes if each.rewards is not None]
        returns = [float(x.sum(dtype=np.float64)) for x in rewards if len(rewards) == len(lengths)]
        return {
            "format": self.format,
            "episodes": len(lengths),
            "steps": sum(lengths),
            "shortest": min(lengths),
            "longest": max(lengths),
            "observation_shape": each_member(lambda x: list(x.shape[1:]), first.observations),
            "action_shape": list(first.actions.shape[1:]),
            "mean_return": float(np.mean(returns)) if returns else None,
            "min_return": min(returns, default=None),
            "max_return": max(returns, default=None),
        }


def members(observations: Observations) -> Mapping[str, np.ndarray]:
    return observations if isinstance(observations, Mapping) else {"": observations}


def each_member(function: Callable[..., Any], first: Observations, *others: Any) -> Any:
    if not isinstance(first, Mapping):
        return function(first, *others)
    return {key: function(x, *(other[key] for other in others)) for key, x in first.items()}


def rows_of(observations: Observations, rows: Any) -> Observations:
    return each_member(lambda x: x[rows], observations)


def with_last(observations: Observations, successors: Observations) -> Observations:
    """Append the episode's final observation, which is the last row of `successors`."""
    return each_member(lambda x, y: np.concatenate([x, y[-1:]]), observations, successors)


def ending_flags(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    """Terminated and truncated, for each step."""
    last = np.arange(len(episode.actions)) == len(episode.actions) - 1
    return last & bool(episode.terminated), last & (not episode.terminated)


def observation_bytes(episodes: Iterable[Episode]) -> int:
    return sum(x.nbytes for each in episodes for x in members(each.observations).values())


def shapes_of(observations: Observations) -> dict[str, tuple[int, ...]]:
    return {key: x.shape[1:] for key, x in members(observations).items()}


class _TaskEpisode(Episode):
    """An episode with its task's id. The id is no field, so an episode still unpacks into four."""

    task: int = UNKNOWN_TASK


def on_task(episode: Episode, task: int | None) -> Episode:
    if task is None:
        return episode
    tagged = _TaskEpisode(*episode)
    tagged.task = task
    return tagged


def task_of(episode: Episode) -> int | None:
    return episode.task if isinstance(episode, _TaskEpisode) else None


def mark_of(episode: Episode) -> str:
    """The task's id as text, since a spreadsheet would round a number of 64 bits."""
    return f"task-{task_of(episode) or UNKNOWN_TASK:016x}"


def marked_task(mark: object) -> int:
    text = mark if isinstance(mark, bytes) else str(mark).encode()
    match = re.fullmatch(rb"task-([0-9a-f]{16})", text, re.IGNORECASE)
    return int(match[1], 16) if match else UNKNOWN_TASK


class SequenceGuess(QuickstudyWarning):
    """The order of the steps is a guess. Cloning does not depend on the order; adapting does."""


class UnmarkedEpisode(SequenceGuess):
    """Nothing marks an ending, so all the rows are taken for one episode."""


def guess(message: str, kind: type[SequenceGuess] = SequenceGuess) -> None:
    warnings.warn(message, kind, stacklevel=2)


def require_within_limit(name: object, size: float) -> None:
    if size > LARGEST_BYTES:
        raise InputError(
            f"{name} holds {size / 2**30:,.1f} GiB or more once unpacked, and the limit for "
            f"demonstrations is {LARGEST_BYTES >> 30} GiB. Give fewer episodes."
        )


class SizeBudget:
    """A running total of unpacked bytes, which must stay within the limit."""

    def __init__(self, name: str) -> None:
        self._name, self._total = name, 0.0

    def add(self, size: float) -> None:
        self._total += size
        require_within_limit(self._name, self._total)


@contextmanager
def damage_reported(name: object, kind: str) -> Iterator[None]:
    """Report any exception as a damaged file, since parsers raise nearly anything on one."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{name} is a truncated or damaged {kind} ({' '.join(problem.split())[:200]}). Copy "
            "or download it again."
        ) from error


def chosen_members(name: str, paths: Mapping[str, Any], key: str, columns: Columns) -> Any:
    """The observation members under `key`: those that --columns picks, in its order, or all."""
    split = {path: path.partition("/") for path in paths}
    found = {member: paths[path] for path, (head, _, member) in split.items() if head == key}
    keys = picked(name, list(found), columns["obs"]) if found and "obs" in columns else found
    return {member: found[member] for member in keys}


def episode_from_paths(
    name: str, arrays: Mapping[str, np.ndarray], columns: Columns, terminated: object
) -> Episode:
    """An episode of Minari or RLlib, whose arrays have paths such as observations/arm."""
    if "actions" not in arrays:
        raise InputError(
            f"{name} has no plain actions. A Dict or a Tuple of them is not supported."
        )
    obs = chosen_members(name, arrays, "observations", columns)
    return Episode(obs.get("", obs), arrays["actions"], arrays["rewards"], bool(terminated))


def from_extra(module: str, purpose: str) -> Any:
    return import_extra(module, "demos", f"{purpose} needs {module}")


def numeric(what: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "SU":
        raise InputError(
            f"{what} holds text, such as paths of images. Save the numbers themselves."
        )
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"{what} is not an array of numbers with a row for each step.")
    return array


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def checked(found: Demonstrations) -> Demonstrations:
    """Require finite arrays of matching shapes in every episode, whatever the format."""
    if not found.episodes:
        raise InputError(f"{found.name} has no episodes. Record some first.")
    episodes = []
    for number, episode in enumerate(found.episodes):
        name = f"{found.name}, episode {number}"
        episodes.append(_checked_episode(name, episode))
        require_alike(name, episodes[-1], episodes[0])
    return found._replace(episodes=episodes)


def _checked_episode(name: str, episode: Episode) -> Episode:
    def numbers(what: str, values: object, *lengths: int) -> np.ndarray:
        try:
            array = np.asarray(values)
        except ValueError:
            raise InputError(f"{name}: the rows of {what} differ in width.") from None
        numeric(f"{name}: {what}", array)
        if not array.size or (lengths and len(array) not in lengths):
            wanted = f"{lengths[0]} actions, and " if lengths else ""
            raise InputError(f"{name} has {wanted}{what} of shape {array.shape}. Drop or mend it.")
        if not np.isfinite(array).all():
            step = np.argwhere(~np.isfinite(array))[0, 0]
            raise InputError(f"{name} has NaN or infinity in {what}, at step {step}. Mend it.")
        return array

    actions, rewards = numbers("actions", episode.actions), episode.rewards
    steps = len(actions)
    obs = each_member(lambda x: numbers("observations", x, steps, steps + 1), episode.observations)
    if len(set(map(len, members(obs).values()))) != 1:
        raise InputError(f"{name} has no observations, or their parts differ in length.")
    if rewards is not None:
        rewards = numbers("rewards", numbers("rewards", rewards, steps).reshape(-1), steps)
    return on_task(Episode(obs, actions, rewards, episode.terminated), task_of(episode))


def require_alike(name: str, episode: Episode, first: Episode) -> None:
    shapes, usual = (
        (shapes_of(each.observations), each.actions.shape[1:]) for each in (episode, first)
    )
    if shapes != usual:
        found, wanted = (f"{obs.get('', obs)} and {action}" for obs, action in (shapes, usual))
        raise InputError(
            f"{name} has observations and actions of shapes {found}, but the first episode has "
            f"{wanted}. Keep the recordings of one environment together."
        )

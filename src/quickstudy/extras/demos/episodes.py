"""What every reader of demonstrations gives, and the checks that they all share."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, QuickstudyWarning, import_extra
from quickstudy.core.tasks import UNKNOWN_TASK
from quickstudy.extras.demos.roles import Columns, Roles, picked

TASK_KEY = "quickstudy_task"  # notes an episode's task, which a run then counts as seen
LARGEST_BYTES = 2 << 30
PICKLE_ADVICE = (
    "Loading one can run any code, so quickstudy never does. If you trust it, load it yourself "
    "and save it with numpy.savez(file, observations=..., actions=..., rewards=..., dones=...)."
)

# A Dict's or a Tuple's members go by their paths, such as "arm/angles" or "0".
Observations = np.ndarray | Mapping[str, np.ndarray]


class Episode(NamedTuple):
    """T steps, in the environment's own units."""

    observations: Observations  # T rows, or T + 1 with the last one
    actions: np.ndarray
    rewards: np.ndarray | None = None
    terminated: bool | None = None  # False if it was cut short; None if nothing says which


class Demonstrations(NamedTuple):
    name: str
    format: str
    episodes: list[Episode]
    ordered: bool = True  # False if the order of the observations' members means nothing
    roles: Roles | None = None  # where columns were found by their names

    def summary(self) -> dict[str, Any]:
        first, lengths = self.episodes[0], [len(each.actions) for each in self.episodes]
        paid = [each.rewards for each in self.episodes if each.rewards is not None]
        returns = [float(x.sum(dtype=np.float64)) for x in paid if len(paid) == len(lengths)]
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
    """The last of `successors` is the observation that the episode ended on."""
    return each_member(lambda x, y: np.concatenate([x, y[-1:]]), observations, successors)


def observation_bytes(episodes: Iterable[Episode]) -> int:
    return sum(x.nbytes for each in episodes for x in members(each.observations).values())


def shapes_of(observations: Observations) -> dict[str, tuple[int, ...]]:
    return {key: x.shape[1:] for key, x in members(observations).items()}


class _Marked(Episode):
    """An episode with its task's id. The id is no field, so an episode still unpacks into four."""

    task: int = UNKNOWN_TASK


def on_task(episode: Episode, task: int | None) -> Episode:
    if task is None:
        return episode
    marked = _Marked(*episode)
    marked.task = task
    return marked


def task_of(episode: Episode) -> int | None:
    return episode.task if isinstance(episode, _Marked) else None


def mark_of(episode: Episode) -> str:
    """The task's id as text, since a spreadsheet would round a number of 64 bits."""
    return f"task-{task_of(episode) or UNKNOWN_TASK:016x}"


def marked_task(mark: object) -> int:
    text = mark if isinstance(mark, bytes) else str(mark).encode()
    match = re.fullmatch(rb"task-([0-9a-f]{16})", text, re.IGNORECASE)
    return int(match[1], 16) if match else UNKNOWN_TASK


class SequenceGuess(QuickstudyWarning):
    """Each observation has its own action, but which step follows which is a guess.

    Cloning does not depend on that, and adapting does.
    """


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


@contextmanager
def damage_reported(name: object, kind: str) -> Iterator[None]:
    """Around a parser, which may raise nearly anything on a broken file."""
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


def chosen_members(name: str, members: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """The observation's members that --columns picks, in its order, or else all."""
    keys = picked(name, list(members), columns["obs"]) if "obs" in columns else members
    return {key: members[key] for key in keys}


def no_plain_actions(name: str) -> InputError:
    return InputError(f"{name} has no plain actions. A Dict or a Tuple of them is not supported.")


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
    """What every episode must be, whichever format held it: finite arrays of one shape."""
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

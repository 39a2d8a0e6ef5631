"""What every reader of demonstrations gives, and what it checks first."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, QuickstudyWarning, import_extra
from quickstudy.core.tasks import UNKNOWN_TASK
from quickstudy.extras.demos.roles import Roles, listed, natural_order

# What every reader gives.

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


def shapes_of(observations: Observations) -> dict[str, tuple[int, ...]]:
    return {key: x.shape[1:] for key, x in members(observations).items()}


# Which task an episode was recorded on, so that a run that learns from it counts that as seen.

KEY = "quickstudy_task"


class _Marked(Episode):
    """The id is no field, so that an episode still unpacks into four."""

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
    """Text, since a spreadsheet would round a number of 64 bits."""
    return f"task-{task_of(episode) or UNKNOWN_TASK:016x}"


def marked_task(mark: object) -> int:
    text = mark.decode(errors="replace") if isinstance(mark, bytes) else str(mark)
    match = re.fullmatch(r"task-([0-9a-f]{16})", text, re.IGNORECASE)
    return int(match[1], 16) if match else UNKNOWN_TASK


# What a reader checks before it trusts a file.

LARGEST_BYTES = 2 << 30

PICKLE_ADVICE = (
    "Loading one can run any code, so quickstudy never does. If you trust it, load it yourself "
    "and save it with numpy.savez(file, observations=..., actions=..., rewards=..., dones=...)."
)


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


def from_extra(module: str, purpose: str) -> Any:
    return import_extra(module, "demos", f"{purpose} needs {module}")


# Which files of a folder hold its episodes.

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".npz", ".npy", ".hdf5", ".h5", ".parquet")

_DEEPEST = 3


def files_in(folder: Path) -> list[Path]:
    return [x for x in _entries(folder) if x.suffix.lower() in SUFFIXES and not x.is_dir()]


def folders_below(name: str, folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """Those with files: numbered ones such as episode_3, perhaps inside an only folder."""
    inner = [x for x in _entries(folder) if x.is_dir()] if depth else []
    numbered = [x for x in inner if re.search(r"\d", x.name)] or inner
    found = {
        x: [x] if files_in(x) else folders_below(str(Path(name, x.name)), x, depth - 1)
        for x in numbered
    }
    filled = [x for x in numbered if found[x]]
    series = {series_of(x.name) for x in filled}
    if len(series) > 1:
        raise InputError(
            f"{name} has the folders {listed([x.name for x in filled])}, which are not numbered "
            "under one name. Give the one that holds the episodes."
        )
    for each in numbered:
        if not found[each] and series_of(each.name) in series:
            raise InputError(f"{Path(name, each.name)} has no episode in it. Mend or delete it.")
    return [each for below in found.values() for each in below]


def series_of(name: str) -> str:
    """What episode_3 and episode_10 share."""
    return re.split(r"\d", name.lower(), maxsplit=1)[0]


def _entries(folder: Path) -> list[Path]:
    shown = (x for x in folder.iterdir() if not x.name.startswith((".", "~", "__MACOSX")))
    return sorted(shown, key=lambda x: natural_order(x.name))

"""A checkpoint: one safetensors file with its counters in the header, and any replay buffer."""

import dataclasses
import json
from collections.abc import Container, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from quickstudy.core.errors import InputError, RunError, warn
from quickstudy.core.files import read_arrays, write_arrays, writing
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.replay import Replay, rows_between
from quickstudy.runs.storage.config import FORMAT_VERSION, Progress

_SEEN_TASKS = "seen_tasks"
_FORMAT = "format"  # an array that checkpoints have had since format 3
_STREAM = "stream/"
_SEGMENT_BYTES = 4 << 20

# Parts of an array's path in format 1, and what format 2 calls them.
_RENAMED = {
    "/eyes/": "/encoder/",
    "/tally/": "/statistics/",
    "/tallies/": "/statistics/",
    "/trainee/": "/policy/",
    "/stream/": "/trpo/",
    "/learned/": "/trpo/",
    "/soft/": "/sac/",
    "/parameters/gru/": "/parameters/memory/gru/",
    "/parameters/write_": "/parameters/memory/write_",
    "/parameters/query": "/parameters/memory/query",
    "/parameters/read": "/parameters/memory/read",
}


class Checkpoint(NamedTuple):
    state: Any
    progress: Progress
    seen_tasks: np.ndarray  # the ids of training tasks
    stream: Mapping[str, np.ndarray] = MappingProxyType({})  # the sampler's snapshot


def require_finite(state: Any, doing: str) -> None:
    for name, array in _named_arrays(state).items():
        if not np.isfinite(array).all():
            raise RunError(
                f"{doing} put NaN or infinity in {name}, so that step was dropped. Lower the "
                "learning rates, or scale the environment's rewards and observations down."
            )


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays = {**_named_arrays(checkpoint.state), _SEEN_TASKS: checkpoint.seen_tasks}
    arrays |= {_STREAM + name: x for name, x in checkpoint.stream.items()}
    arrays[_FORMAT] = np.array(FORMAT_VERSION)
    write_arrays(path, arrays, json.dumps(dataclasses.asdict(checkpoint.progress)))


def read_progress(path: Path) -> Progress:
    return _read(path)[0]


def _read(path: Path) -> tuple[Progress, np.ndarray, dict[str, np.ndarray]]:
    """The counters, the tasks that were seen, and the other arrays."""

    def damaged(problem: object) -> InputError:
        return InputError(
            f"{path} is damaged: {problem}. Restore it from a copy, or choose another with "
            "--checkpoint."
        )

    try:
        arrays, text = read_arrays(path)
        return Progress(**json.loads(text)), arrays.pop(_SEEN_TASKS), arrays
    except KeyError as error:
        raise damaged(f"it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise damaged(error) from error


def load_checkpoint(path: Path, template: Any) -> Checkpoint:
    """Read a checkpoint into the structure of `template`, a freshly initialized state."""
    progress, seen_tasks, arrays = _read(path)
    has_format = arrays.pop(_FORMAT, None) is not None
    streamed = [name for name in arrays if name.startswith(_STREAM)]
    stream = {name.removeprefix(_STREAM): arrays.pop(name) for name in streamed}
    expected = {name: x.shape for name, x in _named_arrays(template).items()}
    arrays = {_migrated(name, expected): x for name, x in arrays.items()}
    if not has_format:
        arrays |= _with_surprise_by_column(arrays, _named_arrays(template))
    found = {name: x.shape for name, x in arrays.items()}
    if found != expected:
        name = min(name for name, _ in found.items() ^ expected.items())
        raise InputError(
            f"{path} does not fit the run's config.json: {name} has shape {found.get(name)}, and "
            f"the options give {expected.get(name)}. Undo any edit to config.json, or to the "
            "`init` of an algorithm of your own."
        )
    state = jax.tree.map_with_path(
        lambda place, leaf: arrays[_name(place)] if eqx.is_array(leaf) else leaf, template
    )
    return Checkpoint(
        state if has_format else _with_all_columns_read(state), progress, seen_tasks, stream
    )


def _with_all_columns_read(state: Any) -> Any:
    """Before format 3 a normalizer did not zero constant columns. Keep that for old runs."""

    def is_normalizer(node: Any) -> bool:
        return isinstance(node, Normalizer)

    def migrated(node: Any) -> Any:
        return node.with_no_column_constant() if is_normalizer(node) else node

    return jax.tree.map(migrated, state, is_leaf=is_normalizer)


def _with_surprise_by_column(old: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """Before format 3 `belief` had one kind of surprise, with one threshold for all its columns."""
    peaks, move = "state/calibration/tests/surprises", "state/calibration/usual_move"
    if peaks not in old or move not in fresh:
        return {}
    found = {move: fresh[move], peaks: fresh[peaks] + old[peaks][:, None, None]}
    for name in ("state/start/surprise", "state/calibration/usual_surprise"):
        found[name] = np.array(fresh[name])
        found[name][0] = old[name]
    return found


def _migrated(name: str, expected: Container[str]) -> str:
    """An array's name in today's state. A renaming applies only if it gives an `expected` name.

    A user's own fields may have the old names, and a resumed run has checkpoints of both formats.
    """
    names = [name]
    for old, new in _RENAMED.items():
        names += [each.replace(old, new) for each in names if old in each]
    return next((each for each in names if each in expected), name)


def _named_arrays(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {_name(place): leaf for place, leaf in leaves if eqx.is_array(leaf)}


def _name(place: Any) -> str:
    return "state/" + jax.tree_util.keystr(place, simple=True, separator="/")


def replay_in(state: Any) -> Replay | None:
    return next(filter(_is_replay, jax.tree.leaves(state, is_leaf=_is_replay)), None)


def without_rows(state: Any) -> Any:
    """The state with an empty buffer, which lets the full one be freed."""

    def emptied(node: Any) -> Any:
        if not _is_replay(node):
            return node
        return Replay(np.zeros_like(node.written), node.store.emptied())

    return jax.tree.map(emptied, state, is_leaf=_is_replay)


class ReplayFiles:
    """A replay buffer on disk, as numbered segments that each hold some rows of every ring.

    A save rewrites only the newest, open segment. A segment whose rows have all been overwritten in
    the buffer is deleted. If two hold the same row, as after a resume, the later segment wins.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stops: dict[int, np.ndarray] = {}  # each ring's last row + 1, by segment
        self._number = 0  # of the open segment
        self._starts: np.ndarray | int = 0  # each ring's first row in the open segment
        self._saved: np.ndarray | int = 0  # each ring's count of rows at the last save

    def load(self, state: Any) -> Any:
        """Fill the buffer of a state that was read from the last checkpoint."""
        if (replay := replay_in(state)) is None:
            return state
        paths = {int(p.stem): p for p in self._folder.glob("*.safetensors") if p.stem.isdecimal()}
        self._number = max(paths, default=-1) + 1
        if not paths or not replay.written.any():
            if replay.written.any():
                warn("The run has no replay buffer, so it warms up again and fills a new one.")
            self._stops = dict.fromkeys(paths, np.zeros_like(replay.written))
            return without_rows(state)

        covered = replay.oldest
        for number, path in sorted(paths.items()):
            try:
                starts, stops = self._read(path, replay)
            except (KeyError, ValueError) as error:
                raise self._damaged(f"{path.name}: {error}") from error
            self._stops[number] = stops
            covered = np.where(starts <= covered, np.maximum(covered, stops), covered)
        if (covered < replay.written).any():
            raise self._damaged("some of its files are missing")
        self._starts = self._saved = replay.written
        return state

    def save(self, replay: Replay) -> None:
        """Write the new rows, before the checkpoint that refers to them."""
        if (replay.written == self._saved).all():
            return
        # Rewriting the open segment would drop rows that the checkpoint on disk still needs.
        if (replay.oldest > self._starts).any():
            self._begin_segment()
        starts = np.maximum(self._starts, replay.oldest)
        columns = replay.store.take(*rows_between(starts, replay.written))
        arrays = {**columns, "starts": starts, "stops": replay.written}
        write_arrays(self._path(self._number), arrays)
        self._stops[self._number] = self._saved = replay.written
        if sum(x.nbytes for x in columns.values()) > _SEGMENT_BYTES:
            self._begin_segment()

    def prune(self, replay: Replay) -> None:
        """Delete overwritten segments, after the checkpoint that no longer needs them."""
        for number, stops in list(self._stops.items()):
            if (stops <= replay.oldest).all():
                with writing(self._path(number)):
                    self._path(number).unlink(missing_ok=True)
                del self._stops[number]

    def _begin_segment(self) -> None:
        self._number, self._starts = self._number + 1, self._saved

    def _read(self, path: Path, replay: Replay) -> tuple[np.ndarray, np.ndarray]:
        columns, _ = read_arrays(path)
        starts, stops = columns.pop("starts"), columns.pop("stops")
        if not starts.shape == stops.shape == replay.written.shape or any(
            len(values) != (stops - starts).sum() for values in columns.values()
        ):
            raise ValueError("it does not fit the run's config.json")
        rings, rows = rows_between(starts, stops)
        held = (replay.oldest[rings] <= rows) & (rows < replay.written[rings])
        replay.store.put(rings[held], rows[held], {k: x[held] for k, x in columns.items()})
        return starts, stops

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06}.safetensors"

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"The replay buffer in {self._folder} is damaged: {problem}. Restore it from a copy, "
            "or delete that folder to fill a new one."
        )


def _is_replay(node: Any) -> bool:
    return isinstance(node, Replay)

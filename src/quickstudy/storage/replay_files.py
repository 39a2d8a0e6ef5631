"""A replay buffer on disk, as numbered segments that each hold some rows of every ring.

A save writes only the newest segment, and one whose rows have all been overwritten is deleted.
Where two hold the same row, as after a resume from an earlier point, the later one counts.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.data.replay import Replay
from quickstudy.storage.array_files import read_arrays, write_arrays
from quickstudy.storage.files import writing

_SEGMENT_BYTES = 4 << 20


def replay_in(state: Any) -> Replay | None:
    return next(filter(_is_replay, jax.tree.leaves(state, is_leaf=_is_replay)), None)


def without_rows(state: Any) -> Any:
    """The state with an empty buffer, which lets the full one be freed."""

    def emptied(node: Any) -> Any:
        return (
            Replay(np.zeros_like(node.written), node.store.emptied()) if _is_replay(node) else node
        )

    return jax.tree.map(emptied, state, is_leaf=_is_replay)


class ReplayFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stops: dict[int, np.ndarray] = {}  # of each segment on disk, by its number
        self._number = 0  # of the open segment
        self._starts: np.ndarray | int = 0  # of the open segment
        self._saved: np.ndarray | int = 0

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
        """Before the checkpoint that counts on these rows."""
        if (replay.written == self._saved).all():
            return
        # Rewriting it would drop rows that the checkpoint on disk still needs.
        if (replay.oldest > self._starts).any():
            self._begin_segment()
        starts = np.maximum(self._starts, replay.oldest)
        columns = replay.store.take(*_rows_between(starts, replay.written))
        arrays = {**columns, "starts": starts, "stops": replay.written}
        write_arrays(self._path(self._number), arrays)
        self._stops[self._number] = self._saved = replay.written
        if sum(x.nbytes for x in columns.values()) > _SEGMENT_BYTES:
            self._begin_segment()

    def prune(self, replay: Replay) -> None:
        """After the checkpoint that no longer needs them."""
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
        rings, rows = _rows_between(starts, stops)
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


def _rows_between(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rings = np.repeat(np.arange(len(starts)), stops - starts)
    return rings, np.arange(len(rings)) + (stops - np.cumsum(stops - starts))[rings]


def _is_replay(node: Any) -> bool:
    return isinstance(node, Replay)

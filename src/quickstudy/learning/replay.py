"""A replay buffer: a ring of rows for each environment or task.

A ring's rows are numbered from 0 for ever, and row n lies at n modulo the ring's size.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import Masked, Space, flat_parts, is_image, without_mask
from quickstudy.core.types import AnyArray, Rollout, Spec

Columns = dict[str, np.ndarray]

_INFO, _MASK = "info/", "action_mask/"
_OBSERVATIONS = ("obs", "final_obs")


class Transitions(NamedTuple):
    obs: Shaped[AnyArray, "*batch obs"]
    action: Shaped[AnyArray, "*batch action"]
    reward: Float[AnyArray, "*batch"]
    final_obs: Shaped[AnyArray, "*batch obs"]  # the true successor, also at the end of an episode
    terminated: Bool[AnyArray, "*batch"]  # and not merely truncated


class Store:
    """The rings' memory. It is allocated whole by the first write, so a loaded agent has none."""

    def __init__(self, observation: Space, num_rings: int, capacity: int, spare: int) -> None:
        self.observation, self.num_rings = observation, num_rings
        self.capacity, self.spare = capacity, spare
        self._columns: Columns = {}

    def emptied(self) -> "Store":
        return Store(self.observation, self.num_rings, self.capacity, self.spare)

    def put(self, rings: np.ndarray, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        columns = self._fitted(columns, len(rows))
        if not self._columns:
            size = self.num_rings * (self.capacity + self.spare)
            self._columns = {k: np.zeros((size, *x.shape[1:]), x.dtype) for k, x in columns.items()}
        if _layout(columns) != _layout(self._columns):
            raise InputError(
                "The run's replay buffer holds other fields than this environment gives. To fill "
                "a new one, delete the run's checkpoints/replay folder."
            )
        places = self._places(rings, rows)
        for name, values in columns.items():
            self._columns[name][places] = values

    def take(self, rings: np.ndarray, rows: np.ndarray, *names: str) -> Columns:
        """The named columns, or all."""
        places = self._places(rings, rows)
        return {name: self._columns[name].take(places, axis=0) for name in names or self._columns}

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def _fitted(self, columns: Mapping[str, np.ndarray], rows: int) -> Columns:
        """Add or drop masks: the environment may have gained or lost them since a save."""
        fitted = {name: x for name, x in columns.items() if not name.startswith(_MASK)}
        if isinstance(self.observation, Masked):
            allowed = np.ones((rows, self.observation.members[1].size), bool)
            fitted |= {_MASK + x: columns.get(_MASK + x, allowed) for x in _OBSERVATIONS}
        return fitted

    def _places(self, rings: np.ndarray, rows: np.ndarray) -> np.ndarray:
        size = self.capacity + self.spare
        return rings * size + rows % size


class Replay(NamedTuple):
    """The latest `capacity` rows of each ring.

    Adding returns a new `Replay` on the same store. The old one stays valid for `spare` more rows,
    so an interrupted iteration can still save the state that it began with.
    """

    written: np.ndarray  # the rows that each ring has ever been given
    store: Store

    @classmethod
    def empty(cls, observation: Space, num_rings: int, capacity: int, spare: int) -> "Replay":
        return cls(np.zeros(num_rings, np.int64), Store(observation, num_rings, capacity, spare))

    @property
    def oldest(self) -> np.ndarray:
        return np.maximum(self.written - self.store.capacity, 0)

    def added(self, rollout: Rollout, rings: np.ndarray) -> "Replay":
        """Append the valid rows of `rollout` [len(rings), T]. The rings must be distinct."""
        valid = np.asarray(rollout.valid)
        rows = self.written[rings, None] + valid.cumsum(axis=1) - 1
        began = np.where(valid & rollout.first, rows, self._latest_began(rings)[:, None])
        columns = {
            "began": np.maximum.accumulate(began, axis=1)[valid],
            **{_INFO + name: values[valid] for name, values in rollout.info.items()},
        }
        own = without_mask(self.store.observation)
        for name in _OBSERVATIONS:
            obs = getattr(rollout, name)[valid]
            columns[name] = _packed(own, obs[:, : own.size])
            columns[_MASK + name] = obs[:, own.size :] > 0
        for name in ("action", "reward", "terminated", "truncated"):
            columns[name] = getattr(rollout, name)[valid]
        self.store.put(rings[np.nonzero(valid)[0]], rows[valid], columns)
        written = self.written.copy()
        written[rings] += valid.sum(axis=1)
        return self._replace(written=written)

    def filled_from(self, other: "Replay", convert: Callable[[Columns], Columns]) -> "Replay":
        """This empty buffer, with another's rows."""
        rings, rows = rows_between(other.oldest, other.written)
        self.store.put(rings, rows, convert(other.store.take(rings, rows)))
        return self._replace(written=other.written)

    def uniform_rows(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The rings and rows of a uniform sample of the stored steps."""
        ends = np.cumsum(self.written - self.oldest)
        picks = rng.integers(ends[-1], size=count)
        rings = np.searchsorted(ends, picks, side="right")
        return rings, self.written[rings] - (ends[rings] - picks)

    def whole_episodes(
        self, rng: np.random.Generator, count: int, recency: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rings and rows of at most `count` steps: episode after episode, in a random order.

        Only the last episode may be cut short. An episode whose start is overwritten is left out.
        An episode's chance to come early grows with its number, to the power of `recency`.
        """
        spans = []
        for ring, (oldest, written) in enumerate(zip(self.oldest, self.written, strict=True)):
            rows = np.arange(oldest, written)
            starts = rows[self._began(np.full_like(rows, ring), rows) == rows]
            spans.append([np.full_like(starts, ring), starts, np.diff(starts, append=written)])
        held = np.concatenate(spans, axis=1)
        if recency:
            weights = np.arange(1.0, held.shape[1] + 1) ** recency
            order = np.argsort(rng.exponential(size=len(weights)) / weights)
        else:
            order = rng.permutation(held.shape[1])
        rings, starts, lengths = held[:, order]
        ends = np.cumsum(lengths)
        places = np.arange(min(count, lengths.sum()))
        episodes = np.searchsorted(ends, places, side="right")
        return rings[episodes], (starts + lengths - ends)[episodes] + places

    def transitions(self, rings: np.ndarray, rows: np.ndarray) -> Transitions:
        taken = self.store.take(rings, rows, *Transitions._fields)
        for name in _OBSERVATIONS:
            taken[name] = _unpacked(without_mask(self.store.observation), taken[name])
            if isinstance(self.store.observation, Masked):
                masks = self.store.take(rings, rows, _MASK + name)[_MASK + name]
                taken[name] = np.concatenate([taken[name], masks], axis=-1)
        return Transitions(**taken)

    def info(self, rings: np.ndarray, rows: np.ndarray) -> Columns:
        names = [name for name in self.store.names if name.startswith(_INFO)]
        taken = self.store.take(rings, rows, *names) if names else {}
        return {name.removeprefix(_INFO): values for name, values in taken.items()}

    def episode_bounds(
        self, rings: np.ndarray, rows: np.ndarray, horizon: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last stored row of each row's episode."""
        began = self._began(rings, rows)
        last, limit = rows, np.maximum(np.minimum(began + horizon, self.written[rings]) - 1, rows)
        while (last < limit).any():  # by bisection, so that a stored row never has to change
            middle = (last + limit + 1) // 2
            inside = self._began(rings, middle) == began
            last, limit = np.where(inside, middle, last), np.where(inside, limit, middle - 1)
        return np.maximum(began, self.oldest[rings]), last

    def _began(self, rings: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The row at which each row's episode began."""
        return self.store.take(rings, rows, "began")["began"]

    def _latest_began(self, rings: np.ndarray) -> np.ndarray:
        written = self.written[rings]
        return (
            np.where(written > 0, self._began(rings, written - 1), 0) if written.any() else written
        )


def rows_between(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rings = np.repeat(np.arange(len(starts)), stops - starts)
    return rings, np.arange(len(rings)) + (stops - np.cumsum(stops - starts))[rings]


def row_bytes(spec: Spec) -> int:
    """The size of one stored step, apart from `info`."""
    pixels = _pixel_mask(spec.observation)
    obs_bytes = np.where(pixels, 1, 4).sum()
    return int(2 * obs_bytes + 4 * spec.action.policy_action[0][0] + 14)


def _pixel_mask(space: Space) -> np.ndarray:
    parts = flat_parts(space)
    return np.repeat([is_image(part) for part in parts], [part.size for part in parts])


def _is_mixed(space: Space) -> bool:
    return len(set(map(is_image, flat_parts(space)))) == 2


def _packed(space: Space, obs: np.ndarray) -> np.ndarray:
    """Store pixels as bytes. A rollout holds them as floats if they come with other values."""
    if not _is_mixed(space):
        return obs
    pixels = _pixel_mask(space)
    others = np.ascontiguousarray(obs[..., ~pixels]).view(np.uint8)
    return np.concatenate([obs[..., pixels].astype(np.uint8), others], axis=-1)


def _unpacked(space: Space, packed: np.ndarray) -> np.ndarray:
    if not _is_mixed(space):
        return packed
    pixels = _pixel_mask(space)
    obs, count = np.empty((*packed.shape[:-1], len(pixels)), np.float32), pixels.sum()
    obs[..., pixels] = packed[..., :count]
    obs[..., ~pixels] = np.ascontiguousarray(packed[..., count:]).view(np.float32)
    return obs


def _layout(columns: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[1:] for name, values in columns.items()}

"""Split a table with a row for each step into episodes, whichever format held the table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.extras.demos.episodes import (
    Episode,
    Observations,
    UnmarkedEpisode,
    flat,
    guess,
    marked_task,
    numeric,
    on_task,
    rows_of,
    shapes_of,
    with_last,
)
from quickstudy.extras.demos.roles import Roles, natural_order

_VAGUE_CLOCKS = ("t", "time")


class Table(Protocol):
    name: str
    has_blanks: bool  # a row without an action may then hold an episode's last observation

    def numbers(self, column: str) -> np.ndarray:
        """[rows, ...], with NaN where it is blank."""

    def labels(self, column: str) -> np.ndarray:
        """A value for each row, equal where the column's labels are equal."""

    def cell(self, row: int, column: str) -> object: ...

    def place(self, row: int, column: str) -> str:
        """The cell's location, for a message."""


@dataclass
class ArrayTable:
    name: str
    arrays: Mapping[str, np.ndarray]
    has_blanks: bool = False

    def numbers(self, column: str) -> np.ndarray:
        return numeric(f"{self.name}'s {column}", self.arrays[column])

    def labels(self, column: str) -> np.ndarray:
        return self.arrays[column].reshape(-1)

    def cell(self, row: int, column: str) -> object:
        return np.take(self.arrays[column], row, mode="clip")

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, row {row} of {column}"


def require_finite(table: Table, column: str, may_be_blank: np.ndarray | None = None) -> None:
    values = flat(table.numbers(column))
    if np.isfinite(values).all():
        return
    bad = ~np.isfinite(values).all(axis=1)
    if may_be_blank is not None:
        bad &= ~(may_be_blank & np.isnan(values).all(axis=1))
    if bad.any():
        row = int(bad.argmax())
        missing = "blank or NaN" if table.has_blanks else "NaN"
        what = missing if np.isnan(values[row]).any() else "infinite"
        raise InputError(f"{table.place(row, column)} is {what}. Mend it, or drop its episode.")


def split_episodes(
    table: Table, roles: Roles, horizon: int | None = None, *, as_one: bool = False
) -> list[Episode]:
    """`horizon` also ends an episode, for a format that does not mark time limits. `as_one` gives
    all rows one episode label, as for a group or a file that holds one episode."""
    actions = np.asarray(_vector_of(table, roles.vectors["action"], joined=True))
    if not actions.size:
        raise InputError(f"{table.name} has no steps. Record some episodes first.")
    boundaries = _Boundaries(table, roles, actions, as_one)
    order, starts = boundaries.episode_rows(horizon)
    observations = _vector_of(table, roles.vectors["obs"])
    episodes = np.split(order, starts[1:])
    obs_rows = _observation_rows(table, roles, episodes, len(order))
    for name in roles.columns_of("obs"):
        require_finite(table, name)
    successors = _successors(table, roles, observations, len(order))

    found = []
    for rows, observed in zip(episodes, obs_rows, strict=True):
        steps = boundaries.action_rows(rows)
        obs, taken = rows_of(observations, _as_slice(observed)), _as_slice(steps)
        if successors is not None and len(observed) == len(steps):
            obs = with_last(obs, rows_of(successors, rows[-1:]))
        rewards = None if boundaries.rewards is None else boundaries.rewards[taken]
        episode = Episode(obs, actions[taken], rewards, boundaries.terminated(rows))
        if "task" in roles.scalars:
            episode = on_task(episode, marked_task(table.cell(rows[0], roles.scalars["task"])))
        found.append(episode)
    return found


class _Boundaries:
    """Finds where episodes begin and end, from a table's labels, clock and flags."""

    def __init__(self, table: Table, roles: Roles, actions: np.ndarray, as_one: bool) -> None:
        self._is_labelled = as_one or "episode" in roles.scalars
        self._label_roles = ("env",) if as_one else ("env", "episode")
        self._table, self._scalars, self._count = table, roles.scalars, len(actions)
        action_columns = roles.columns_of("action")
        self._guessed_clock = "" if "step" in roles.chosen else roles.scalars.get("step", "")
        self._action, self._chosen = action_columns[0], roles.chosen
        self._blank = np.isnan(actions.reshape(len(actions), -1)).all(axis=1) & table.has_blanks
        for name in action_columns:
            require_finite(table, name, self._blank)
        self.rewards = self._scalar("reward")
        names = ("terminated", "truncated", "done", "first")
        self._flags = {role: self._flag(role) for role in names if role in self._scalars}

    def episode_rows(self, horizon: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The rows in the order of episodes, and where in that order each episode starts."""
        groups, clock = self._groups(), self._clock()
        order = np.argsort(groups, kind="stable")
        if clock is not None and self._is_labelled:  # the rows may have been sorted
            by_time = np.lexsort((clock, groups))
            if (np.diff(clock[by_time]).astype(bool) | np.diff(groups[by_time]).astype(bool)).all():
                if (by_time != order).any():
                    self._warn_of_vague_clock("puts the rows of an episode in another order")
                order = by_time

        none = np.zeros(self._count, bool)
        flag = {role: values[order] for role, values in self._flags.items()}
        ended = flag.get("terminated", none) | flag.get("truncated", none) | flag.get("done", none)
        if self._is_labelled:  # a success flag may stay set, so only the last of a run counts
            ended = ended & ~np.append(ended[1:], False)
        blank = self._blank[order]
        starts = flag.get("first", none).copy()
        starts[0] = True
        starts[1:] |= np.diff(groups[order]).astype(bool)
        # An episode starts after an ending, or after the final observation that follows one.
        starts[1:] |= ended[:-1] & ~blank[1:]
        starts[2:] |= ended[:-2] & blank[1:-1]
        if clock is not None:
            restarts = self._restarts(clock, order, starts)
            if self._is_labelled and (restarts & ~starts[1:]).any():
                self._warn_of_vague_clock("begins another episode under the same label")
            starts[1:] |= restarts
        elif "step" in self._scalars:
            self._check_text_times(order, starts)
        if horizon is not None:
            began = np.maximum.accumulate(np.where(starts, np.arange(self._count), 0))
            starts |= (np.arange(self._count) - began) % horizon == 0
        marked = self._flags or self._is_labelled or clock is not None
        if self._count > 1 and not marked and horizon is None and "episode" not in self._chosen:
            each = " for each environment" if "env" in self._scalars else ""
            guess(
                f"Nothing in {self._table.name} marks where episodes end, so it is read as one"
                f"{each}. If a column does, name it, as in --columns episode=run or done=finished. "
                "If it is one unbroken recording, give --columns episode=none.",
                UnmarkedEpisode,
            )
        return order, np.flatnonzero(starts)

    def action_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows of an episode that have an action."""
        blank = self._blank[rows]
        has_reward = self.rewards is not None and abs(self.rewards[rows[-1]]) > 0  # False for NaN
        if blank[:-1].any() or (blank[-1] and (len(rows) == 1 or has_reward)):
            raise InputError(
                f"{self._table.place(rows[blank.argmax()], self._action)} is blank or NaN. A row "
                "holds an observation, the action taken on it and its reward; only an episode's "
                "last row may hold the observation alone."
            )
        return rows[:-1] if blank[-1] else rows

    def terminated(self, rows: np.ndarray) -> bool | None:
        end = rows[-2:] if self._blank[rows[-1]] else rows[-1:]
        ending = {role: bool(values[end].any()) for role, values in self._flags.items()}
        if "terminated" in ending or "truncated" not in ending:
            return ending.get("terminated")
        return ending.get("done", True) and not ending["truncated"]

    def _scalar(self, role: str) -> np.ndarray | None:
        if (name := self._scalars.get(role)) is None:
            return None
        values = self._table.numbers(name)
        self._require_one_each(name, values)
        require_finite(self._table, name, self._blank)
        return values.reshape(-1).astype(np.float64)

    def _flag(self, role: str) -> np.ndarray:
        values = np.nan_to_num(np.asarray(self._scalar(role)))
        if (bad := (values != 0) & (values != 1)).any():
            place = self._table.place(int(bad.argmax()), self._scalars[role])
            raise InputError(f"{place} is {values[bad][0]:g}, but a flag is true, false, 1 or 0.")
        return values == 1

    def _groups(self) -> np.ndarray:
        """A number for each row's environment and episode, in the order of first occurrence."""
        groups = np.zeros(self._count, np.int64)
        for name in (self._scalars[role] for role in self._label_roles if role in self._scalars):
            labels = self._table.labels(name)
            self._require_one_each(name, labels)
            groups = groups * self._count + np.unique(labels, return_inverse=True)[1]
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        return firsts[groups]

    def _clock(self) -> np.ndarray | None:
        try:
            clock = self._scalar("step")
        except InputError:
            if self._guessed_clock.strip().lower() != "time":  # a `time` column may hold dates
                raise
            return None
        # Only an episode's final observation may lack a time, so a blank sorts last.
        return None if clock is None else np.nan_to_num(clock, nan=1e300)

    def _check_text_times(self, order: np.ndarray, starts: np.ndarray) -> None:
        """Warn if text times go backwards. They are too uncertain to sort the rows by."""
        name = self._scalars["step"]
        times = [natural_order(self._table.cell(row, name)) for row in order]
        if falls := [x for x in np.flatnonzero(~starts) if times[x] < times[x - 1]]:
            guess(
                f"{self._table.place(order[falls[0]], name)} does not follow the time before it, "
                "and the rows keep their order, since the times are not all numbers. Sort and "
                "mark the episodes, or if the order is right, give --columns step=none."
            )

    def _warn_of_vague_clock(self, effect: str) -> None:
        if (name := self._guessed_clock).strip().lower() in _VAGUE_CLOCKS:
            guess(
                f"In {self._table.name}, {name!r} is taken for a clock, which {effect}. If it is "
                f"one, say so with --columns step={name}. If not, give --columns step=none."
            )

    def _restarts(self, clock: np.ndarray, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
        falls = np.diff(clock[order]) < 0
        if (twice := falls[1:] & falls[:-1] & ~starts[1:-1] & ~starts[2:]).any():
            place = self._table.place(order[twice.argmax() + 2], self._scalars["step"])
            raise InputError(
                f"{place} falls for the second row running. Sort the rows by episode and step."
            )
        return falls

    def _require_one_each(self, name: str, values: np.ndarray) -> None:
        if len(values) != self._count or values.size != self._count:
            raise InputError(
                f"{self._table.name} has {self._count} actions, but its {name} has shape "
                f"{values.shape}. Each step needs one value."
            )


def _vector_of(table: Table, members: dict[str, list[str]], joined: bool = False) -> Observations:
    def side_by_side(names: list[str]) -> np.ndarray:
        parts = [table.numbers(name) for name in names]
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"In {table.name}, {', '.join(names)} differ in their number of rows.")
        # Joining the transposes is several times faster than joining columns.
        return parts[0] if len(parts) == 1 else np.concatenate([flat(x).T for x in parts]).T

    if joined or "" in members:
        return side_by_side([name for names in members.values() for name in names])
    return {key: side_by_side(names) for key, names in members.items()}


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """Consecutive rows become a slice, so that indexing does not copy."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _observation_rows(
    table: Table, roles: Roles, episodes: list[np.ndarray], steps: int
) -> list[np.ndarray]:
    """Each episode's observation rows. Arrays may add a final one per episode or per file."""
    counts = {len(table.numbers(names[0])) for names in roles.vectors["obs"].values()}
    in_order = not np.any(np.diff(np.concatenate(episodes)) < 0)
    if counts == {steps}:
        return episodes
    if in_order and counts == {steps + len(episodes)}:
        return [np.append(rows, rows[-1] + 1) + number for number, rows in enumerate(episodes)]
    if in_order and counts == {steps + 1}:
        return [*episodes[:-1], np.append(episodes[-1], steps)]
    raise InputError(
        f"{table.name} has {steps} actions in {len(episodes)} episodes, but {min(counts)} "
        "observations. Give one for each action, and perhaps each episode's last one too."
    )


def _successors(
    table: Table, roles: Roles, observations: Observations, steps: int
) -> Observations | None:
    if not (members := roles.vectors.get("next_obs")):
        return None
    successors = _vector_of(table, members)
    counts = {len(table.numbers(names[0])) for names in members.values()}
    if shapes_of(successors) != shapes_of(observations) or counts != {steps}:
        raise InputError(
            f"In {table.name}, the next observations are not shaped like the observations. Mend "
            "or delete them."
        )
    return successors

"""A plant's log, as a historian exports it: read its columns, and lay it on a simulator's steps."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quickstudy.core.cells import is_value
from quickstudy.core.columns import NumericColumns
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.files import read_text
from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.core.tables import TableText
from quickstudy.core.timestamps import is_compact_stamp, seconds_of
from quickstudy.core.types import Names

NONE = "none"  # in place of a column's name: the log has none, or it is not to be read

_LARGEST_BYTES, _MOST_STEPS = 256 << 20, 2_000_000
_CLOCKS = ("timestamp", "datetime", "dateandtime", "time", "elapsedtime", "elapsed", "zeit", "t")
_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400}
_UNIT = re.compile(r"\s*[\[(（]([^\d\])][^\])]*|1/[^\])]+)[\])）]\s*$|(?<=\w) +(?:in|/) +(\S+)$")
_GAP = 5  # an interval is a gap if it is so many usual intervals long, and so many steps
_FEWEST_ROWS = 5  # of a stretch
_SPIKE = 10  # a reading so many ranges from the median is a code, such as -9999
_MOST_OUTSIDE, _SLACK = 0.05, 0.02  # the share of actions that may lie so far beyond their range


class Stretch(NamedTuple):
    """A part of a log with no gap in it."""

    start: float  # steps since the log began
    actions: np.ndarray  # [steps, actions], in their own units
    at: np.ndarray  # [rows], in steps since the start
    readings: np.ndarray  # [rows, columns], with NaN where there is none

    def part(self, first: int, last: int) -> "Stretch":
        """From one step to another."""
        own = slice(*np.searchsorted(self.at, (first, last + (last >= len(self.actions)))))
        return Stretch(
            self.start + first, self.actions[first:last], self.at[own] - first, self.readings[own]
        )


class Log(NamedTuple):
    name: str
    times: np.ndarray | None  # in seconds. It rises.
    columns: dict[str, np.ndarray]  # by the simulator's names, with NaN for a blank or a word
    has_word: dict[str, np.ndarray]  # where a cell says something such as "Bad Input"
    units: dict[str, str]
    rows: int  # in the file

    @property
    def interval(self) -> float | None:
        """The usual time between two rows."""
        return None if self.times is None else float(np.median(np.diff(self.times)))


class _Header:
    def __init__(self, cells: Sequence[str], renamed: Mapping[str, str]) -> None:
        self.cells, self._renamed = cells, renamed

    def find(self, name: str) -> list[str]:
        """The cells that may stand for a name: itself, or else in another case or with a unit."""
        wanted = self._renamed.get(name, name)
        exact = [x for x in self.cells if x == wanted]
        bare = [x for x in self.cells if _UNIT.sub("", x) == wanted]
        return exact or bare or [x for x in self.cells if _plain(x) == _plain(wanted) != ""]


def has_columns(path: Path, names: Names) -> bool:
    """Whether it is a table with all of these columns."""
    try:
        header = _Header(_table(path, names.action, names.observation, {}).header.cells, {})
    except InputError:
        return False
    return all(map(header.find, (*names.observation, *names.action)))


def read_log(
    path: Path,
    needed: Sequence[str],
    wanted: Sequence[str],
    renamed: Mapping[str, str],
    time: str | None = None,
) -> Log:
    """The `needed` columns, and at least one of the `wanted`. `renamed` has the log's own names."""
    wanted = [name for name in wanted if renamed.get(name) != NONE]
    if not wanted:
        raise InputError("--column leaves no reading of the plant. Keep one.")
    table = _table(path, needed, wanted, renamed)
    header, found = _Header(table.header.cells, renamed), {}
    for name in (*needed, *wanted):
        if len(matches := header.find(name)) > 1:
            raise InputError(f"{path} has two columns for {name}: {matches}. Rename or delete one.")
        if matches:
            found[name] = matches[0]
        elif name in (*needed, *renamed) or not any(map(header.find, wanted)):
            own = renamed.get(name, name)
            raise InputError(
                f"{path} has no column {own!r}.{suggestion(own, header.cells)} It has: "
                f"{', '.join(header.cells[:40])}. Say which it is, with --column {name}=NAME."
            )
    clocks = _clock_columns(path, header.cells, time, found.values())
    cells = NumericColumns(table, list(dict.fromkeys([*clocks, *found.values()])), (), words=True)
    units = {x: _unit(x) or table.unit_below(x) for x in header.cells}
    columns, has_word = {}, {}
    for name, cell in found.items():
        if (values := cells.numbers(cell)).ndim > 1 or not np.isfinite(values).any():
            raise InputError(f"{path}'s column {cell!r} holds no numbers. Name another for {name}.")
        columns[name] = np.where(np.isfinite(values), values, np.nan)
        has_word[name] = np.isnan(columns[name]) & ~cells.is_blank(cell)
    # A row with no number at all is a note, or a moment at which nothing was known. Its time,
    # which may be anything, is not read.
    rows = np.flatnonzero(~np.isnan(list(columns.values())).all(axis=0))
    if len(rows) < _FEWEST_ROWS:
        raise InputError(f"{path} has {len(rows)} rows with numbers. Give a longer log.")
    times, count = None, len(values)
    if clocks:
        times, rows = _rising(cells, clocks, units[clocks[-1]], rows)
    else:
        rows = np.arange(count)
    columns, has_word = ({k: x[rows] for k, x in each.items()} for each in (columns, has_word))
    return Log(str(path), times, columns, has_word, {k: units[x] for k, x in found.items()}, count)


def stretches_of(
    log: Log, names: Names, space: ActionSpace, columns: Sequence[str], step: float
) -> list[Stretch]:
    """An action holds until the next one in the log, and a step gets their mean over its time.

    Without times, each row is a step.
    """
    count = len(log.columns[columns[0]])
    at = np.arange(count, dtype=float) if log.times is None else log.times / step
    readings = np.column_stack([_without_spikes(log.columns[name]) for name in columns])
    actions, is_known, is_whole = _held_actions(log, names.action, space)
    known = np.flatnonzero(is_known)
    longest = _GAP * max(np.percentile(np.diff(at), 90), 1)
    ends = [0, *np.flatnonzero(np.diff(at[known]) > longest) + 1, len(known)]
    spans = [slice(known[a], known[b - 1] + 1) for a, b in pairwise(ends) if b - a >= _FEWEST_ROWS]
    steps = sum(at[x][-1] - at[x][0] for x in spans)
    if not _FEWEST_ROWS <= steps <= _MOST_STEPS:
        raise InputError(
            f"{log.name} covers {steps:,.0f} steps of {step:g} s, and from {_FEWEST_ROWS} to "
            f"{_MOST_STEPS:,} are needed. If its time is not in seconds, write the unit in the "
            'header, as in "Time (min)", with ms, s, min, h or d.'
        )
    found = []
    for rows in spans:
        own = at[rows] - at[rows][0]
        edges = np.arange(max(np.ceil(own[-1] - 0.05), 1) + 1)  # a clock's jitter adds no step
        area = np.cumsum(actions[rows] * np.diff(own, append=edges[-1] + 1)[:, None], axis=0)
        knots = np.append(own, edges[-1] + 1)
        mean = np.diff([np.interp(edges, knots, np.append(0, x)) for x in area.T]).T
        middle = actions[rows][np.searchsorted(own, edges[:-1] + 0.5, "right") - 1]
        held = np.where(
            is_whole, middle.round(), mean.clip(actions[rows].min(0), actions[rows].max(0))
        )
        found.append(Stretch(at[rows][0], held, np.minimum(own, edges[-1]), readings[rows]))
    return found


def action_bounds(space: ActionSpace) -> tuple[np.ndarray, ...]:
    """Each entry's least and greatest value, and whether it is a whole number."""
    if isinstance(space, Box):
        return tuple(np.broadcast_arrays(space.low, space.high, space.is_whole))
    starts = np.array(space.starts)
    return starts, starts + space.counts - 1, np.ones(len(starts), bool)


def log_names(names: Names, column: Mapping[str, str]) -> dict[str, str]:
    """--column, by the simulator's own names. It may also name a column as obs[i] or action[i]."""
    places = {f"obs[{n}]": x for n, x in enumerate(names.observation)}
    places |= {f"action[{n}]": x for n, x in enumerate(names.action)}
    known = [*names.observation, *names.action]
    for name, own in column.items():
        if name not in (*known, *places) or not isinstance(own, str):
            raise InputError(
                f"--column is written as NAME=THE-LOG'S-NAME, and {name}={own} is not."
                f"{suggestion(name, known)} The simulator has: {', '.join(known[:40])}."
            )
    return {name if name in known else places[name]: own for name, own in column.items()}


def interval_of(path: Path, time: str | None = None) -> float | None:
    """The usual seconds between a table's rows. None unless a column plainly is a clock."""
    try:
        table = TableText(path, read_text(path, "a log", _LARGEST_BYTES))
        if not (clocks := _clock_columns(path, table.header.cells, time, ())):
            return None
        cells = NumericColumns(table, clocks, (), words=True)
        rows = np.flatnonzero(~cells.is_blank(clocks[-1]))
        unit = _unit(clocks[-1]) or table.unit_below(clocks[-1])
        intervals = np.diff(_seconds(cells, clocks, unit, rows))
    except InputError:
        return None
    interval = float(np.median(intervals[intervals > 0])) if (intervals > 0).any() else None
    return None if interval == 1 and _plain(clocks[-1]) == "t" and not unit else interval  # a count


def _table(
    path: Path, needed: Sequence[str], wanted: Sequence[str], renamed: Mapping[str, str]
) -> TableText:
    def is_header(cells: list[str]) -> bool:
        find = _Header(cells, renamed).find
        return all(map(find, needed)) and any(map(find, wanted))

    return TableText(path, read_text(path, "a log", _LARGEST_BYTES), is_header, is_sure=True)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _UNIT.sub("", name)).lower()


def _unit(name: str) -> str:
    return (found[1] or found[2]).strip() if (found := _UNIT.search(name)) else ""


def _clock_columns(
    path: Path, cells: Sequence[str], time: str | None, taken: Collection[str]
) -> list[str]:
    """The column of time, after that of the date if the log has them apart."""
    free = {_plain(x): x for x in reversed(cells) if x not in taken}
    dates = [free[x] for x in ("date", "datum") if x in free][:1]
    if time == NONE:
        return []
    if time is None:
        timed = re.compile(rf"(?:local|utc)?({'|'.join(_CLOCKS)})({'|'.join(_SECONDS)}|utc|)s?")
        found = [(_CLOCKS.index(x[1]), free[x[0]]) for x in map(timed.fullmatch, free) if x]
        clocks = [min(found)[1]] if found else []
    elif not (clocks := _Header(cells, {}).find(time)[:1]):
        raise InputError(
            f"--time names {time!r}, which {path} lacks.{suggestion(time, cells)} It has: "
            f"{', '.join(cells[:40])}."
        )
    return list(dict.fromkeys(dates + clocks))


def _seconds(cells: NumericColumns, clocks: list[str], unit: str, rows: np.ndarray) -> np.ndarray:
    def place(row: int) -> str:
        return cells.place(int(rows[row]), clocks[-1])

    first = str(cells.cell(rows[0], clocks[-1]))
    if is_compact_stamp(first) or not is_value(first):
        parts = clocks if len(first) < len("2024-03-01 14:30") else clocks[-1:]
        texts = [np.array(cells.texts(x), object)[rows] for x in parts]
        return seconds_of(list(map(" ".join, zip(*texts, strict=True))), place)
    if not np.isfinite(times := cells.numbers(clocks[-1])[rows]).all():
        raise InputError(f"{place(int(np.argmin(np.isfinite(times))))} is no time. Mend that row.")
    unit = unit or re.split(r"[\W_]", clocks[-1])[-1] * bool(re.search(r"[\W_]", clocks[-1]))
    seconds = _SECONDS.get(unit.lower(), _SECONDS.get(unit.lower().removesuffix("s")))
    if not seconds and 30_000 < times[0] < 60_000 and np.median(np.abs(np.diff(times))) < 0.05:
        raise InputError(
            f"{place(0)} is {times[0]:g}, which may be a spreadsheet's count of days. Write the "
            f'unit in the header: "{clocks[-1]} (d)", or "{clocks[-1]} (s)".'
        )
    return times * (seconds or 1)


def _rising(
    cells: NumericColumns, clocks: list[str], unit: str, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The times since the first, and their rows. Of rows with one time, the last is kept."""
    times = _seconds(cells, clocks, unit, rows)
    if (np.diff(times) <= 0).all():  # the newest row is first
        times, rows = times[::-1], rows[::-1]
    if (falls := np.diff(times) < 0).any():
        raise InputError(
            f"{cells.place(int(rows[falls.argmax() + 1]), clocks[-1])} is earlier than the row "
            "above. Sort the rows, or put each recording in a file of its own. If the clocks were "
            "put back, export the times in UTC."
        )
    is_kept = np.diff(times, append=np.inf) > 0
    if is_kept.mean() < 0.75:
        raise InputError(
            f"{cells.place(int(rows[is_kept.argmin() + 1]), clocks[-1])} repeats the time above, "
            "as many rows do. Export the times with their seconds, or with more decimals."
        )
    return times[is_kept] - times[0], rows[is_kept]


def _without_spikes(values: np.ndarray) -> np.ndarray:
    low, middle, high = np.nanpercentile(values, (2, 50, 98))
    is_spike = (np.abs(values - middle) > _SPIKE * (high - low)) & (np.abs(values) >= 999)
    return np.where(is_spike, np.nan, values)


def _held_actions(log: Log, names: Sequence[str], space: ActionSpace) -> tuple[np.ndarray, ...]:
    """Each row's actions, whether they are known, and which of them are whole numbers.

    A blank holds the last value, as where only changes are logged. After a word it is unknown.
    """
    lows, highs, is_whole = action_bounds(space)
    held, is_known = [], np.ones(len(log.columns[names[0]]), bool)
    for name, low, high in zip(names, lows, highs, strict=True):
        values, slack = log.columns[name], _SLACK * np.nan_to_num(high - low, posinf=0)
        is_outside = (values < low - slack) | (values > high + slack)
        if is_outside.sum() > _MOST_OUTSIDE * np.isfinite(values).sum():
            raise InputError(
                f"In {log.name}, {name} runs from {np.nanmin(values):g} to {np.nanmax(values):g}, "
                f"and the simulator takes {low:g} to {high:g}. Give both the same units."
            )
        is_usable, rows = np.isfinite(values) & ~is_outside, np.arange(len(values))
        last, last_bad = (
            np.maximum.accumulate(np.where(flags, rows, -1))
            for flags in (is_usable, is_outside | log.has_word[name])
        )
        held.append(np.clip(values[last], low, high))
        is_known = is_known & (last > last_bad)
    return np.column_stack(held), is_known, is_whole

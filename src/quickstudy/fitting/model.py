"""The simulator as a fit sees it: keys between 0 and 1, a starting state, and what it measures."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.logs import NONE, Stretch, action_bounds
from quickstudy.core.spaces import indexed
from quickstudy.core.tasks import Task
from quickstudy.core.types import Names
from quickstudy.fitting.replay import Episode, Job, Pool, State
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.recording import Script, Trial
from quickstudy.plants.transforms.imperfections import (
    BIAS,
    DELAY,
    LAG,
    measured_columns,
)

_PROBE_STEPS, _EARLY_STEPS, _PROBE_TASKS = 100, 15, 8
_NUDGE = 1e-3
_STRAIGHT = 0.999  # the correlation of a state with the reading that shows it


class Keys:
    """Each number of each varied key, on a scale from 0 at its lower bound to 1 at its upper."""

    def __init__(self, varied: Mapping[str, Distribution]) -> None:
        self.shapes, self.names, rows = dict[str, tuple[int, ...]](), list[str](), list[Any]()
        for name, each in sorted(varied.items()):
            if each.kind in ("choice", "normal"):
                raise InputError(
                    f"To fit {name}, give its bounds with uniform, loguniform or scale, and not "
                    f"{each}. To fix it, give --env-arg {name}=VALUE."
                )
            ends = np.sort(
                np.broadcast_arrays(*(np.multiply(each.nominal, x) for x in each.arguments)), 0
            )
            if (ends[0] == ends[1]).all():
                raise InputError(f"{each} leaves {name} no room. To fix it, give --env-arg.")
            self.shapes[name] = ends.shape[1:]
            self.names += indexed(name, ends.shape[1:])
            is_log = each.kind != "uniform" and (ends > 0).all()
            rows += [(low, high, is_log) for low, high in ends.reshape(2, -1).T]
        self.low, self.high, is_logs = np.array(rows).T
        self.is_log = is_logs > 0

    def values(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            geometric = self.low * (self.high / self.low) ** z
        values = np.where(self.is_log, geometric, self.low + z * (self.high - self.low))
        return values.clip(self.low, self.high)

    def split(self, values: np.ndarray) -> dict[str, Any]:
        """A number or an array for each key."""
        parts = np.split(values, np.cumsum([np.prod(x, dtype=int) for x in self.shapes.values()]))
        pairs = zip(self.shapes.items(), parts, strict=False)
        return {name: x.reshape(shape) if shape else x.item() for (name, shape), x in pairs}


class Start(NamedTuple):
    """How one number of the state is guessed from a stretch's first readings, and then fitted."""

    state: State
    size: float  # a change by this much moves some reading by its whole spread
    column: int | None = None  # of the readings, which shows it
    slope: float = 1.0
    offset: float = 0.0

    def guess(self, stretch: Stretch) -> float:
        own = (
            stretch.readings[:_EARLY_STEPS, self.column] if self.column is not None else np.zeros(0)
        )
        own = own[np.isfinite(own)]
        return float(self.slope * own[0] + self.offset if len(own) else self.state.usual)


class Model(NamedTuple):
    pool: Pool
    task: Task  # with whatever is not fitted
    keys: Keys
    starts: list[Start]
    columns: list[int]  # of the observation, that the log has
    spread: np.ndarray  # the standard deviation of each in the log
    bounds: np.ndarray  # [2, actions]
    can_lag: np.ndarray  # [actions]
    rebuilds: bool  # as in `Job`
    known: dict[str, Any]  # the lag, the delay or the bias, where the user has given it


class Probe:
    """Short episodes that show which columns the actions move, and what the state is."""

    def __init__(self, family: Family, pool: Pool, keys: Keys, task: Task) -> None:
        self._family, self._pool, self._keys = family, pool, keys
        steps, rng = (
            min(_PROBE_STEPS, family.known_horizon or _PROBE_STEPS),
            np.random.default_rng(0),
        )
        scripts = [Script(family, Trial(0, seed, hold=5)) for seed in (0, 1)]
        flags = np.ones(family.spaces[0].size)  # which allow every action
        self._actions = [np.array([x.legal(flags).ravel() for _ in range(steps)]) for x in scripts]
        for z in (np.full(len(keys.names), 0.5), *rng.random((_PROBE_TASKS, len(keys.names)))):
            self._task = {**task, **keys.split(keys.values(z))}
            played = pool.own.play(Job(self._task, [Episode({}, x) for x in self._actions]))
            self._seen, other = played.observations
            if np.isfinite(self._seen[1] + other[1]).all():
                break
        else:
            raise RunError(f"{family.name} failed {played.error or 'at once: it gave NaN'}")
        self._rebuilds, began = False, time.process_time()
        if not self._repeats():
            self._rebuilds = family.has_instances
            (self._seen, other), began = self._play([{}, {}], self._actions), time.process_time()
            if not self._repeats():
                raise InputError(
                    f"{family.name} gave different episodes for the same seed and actions, so it "
                    "cannot be fitted. Call super().reset(seed=seed), and draw from self.np_random."
                )
        self.step_seconds = (time.process_time() - began) / steps
        is_driven = (np.abs(self._seen - other) > 0).any(axis=0)
        self.driven_sensors = [x for x in measured_columns(family.spaces[0]) if is_driven[x]]
        if not self.driven_sensors:
            raise InputError(f"No action moved a real-valued observation of {family.name}.")

    def model(
        self, recipe: Recipe, names: Names, logged: Sequence[str], stretches: Sequence[Stretch]
    ) -> Model:
        columns = [names.observation.index(name) for name in logged]
        spread = np.nanstd(np.concatenate([x.readings for x in stretches]), axis=0)
        if not (spread > 0).all():
            name = logged[int(np.argmin(spread > 0))]
            raise InputError(
                f"{name} never changes in the log, so there is nothing to fit. Log the plant while "
                f"its actions change, or leave it out with --column {name}={NONE}."
            )
        known = {
            x: getattr(recipe, x) for x in (LAG, DELAY, BIAS) if getattr(recipe, x) is not None
        }
        if names.biases:
            known[BIAS] = np.array(names.biases)[columns]
        *bounds, is_whole = action_bounds(self._family.spaces[1])
        starts = list(self._starts(logged, columns, spread))
        given_parts = self._pool, self._task, self._keys, starts, columns, spread
        return Model(*given_parts, np.array(bounds, float), ~is_whole, self._rebuilds, known)

    def _play(self, starts: list[Any], actions: list[np.ndarray]) -> list[np.ndarray]:
        job = Job(self._task, list(map(Episode, starts, actions)), 0, self._rebuilds)
        return self._pool.own.play(job).observations

    def _repeats(self) -> bool:
        return np.array_equal(self._play([{}], self._actions[:1])[0], self._seen, equal_nan=True)

    def _starts(
        self, logged: Sequence[str], columns: list[int], spread: np.ndarray
    ) -> Iterator[Start]:
        """Without those numbers that the next step overwrites, or that no reading shows."""
        courses = self._pool.own.states(self._task, self._actions)
        usual = {state: state.usual for state in courses}
        nudges = {state: _NUDGE * max(abs(x), 1) for state, x in usual.items()}
        nudged = [usual, *(usual | {state: usual[state] + x} for state, x in nudges.items())]
        base, *others = (
            x[1:, columns] for x in self._play(nudged, self._actions[:1] * len(nudged))
        )
        for (state, course), seen in zip(courses.items(), others, strict=True):
            effect = np.nan_to_num(np.abs(seen - base) / spread).max(axis=1)
            if len(early := effect[effect > 0][:_EARLY_STEPS]):
                size = nudges[state] / early.max()
                if state.entry is None and state.name in logged:
                    yield Start(state, size, logged.index(state.name))
                else:
                    yield Start(state, size, *_line_through(course, self._seen[1:, columns]))


def _line_through(course: np.ndarray, readings: np.ndarray) -> tuple[Any, ...]:
    """The reading that follows a state in a straight line, and that line. Or nothing."""
    course = course[: 2 * _EARLY_STEPS]
    with np.errstate(all="ignore"):
        fits = [np.corrcoef(x[: len(course)], course)[0, 1] for x in readings.T if len(course) > 3]
    if not (fits and np.nan_to_num(np.abs(fits)).max() > _STRAIGHT):
        return ()
    best = int(np.nanargmax(np.abs(fits)))
    return best, *np.polyfit(readings[: len(course), best], course, 1)

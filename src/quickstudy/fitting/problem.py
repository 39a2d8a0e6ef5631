"""The least-squares problem: a simulator's errors on stretches of a log, and their Jacobian."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, signal, sparse

from quickstudy.core import activity
from quickstudy.core.logs import Stretch
from quickstudy.fitting.model import Model
from quickstudy.fitting.replay import Episode, Job
from quickstudy.plants.transforms.imperfections import BIAS, DELAY, LAG
from quickstudy.plants.transforms.rules import lagged

STEP = 3e-4  # of a finite difference. Single precision and a solver's tolerance rule out less.
EXACT = 1e-3  # an error below this share of a column's spread counts as none

_LARGEST_ERROR = 100  # spreads. A simulation that has failed is charged this.
_ROBUST = 3.0  # beyond so many typical errors, the loss grows linearly
_START_WEIGHT = 0.3  # a weak pull towards the guess, for a start that the log does not show
_MOST_DENSE = 2e7  # entries of a Jacobian
_LONGEST_FLAW = 100  # steps


class Point(NamedTuple):
    """`shared` is the keys, the lag, the delay and the biases, in spreads of their columns.

    `local` has a row for each stretch: how far its start is from the guess, in each state's `size`,
    and how far the actions before it were from its first, as a share of their range.
    """

    shared: np.ndarray
    local: np.ndarray


class _Stop(Exception):
    pass


class Problem:
    def __init__(self, model: Model, stretches: Sequence[Stretch], deadline: float) -> None:
        self.model, self.stretches, self.deadline = model, list(stretches), deadline
        count = len(model.keys.names)
        self.places = {LAG: [count], DELAY: [count + 1]}
        self.places[BIAS] = list(range(count + 2, count + 2 + len(model.columns)))
        self.readings = np.concatenate([x.readings for x in stretches])
        if any(x.state.entry is not None for x in model.starts) or not model.starts:
            # Such a simulator shows its own start in its first observation, and not the log's.
            self.readings[np.concatenate([x.at for x in stretches]) < 0.5] = np.nan
        self.is_read = np.isfinite(self.readings)
        self.owner = np.repeat(np.arange(len(stretches)), [len(x.at) for x in stretches])
        self.error = ""  # of the last simulation that failed
        self._guesses = np.array([[x.guess(each) for x in model.starts] for each in stretches])
        self._played: dict[bytes, np.ndarray] = {}

    @property
    def steps(self) -> int:
        return sum(len(x.actions) for x in self.stretches)

    def on(self, stretches: Sequence[Stretch]) -> "Problem":
        return Problem(self.model, stretches, self.deadline)

    def point(self, shared: np.ndarray) -> Point:
        """With the starts that are guessed. `shared` may be the keys alone."""
        model = self.model
        if len(shared) == len(model.keys.names):
            bias = model.known.get(BIAS, 0) / model.spread
            shared = np.r_[shared, model.known.get(LAG, 0), model.known.get(DELAY, 0), bias]
        return Point(
            shared, np.zeros((len(self.stretches), len(model.starts) + len(model.can_lag)))
        )

    def simulated(self, points: Sequence[Point], seed: int = 0) -> list[np.ndarray]:
        """What the sensors would have read at the log's own times: [rows, columns] for each."""
        bias = self.places[BIAS]
        names = [np.r_[seed, x.shared[: bias[0]], x.local.ravel()].tobytes() for x in points]
        new = {name: x for name, x in zip(names, points, strict=True) if name not in self._played}
        activity.advance(self.steps * len(new))
        played = self.model.pool.play([self._job(point, seed) for point in new.values()])
        found = self._played | dict(zip(new, map(self._sampled, played), strict=True))
        self._played = {name: found[name] for name in (*list(self._played)[-1:], names[0])}
        spread = self.model.spread
        return [
            found[name] + x.shared[bias] * spread for name, x in zip(names, points, strict=True)
        ]

    def errors(self, points: Sequence[Point]) -> list[np.ndarray]:
        """In each column's units, and 0 where the log has no reading."""
        most = _LARGEST_ERROR * self.model.spread
        errors = (np.where(np.isfinite(x), x - self.readings, most) for x in self.simulated(points))
        return [np.where(self.is_read, x.clip(-most, most), 0) for x in errors]

    def rmse(self, point: Point) -> np.ndarray:
        (errors,) = self.errors([point])
        return np.sqrt((errors**2).sum(axis=0) / np.maximum(self.is_read.sum(axis=0), 1))

    def typical_error(self, point: Point) -> np.ndarray:
        """The root mean square, in which no outlier counts for more than the loss lets it."""
        (errors,), found = self.errors([point]), []
        for column, is_read in zip(errors.T, self.is_read.T, strict=True):
            own = np.abs(column[is_read]) if is_read.any() else np.zeros(1)
            found.append(np.sqrt(np.mean(np.minimum(own, _ROBUST * np.percentile(own, 90)) ** 2)))
        return np.hypot(found, EXACT * self.model.spread)

    def misfit(self, point: Point) -> float:
        """The geometric mean of the columns' typical errors, in spreads."""
        return float(np.exp(np.log(self.typical_error(point) / self.model.spread).mean()))

    def free(self, point: Point, flaws: Collection[str]) -> tuple[list[int], list[int]]:
        """The entries of `shared` and the columns of `local` that a fit moves."""
        shared = [*range(len(self.model.keys.names)), *(x for y in flaws for x in self.places[y])]
        remembers = {LAG, DELAY} & {*flaws} or point.shared[
            self.places[LAG] + self.places[DELAY]
        ].any()
        return shared, list(range(point.local.shape[1] if remembers else len(self.model.starts)))

    def jacobian(
        self, point: Point, flaws: Collection[str], sigma: np.ndarray, central: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, columns, free], of `shared` and of `local`, in units of `sigma`.

        Stretches are independent, so one simulation moves the same entry in all of them.
        """
        (shared, local), highs = self.free(point, flaws), self._bounds()[1]
        pairs = []
        for entry in shared:
            value, ends = point.shared[entry], [point.shared.copy(), point.shared.copy()]
            step = STEP * (10 if central else 1) * max(abs(value), 1)
            ends[0][entry] = min(value + step, highs[entry])
            if central or ends[0][entry] < value + step:
                ends[1][entry] = max(value - step, self._bounds()[0][entry])
            width = ends[0][entry] - ends[1][entry]
            pairs.append((Point(ends[0], point.local), Point(ends[1], point.local), width))
        for entry in local:
            moved = point.local + STEP * (np.arange(point.local.shape[1]) == entry)
            pairs.append((Point(point.shared, moved), point, STEP))
        _, *seen = self.simulated([point, *(x for pair in pairs for x in pair[:2])])
        slopes = np.stack(
            [(a - b) / x[2] for a, b, x in zip(seen[::2], seen[1::2], pairs, strict=True)], -1
        )
        is_sound = np.abs(seen[1] - self.readings) < _LARGEST_ERROR * self.model.spread
        slopes = np.where(is_sound[..., None] & np.isfinite(slopes), slopes, 0) / sigma[:, None]
        return slopes[..., : len(shared)], slopes[..., len(shared) :]

    def without_starts(self, slopes: np.ndarray, local: np.ndarray) -> np.ndarray:
        """The part of [rows, columns, n] that no change of a stretch's start could make up for."""
        left, edges = slopes.copy(), np.searchsorted(self.owner, np.arange(len(self.stretches) + 1))
        for rows in map(slice, edges[:-1], edges[1:]) if local.shape[-1] else ():
            own, wanted = (x[rows].reshape(-1, x.shape[-1]) for x in (local, slopes))
            gram = own.T @ own + _START_WEIGHT**2 * np.eye(own.shape[1])
            left[rows] -= local[rows] @ np.linalg.lstsq(gram, own.T @ wanted)[0]
        return left

    def solved(
        self,
        point: Point,
        flaws: Collection[str],
        sigma: np.ndarray,
        rounds: int,
        gain: float,
        enough: float = 0.0,
    ) -> Point:
        """It stops after `rounds`, once a step cuts the loss by less than the share `gain`, or once
        the `misfit` is below `enough`."""
        shared, local = self.free(point, flaws)
        count, best = len(self.stretches) * len(local), (math.inf, point)

        def point_at(vector: np.ndarray) -> Point:
            found = Point(point.shared.copy(), point.local.copy())
            found.shared[shared] = vector[: len(shared)]
            found.local[:, local] = vector[len(shared) :].reshape(len(self.stretches), len(local))
            return found

        def residuals(vector: np.ndarray) -> np.ndarray:
            nonlocal best
            if time.monotonic() > self.deadline:
                raise _Stop
            errors = (self.errors([point_at(vector)])[0] / sigma).ravel()
            found = np.append(errors, _START_WEIGHT * vector[len(shared) :])
            if (loss := np.sqrt(1 + (found / _ROBUST) ** 2).sum()) < best[0]:
                best = loss, point_at(vector)
                if enough and self.misfit(best[1]) < enough:
                    raise _Stop
            return found

        def jacobian(vector: np.ndarray) -> Any:
            of_shared, of_local = self.jacobian(point_at(vector), flaws, sigma)
            rows = of_shared.shape[0] * of_shared.shape[1]
            places = len(local) * self.owner[:, None, None] + np.arange(len(local))
            blocks = sparse.csr_array(
                (
                    of_local.ravel(),
                    np.broadcast_to(places, of_local.shape).ravel(),
                    np.arange(rows + 1) * len(local),
                ),
                shape=(rows, count),
            )
            pull = _START_WEIGHT * sparse.eye_array(count, len(vector), k=len(shared))
            whole = sparse.vstack(
                [sparse.hstack([of_shared.reshape(rows, -1), blocks]), pull], "csr"
            )
            return whole.toarray() if is_dense else whole

        start = np.append(point.shared[shared], point.local[:, local])
        bounds = [
            np.append(x[shared], np.full(count, side * np.inf))
            for x, side in zip(self._bounds(), (-1, 1), strict=True)
        ]
        is_dense = count < 60 and self.readings.size * len(start) < _MOST_DENSE
        with suppress(_Stop):
            optimize.least_squares(
                residuals,
                start.clip(*bounds),
                jacobian,
                bounds,
                loss="soft_l1",
                f_scale=_ROBUST,
                ftol=gain,
                xtol=1e-6,
                max_nfev=rounds,
                x_scale=1.0 if is_dense else "jac",
                tr_options={} if is_dense else {"atol": 1e-10, "btol": 1e-10},
            )
        return best[1]

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        keys, biases = len(self.model.keys.names), np.full(len(self.model.columns), np.inf)
        longest = min(_LONGEST_FLAW, max(len(x.actions) for x in self.stretches) / 2)
        return np.r_[np.zeros(keys + 2), -biases], np.r_[np.ones(keys), longest, longest, biases]

    def _job(self, point: Point, seed: int) -> Job:
        model, (lag, delay) = self.model, point.shared[self.places[LAG] + self.places[DELAY]]
        states, sizes = [x.state for x in model.starts], [x.size for x in model.starts]
        width, episodes = np.nan_to_num(np.ptp(model.bounds, axis=0), posinf=1), []
        for stretch, guess, own in zip(self.stretches, self._guesses, point.local, strict=True):
            start = dict(zip(states, (guess + own[: len(states)] * sizes).tolist(), strict=True))
            before = stretch.actions[0] + own[len(states) :] * width * model.can_lag
            actions = _arriving(stretch.actions, before, delay, lag, model.can_lag)
            episodes.append(Episode(start, actions.clip(*model.bounds)))
        values = model.keys.values(point.shared[: len(model.keys.names)])
        return Job({**model.task, **model.keys.split(values)}, episodes, seed, model.rebuilds)

    def _sampled(self, played: Any) -> np.ndarray:
        self.error, found = played.error or self.error, []
        for stretch, rows in zip(self.stretches, played.observations, strict=True):
            rows = rows[:, self.model.columns]
            rows[0] = np.where(np.isfinite(rows[0]), rows[0], rows[1])
            found.append([np.interp(stretch.at, np.arange(len(rows)), x) for x in rows.T])
        return np.hstack(found).T


def _arriving(
    actions: np.ndarray, before: np.ndarray, delay: float, lag: float, can_lag: np.ndarray
) -> np.ndarray:
    """What reaches the plant under --action-delay and --action-lag. A delay may be a fraction."""
    if delay:
        steps, sent = np.arange(-1, len(actions)), np.vstack([before, actions])
        late = (steps[1:] - (delay if is_real else round(delay)) for is_real in can_lag)
        actions = np.array([np.interp(x, steps, y) for x, y in zip(late, sent.T, strict=True)]).T
    if not lag:
        return actions
    decay = lagged(1.0, 0.0, lag, np)[1]
    states, _ = signal.lfilter([0, 1 - decay], [1, -decay], actions, axis=0, zi=before[None])
    return lagged(states, actions, lag * can_lag, np)[0]

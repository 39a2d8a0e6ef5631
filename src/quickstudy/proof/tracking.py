"""How well a column follows its set-point: offset, ripple, overshoot and settling.

A stretch is a run of steps with one set-point. The plant is taken to be at rest in its last third.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quickstudy.core.episodes import action_changes, rows_of_episode
from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.core.specifications import Specifications, Tracked
from quickstudy.core.types import TRUE_OBSERVATION, Rollout

_SHORTEST_STRETCH = 9
_SETTLED_STEP, _SETTLED_SPAN = 0.05, 0.02  # the band, as a share of the first error or of the span
_NEAR_LIMIT = 0.02  # in a policy's units


@dataclass(frozen=True)
class Figure:
    """Over the stretches."""

    mean: float
    worst: float


@dataclass(frozen=True)
class Tracking:
    """Of one column, in its own units."""

    offset: Figure  # the size of the mean error at rest
    ripple: Figure  # the standard deviation about it
    overshoot: Figure
    settling_steps: Figure
    rest_move: float  # of the actions in a step at rest, as a share of their range
    span: float  # of the set-points, or for a fixed one of the column


class _Stretch(NamedTuple):
    error: np.ndarray
    moves: np.ndarray
    is_stuck: bool  # at rest every action is mostly at a limit, so the set-point is out of reach

    def rest(self, values: np.ndarray) -> np.ndarray:
        return values[-(len(values) // 3) :]


class Tracker:
    """Collects first episodes."""

    def __init__(self, specifications: Specifications, space: ActionSpace) -> None:
        self._space, self._envelope = space, specifications.envelope
        self._stretches: dict[Tracked, list[_Stretch]] = {x: [] for x in specifications.tracked}
        self._extremes: dict[Tracked, list[np.ndarray]] = {x: [] for x in specifications.tracked}

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        if stage or not self._stretches:
            return
        rows, moves = rows_of_episode(rollout, episode), action_changes(self._space, rollout.action)
        is_stuck = np.zeros(rows.shape, bool)
        if isinstance(self._space, Box):
            low, high = map(np.array, (self._envelope or self._space.policy_bounds)[:2])
            is_stuck = (np.minimum(rollout.action - low, high - rollout.action) < _NEAR_LIMIT).all(
                -1
            )
        for tracked, stretches in self._stretches.items():
            wanted, measured = wanted_and_measured(tracked, rollout)
            self._extremes[tracked].append(span_ends(tracked, rollout, rows))
            for slot in np.ndindex(rows.shape[:2]):
                own = (x[slot][rows[slot]] for x in (wanted, measured - wanted, moves, is_stuck))
                stretches += _stretches(*own)

    def tracking(self) -> dict[str, Tracking] | None:
        """A column whose set-point never holds still is left out."""
        found = {
            tracked.name: _figures(stretches, float(np.ptp(self._extremes[tracked])))
            for tracked, stretches in self._stretches.items()
            if stretches
        }
        return found or None


def wanted_and_measured(tracked: Tracked, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
    """The set-point that each action was chosen for, and the value that it led to."""
    after = np.asarray(rollout.info.get(TRUE_OBSERVATION, rollout.final_obs))
    before = np.where(rollout.first[..., None], after, np.roll(after, 1, axis=-2))
    measured = after[..., tracked.column].astype(float)
    return np.broadcast_to(tracked.wanted(before), measured.shape), measured


def span_ends(tracked: Tracked, rollout: Rollout, rows: np.ndarray) -> np.ndarray:
    wanted, measured = (x[rows] for x in wanted_and_measured(tracked, rollout))
    values = wanted if np.ptp(wanted) else np.append(measured, wanted)
    return np.array([values.min(), values.max()])


def _stretches(wanted: np.ndarray, *others: np.ndarray) -> Iterator[_Stretch]:
    jumps = np.flatnonzero(np.diff(wanted)) + 1
    for error, moves, is_stuck in zip(*(np.split(x, jumps) for x in others), strict=True):
        if len(error) >= _SHORTEST_STRETCH:
            yield _Stretch(error, moves, is_stuck[-(len(error) // 3) :].mean() > 0.9)


def _figures(stretches: Sequence[_Stretch], span: float) -> Tracking:
    reached, rows = [x for x in stretches if not x.is_stuck] or stretches, []
    for each in reached:
        error, rest = each.error, each.rest(each.error)
        band = max(_SETTLED_STEP * abs(error[0]), _SETTLED_SPAN * span)
        settling = np.flatnonzero(np.append(True, np.abs(error) > band))[-1]
        overshoot = max((-np.sign(error[0]) * error).max(), 0)
        rows.append((abs(rest.mean()), rest.std(), overshoot, settling))
    offset, ripple, overshoot, settling = (
        Figure(x.mean().item(), x.max().item()) for x in np.array(rows).T
    )
    move = np.mean([x.rest(x.moves).mean() for x in reached])
    return Tracking(offset, ripple, overshoot, settling, float(move), span)

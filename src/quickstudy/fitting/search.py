"""Find the keys that explain a log, and whether a lag, a delay or a bias is missing."""

import math
import time
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.logs import Stretch
from quickstudy.fitting.problem import EXACT, Point, Problem
from quickstudy.fitting.uncertainty import independent_samples
from quickstudy.plants.transforms.imperfections import BIAS, DELAY, LAG

_CANDIDATES, _FEWEST_STARTS, _MOST_STARTS = 16, 3, 8  # the candidates are for each doubling of keys
_SEARCHED_STEPS, _SEARCHED_SHARE = 2000, 0.15  # of a long log, before the fit to all of it
_ROUGH_ERROR = 0.1  # spreads: the robust loss's scale while the errors are still unknown
_AGREE = 1.05  # two starts whose errors are within this factor have found one minimum
_GROWTH, _SHORTEST = 6, 8  # an error that grows so much while the time doubles is unstable
_DELAYS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48)
# A flaw is named if it cuts the error by this share, and if chance would do so once in a thousand.
_LEAST_CUT, _CHI_SQUARE = 0.015, 11.0


class Found(NamedTuple):
    problem: Problem  # of the whole log
    plain: Point  # with the simulator as it is
    missing: tuple[str, ...]
    mended: Point  # with what is missing
    length: int | None  # of the short stretches, if the plant is unstable


def search(whole: Problem, seed: int) -> Found:
    count = len(whole.model.keys.names)
    candidates = _latin_hypercube(_CANDIDATES * math.ceil(math.log2(count + 1)), count, seed)
    with activity.doing("searching"):
        length = _stable_length(whole, candidates[: _FEWEST_STARTS + 2])
        piece = _telling_part(whole.on(_cut(whole.stretches, length)))
        point = _from_several_starts(piece, candidates)
        # Keys that are far off may be stable where the plant is not, or the other way round.
        if (own := _stable_length(whole, [point.shared[:count]])) != length:
            piece = _telling_part(whole.on(_cut(whole.stretches, own)))
            is_new = length is None
            point = _from_several_starts(piece, candidates) if is_new else piece.point(point.shared)
        point = polished(piece, point, ())
    with activity.doing("trying a lag, a delay and a bias"):
        missing, mended = _missing(piece, point)
    stretches = _cut(whole.stretches, own)
    if sum(len(x.actions) for x in stretches) > piece.steps:
        with activity.doing("fitting the whole log"):
            piece = whole.on(stretches)
            point = polished(piece, piece.point(point.shared), ())
            start = piece.point(mended.shared)
            mended = polished(piece, start, {*missing} - {DELAY}) if missing else point
    return Found(piece, point, missing, mended, own)


def polished(problem: Problem, point: Point, flaws: Collection[str], rounds: int = 25) -> Point:
    """Each column is weighted by its own error, so it is fitted again if that has changed."""
    for _ in range(3):
        sigma = problem.typical_error(point)
        point = problem.solved(
            point, flaws, sigma, rounds, 0.3 / independent_samples(problem, point)
        )
        if (problem.typical_error(point) > 0.7 * sigma).all():
            break
    return point


def _latin_hypercube(size: int, count: int, seed: int) -> np.ndarray:
    """The middle of the bounds comes first."""
    rng = np.random.default_rng(seed)
    levels = rng.permuted(np.tile(np.arange(size - 1.0), (count, 1)), axis=1).T
    return np.vstack([np.full(count, 0.5), (levels + rng.random(levels.shape)) / (size - 1)])


def _from_several_starts(problem: Problem, candidates: np.ndarray) -> Point:
    """From the best candidates, until two of them end at the same least error."""
    sigma, points = _ROUGH_ERROR * problem.model.spread, list(map(problem.point, candidates))
    losses = [np.abs(errors / sigma).sum() for errors in problem.errors(points)]
    ends: list[tuple[float, Point]] = []
    for number in np.argsort(losses)[:_MOST_STARTS]:
        enough = _AGREE * ends[0][0] if ends[1:] else 0
        end = problem.solved(points[number], (), sigma, rounds=15, gain=0.02, enough=enough)
        ends = sorted([*ends, (problem.misfit(end), end)], key=lambda pair: pair[0])
        if len(ends) >= _FEWEST_STARTS and ends[1][0] < _AGREE * ends[0][0] + 2 * EXACT:
            break
    return ends[0][1]


def _stable_length(whole: Problem, candidates: Sequence[np.ndarray] | np.ndarray) -> int | None:
    """For how many steps a simulation stays near one from a nearby start. None is for ever."""
    if not whole.model.starts:
        return None
    longest = max(whole.stretches, key=lambda each: len(each.actions))
    problem, lengths = whole.on([longest.part(0, _SEARCHED_STEPS)]), []
    points = list(map(problem.point, candidates))
    nudge = EXACT * (np.arange(points[0].local.shape[1]) < len(whole.model.starts))
    seen = problem.simulated([*points, *(Point(x.shared, x.local + nudge) for x in points)])
    for usual, other in zip(seen, seen[len(points) :], strict=False):
        gap = np.nan_to_num(np.abs(usual - other) / whole.model.spread, nan=np.inf).max(axis=1)
        gap = np.maximum.accumulate(np.maximum(gap, EXACT))
        grows = gap > _GROWTH * gap[np.arange(len(gap)) // 2]
        lengths.append(0.8 * problem.stretches[0].at[grows.argmax()] if grows.any() else math.inf)
    length = sorted(lengths)[len(lengths) // 2]
    return None if length == math.inf else max(int(length), _SHORTEST)


def _cut(stretches: Sequence[Stretch], length: int | None) -> list[Stretch]:
    """Into parts of about this length, each of which begins at a reading."""
    parts = []
    for each in stretches:
        count = max(round(len(each.actions) / (length or math.inf)), 1)
        rows = np.searchsorted(each.at, np.linspace(0, each.at[-1], count + 1)[:-1])
        edges = np.unique([0, *each.at[rows].astype(int), len(each.actions)]).tolist()
        parts += [each.part(first, last) for first, last in pairwise(edges)]
    return [each for each in parts if len(each.at) > 1]


def _telling_part(problem: Problem) -> Problem:
    """Of a long log, the parts in which the readings move most."""
    most = int(max(_SEARCHED_STEPS, _SEARCHED_SHARE * problem.steps))
    if problem.steps <= 1.5 * most:
        return problem
    if not problem.model.starts:  # the simulator can only start where it does
        return problem.on([problem.stretches[0].part(0, most)])

    def movement(stretch: Stretch) -> float:
        return float(
            (np.ma.masked_invalid(stretch.readings).std(axis=0) / problem.model.spread).sum() or 0
        )

    parts = sorted(_cut(problem.stretches, most), key=movement, reverse=True)
    enough = np.searchsorted(np.cumsum([len(x.actions) for x in parts]), 0.6 * most) + 1
    return problem.on(sorted(parts[:enough], key=lambda each: each.start))


def _missing(problem: Problem, plain: Point) -> tuple[tuple[str, ...], Point]:
    """Fit all three flaws at once, and then drop each that the others can do without."""
    model, places = problem.model, problem.places
    possible = [x for x in (LAG, DELAY, BIAS) if x not in model.known]
    flaws = tuple(x for x in possible if x != LAG or model.can_lag.any())
    if not flaws or time.monotonic() > problem.deadline or problem.misfit(plain) < 2 * EXACT:
        return (), plain

    def fitted(start: Point, wanted: tuple[str, ...], late: float) -> tuple[tuple[str, ...], Point]:
        """`late` is the steps of lag and delay together. A delay ends as a whole number."""
        shared, lags = start.shared.copy(), [x for x in (LAG, DELAY) if x in wanted]
        for flaw in (x for x in possible if x not in wanted):
            shared[places[flaw]] = 0
        if len(lags) == 1:
            shared[places[lags[0]]] = max(late, 0.3)
        point = Point(shared, start.local)
        if DELAY in wanted:
            if model.can_lag.any():
                point = polished(problem, point, wanted, rounds=12)
            (delay,) = point.shared[places[DELAY]]
            point.shared[places[DELAY]] = whole = math.floor(
                delay + (0.25 if LAG in wanted else 0.5)
            )
            if LAG in wanted:
                point.shared[places[LAG]] += max(delay - whole, 0)
            wanted = tuple(x for x in wanted if x != DELAY or whole)
        return wanted, polished(problem, point, {*wanted} - {DELAY}, rounds=12) if wanted else plain

    def is_clear(without: Point, point: Point, extra: int) -> bool:
        ratio = problem.misfit(without) / problem.misfit(point)
        evidence = 2 * math.log(ratio) * independent_samples(problem, point)
        return ratio > 1 + _LEAST_CUT and evidence > _CHI_SQUARE + 2.5 * (extra - 1)

    late, start = _likeliest_delay(problem, plain), Point(plain.shared.copy(), plain.local)
    if LAG in flaws and DELAY in flaws:
        start.shared[places[LAG] + places[DELAY]] = 0.5, max(late - 0.5, 0.3)
    # Most logs lack nothing, and one rough fit shows that.
    start = problem.solved(start, flaws, problem.typical_error(plain), rounds=12, gain=_LEAST_CUT)
    if problem.misfit(start) * (1 + _LEAST_CUT / 2) > problem.misfit(plain):
        return (), plain
    flaws, point = fitted(start, flaws, late)
    while flaws and is_clear(plain, point, 1):
        late = sum(point.shared[places[x]].item() for x in flaws if x != BIAS)
        for group in ((LAG, DELAY), (BIAS,)):  # the first two can stand in for each other
            tried = [x for x in flaws if x in group]
            fewer = [(x, *fitted(point, tuple(y for y in flaws if y != x), late)) for x in tried]
            if needless := [x for x in fewer if not is_clear(x[2], point, len(places[x[0]]))]:
                break
        else:
            return flaws, point
        _, flaws, point = min(needless, key=lambda each: problem.misfit(each[2]))
    return (), plain


def _likeliest_delay(problem: Problem, plain: Point) -> float:
    """A gradient may not see far enough, so each is tried, with the keys' response linearized."""
    longest, sigma = max(len(x.actions) for x in problem.stretches), problem.typical_error(plain)
    delays = [0, *(x for x in _DELAYS if 4 * x < longest and DELAY not in problem.model.known)]
    moved = np.isin(np.arange(len(plain.shared)), problem.places[DELAY])
    points = [Point(plain.shared + x * moved, plain.local) for x in delays]
    errors = np.stack(problem.errors(points), axis=-1) / sigma[:, None]
    slopes, local = problem.jacobian(plain, (), sigma)
    errors, slopes = (
        problem.without_starts(x, local).reshape(-1, x.shape[-1]) for x in (errors, slopes)
    )
    left = errors - slopes @ np.linalg.lstsq(slopes, errors, rcond=1e-3)[0]
    return delays[int(np.argmin((left**2).sum(axis=0)))]

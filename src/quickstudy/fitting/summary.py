"""From what the search found to a log's figures, its curves, and the notes for the user."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import RunError, listed
from quickstudy.core.logs import Log
from quickstudy.core.types import Names
from quickstudy.fitting.model import Model
from quickstudy.fitting.page import Curves
from quickstudy.fitting.problem import EXACT, Point, Problem
from quickstudy.fitting.result import Flaw, Key, LogFit
from quickstudy.fitting.search import Found
from quickstudy.fitting.uncertainty import Intervals, intervals, resolution, sensor_noise
from quickstudy.plants.transforms.imperfections import BIAS, DELAY

_NOISES, _SPREADS = (
    3,
    0.01,
)  # an error is explained within so many noises, or this share of a spread
_AT_BOUND = 0.005


class Summary(NamedTuple):
    log: LogFit
    flaws: dict[str, Any]  # the interval of each that is missing; of a bias, one for each column
    is_random: bool  # the simulator is


def summary_of(env: str, log: Log, found: Found, columns: Sequence[str]) -> Summary:
    problem, plain, missing, mended, _ = found
    spread, (simulated,) = problem.model.spread, problem.simulated([plain])
    if not np.isfinite(simulated[problem.is_read]).all():
        raise RunError(
            f"{env} cannot play {log.name} to its end, even with the best keys that were found. It "
            f"failed {problem.error or 'with NaN'}. Check the bounds, the actions' units, and "
            "that it can run past its step limit."
        )
    own_noise = np.nanstd(simulated - problem.simulated([plain], seed=1)[0], axis=0) / np.sqrt(2)
    # The plant's own movement shows in the readings, and the model's errors in the residuals.
    residuals = problem.simulated([mended])[0] - problem.readings
    of_plant = np.array([sensor_noise(x) for x in problem.readings.T])
    floor = np.minimum(np.hypot(of_plant, own_noise), [sensor_noise(x) for x in residuals.T])
    floor = np.maximum(floor, [resolution(x) for x in problem.readings.T])
    noise = np.sqrt(np.maximum(floor**2 - own_noise**2, 0)) * (floor > EXACT * spread)
    rmse = problem.rmse(plain)

    def by_column(values: np.ndarray) -> dict[str, float]:
        return dict(zip(columns, values.tolist(), strict=True))

    flaws, spans, with_missing = {}, dict[str, Any](), {}
    if missing:
        ends = intervals(problem, mended, {*missing} - {DELAY})
        with_missing, after = _keys(problem, mended, ends), by_column(problem.rmse(mended))
        for name in missing:
            value, low, high = (x[problem.places[name]] for x in (mended.shared, *ends[:2]))
            spans[name] = low[0].item(), high[0].item()
            if name == BIAS:
                value = value * spread
                spans[name] = dict(
                    zip(columns, (np.c_[low, high] * spread[:, None]).tolist(), strict=True)
                )
            number = round(value[0]) if name == DELAY else value[0].item()
            flaws[name] = Flaw(value.tolist() if value[1:].size else number, after)
    used = sum(int(np.isfinite(x.readings).any(axis=1).sum()) for x in problem.stretches)
    fit = LogFit(
        file=log.name,
        rows=log.rows,
        skipped_rows=log.rows - used,
        keys=keys_at(problem, plain),
        rmse=by_column(rmse),
        noise=by_column(noise),
        explains=bool((rmse <= np.maximum(_NOISES * floor, _SPREADS * spread)).all()),
        missing=flaws,
        keys_with_missing=with_missing,
    )
    return Summary(fit, spans, bool(own_noise.any()))


def keys_at(problem: Problem, point: Point, flaws: Collection[str] = ()) -> dict[str, Key]:
    return _keys(problem, point, intervals(problem, point, flaws))


def _keys(problem: Problem, point: Point, ends: Intervals) -> dict[str, Key]:
    keys = problem.model.keys
    z, low, high, is_told = (x[: len(keys.names)] for x in (point.shared, *ends))
    fields = (*map(keys.values, (z, low, high)), is_told, np.minimum(z, 1 - z) < _AT_BOUND)
    return {name: Key(*(x[n].item() for x in fields)) for n, name in enumerate(keys.names)}


def curves_of(found: Found, names: Names, step: float | None) -> Curves:
    """`step` is None for a log with no times."""
    problem = found.problem
    steps = np.concatenate([x.start + x.at for x in problem.stretches])
    actions = np.concatenate(
        [
            x.actions[np.minimum(x.at.round().astype(int), len(x.actions) - 1)]
            for x in problem.stretches
        ]
    )
    intervals = np.diff(steps, prepend=steps[0])
    is_first = (np.diff(problem.owner, prepend=0) > 0) & (intervals > 3 * np.median(intervals))
    plain, mended = problem.simulated([found.plain, found.mended])
    return Curves(
        steps * (step or 1),
        "s" if step else "steps",
        is_first,
        dict(zip(names.action, actions.T, strict=True)),
        problem.readings,
        plain,
        mended if found.missing else None,
    )


def log_notes(log: Log, found: Found, names: Names, is_late: bool) -> Iterator[str]:
    if is_late:
        yield f"The time ran out on {log.name}, so its fit may be unfinished. Give more --minutes."
    if found.length is not None:
        yield (
            f"The plant is unstable, so {log.name} is fitted and scored in stretches of about "
            f"{found.length} steps, each from its own start."
        )
    elif (gaps := len(found.problem.stretches) - 1) > 0:
        yield f"{log.name} has {gaps} gap{'s' * (gaps > 1)}. The simulator starts anew after each."
    for name, unit in names.units:
        if log.units.get(name) and _bare(log.units[name]) != _bare(unit):
            theirs = f"{log.name} has {name} in {log.units[name]}"
            yield f"{theirs}, and the simulator in {unit}. Nothing is converted."


def model_notes(env: str, model: Model, keys: dict[str, Key], is_random: bool) -> Iterator[str]:
    if states := list(dict.fromkeys(x.state.name for x in model.starts)):
        yield f"The starting state is fitted too: {listed(states, 'and')}."
    else:
        yield (
            f"The starting state is not fitted, as {env} has none that can be set. It starts where "
            "its reset does, so the log should begin there."
        )
    if is_random:
        yield f"{env} draws random numbers, which the log does not share. They add to the error."
    if unseen := [name for name, key in keys.items() if not key.identifiable]:
        yield (
            f"The log cannot tell {listed(unseen, 'and')}, so the ranges keep the bounds. Fix one "
            "that you know with --env-arg, or log larger changes of the actions."
        )
    if held := [name for name, key in keys.items() if key.at_bound and key.identifiable]:
        yield f"The fit stopped at a bound of {listed(held, 'and')}. The plant may lie beyond it."


def _bare(unit: str) -> str:
    return unit.lower().replace("°", "").replace("deg", "").replace("percent", "%").strip()

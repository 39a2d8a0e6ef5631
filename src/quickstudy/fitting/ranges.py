"""From the fits of some logs to the flags of a study that covers them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quickstudy.fitting.model import Keys
from quickstudy.fitting.result import MARGIN, Key, LogFit
from quickstudy.plants.distributions import Distribution, plain
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.transforms.imperfections import BIAS, DELAY, LAG, NOISE

Span = tuple[Any, Any]


def study_ranges(
    recipe: Recipe,
    keys: Keys,
    joint: dict[str, Key],
    logs: Sequence[LogFit],
    flaws: Sequence[dict[str, Any]],
    sensors: Sequence[str],
) -> dict[str, Any]:
    """`flaws` has each log's interval for what it lacks. `sensors` are the real-valued columns."""
    fits = [joint, *(log.keys for log in logs), *(log.keys_with_missing for log in logs)]
    ends = []
    for name in keys.names:
        own = [fit[name] for fit in fits if fit and fit[name].identifiable]
        own += [] if own and joint[name].identifiable else [joint[name]]
        ends.append(_widened([(x.low, x.high) for x in own]))
    lows, highs = (keys.split(np.clip(x, keys.low, keys.high)) for x in zip(*ends, strict=True))
    is_log = keys.split(keys.is_log)
    found: dict[str, Any] = {}
    if recipe.env_args:
        found["env_arg"] = [f"{key}={plain(value)!r}" for key, value in recipe.env_args.items()]
    noise = [max(log.noise.get(name, 0) for log in logs) for name in sensors]
    found |= {NOISE: [float(f"{x:.2g}") for x in noise]} if any(noise) else {}
    found |= {
        name: np.array(x).tolist()
        for name, x in recipe.real_plant.items()
        if name in (LAG, DELAY, BIAS)
    }
    if any(DELAY in each for each in flaws):
        delays = sorted({int(each.get(DELAY, (0,))[0]) for each in flaws})
        found[DELAY] = str(Distribution("choice", tuple(delays))) if delays[1:] else delays[0]
    if any(LAG in each for each in flaws):
        low, high = _widened([each.get(LAG, (0, 0)) for each in flaws])
        found[LAG] = str(Distribution("uniform", (max(low, 0.0), high)))
    if any(BIAS in each for each in flaws):
        columns = [_widened([x.get(BIAS, {}).get(name, (0, 0)) for x in flaws]) for name in sensors]
        found[BIAS] = str(Distribution("uniform", tuple(map(list, zip(*columns, strict=True)))))
    found["vary"] = {
        name: str(
            Distribution(
                "loguniform" if np.all(is_log[name]) else "uniform", (lows[name], highs[name])
            )
        )
        for name in keys.shapes
    }
    return found


def _widened(spans: Sequence[Span]) -> tuple[float, float]:
    """Around all of them, with the margin, and rounded outwards to three digits."""
    low, high = min(x[0] for x in spans), max(x[1] for x in spans)
    return -_rounded_up(MARGIN * abs(low) - low) + 0.0, _rounded_up(high + MARGIN * abs(high))


def _rounded_up(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 2) if value else 1.0
    return float(f"{math.ceil(value / unit) * unit:.3g}")

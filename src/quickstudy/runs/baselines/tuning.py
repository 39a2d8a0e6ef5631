"""Tune a baseline's gains on training tasks, by CMA-ES (Hansen 2016)."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.episodes import slot_returns
from quickstudy.core.errors import Hang, RunError
from quickstudy.core.family import Family
from quickstudy.core.tasks import LATER, Task
from quickstudy.core.types import InfoShapes
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.info_fields import example_info
from quickstudy.runs.baselines.baseline import Baseline, BaselineActor
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key, task_streams
from quickstudy.sampling.sampler import Sampler, sampler_for

_POPULATION = 8
# Noisy ranks can make CMA-ES converge early on lucky gains. Learning-rate adaptation prevents that
# (Nomura et al. 2023), but is too slow with more gains than these.
_FEW_GAINS = 4
_DRAWS, _MOST_CORNERS = 192, 16
POOL_TASKS = _DRAWS + _MOST_CORNERS  # the pool's largest size
_FEWEST_TASKS, _MOST_TASKS = 3, 64  # for a candidate
_ROUGH_TASKS = 2

# Given the steps and the generations so far, whether to go on.
GoOn = Callable[[int, int], bool]


class Tuned(NamedTuple):
    baseline: Baseline
    arguments: dict[str, Any]
    steps: int
    is_settled: bool = True  # the search had all of `generations_for`

    def actor(self, family: Family) -> BaselineActor:
        fields = _info_fields(family) if self.baseline.takes_info else ()
        return BaselineActor(
            self.baseline, self.arguments, family.spec, family.recipe.hide_reward, fields
        )


@lru_cache(maxsize=4)
def _info_fields(family: Family) -> InfoShapes:
    return tuple((name, x.shape) for name, x in example_info(family).items())


def generations_for(baseline: Baseline) -> int:
    """With fewer generations, a lead over the baseline might only show poor tuning."""
    return 15 + 5 * len(baseline.tuned)


def tune(
    baseline: Baseline,
    family: Family,
    layout: Layout,
    budget: int | GoOn,
    played: dict[str, list[float]] | None = None,
) -> Tuned:
    """Tune for `generations_for` and at least `budget` steps, or for as long as `budget` says.

    A generation's candidates meet the same few tasks of a pool. Ranks on so few would favour gains
    that are unstable on a rare task. So at each third of the search its mean is played on the
    whole pool, and the tasks that cost most are drawn more often from then on. The best of those
    finalists wins.

    `played` caches every result, so a repeated search skips to where it was.
    """
    if not (size := len(baseline.tuned)):
        return candidate(baseline, np.zeros(0))
    from cmaes import CMA  # slow to import

    needed = generations_for(baseline)
    go_on = budget if callable(budget) else lambda steps, done: steps < budget or done < needed
    search = CMA(
        np.full(size, 0.5),
        0.3,
        np.tile([0.0, 1.0], (size, 1)),
        seed=0,
        population_size=_POPULATION,
        lr_adapt=size <= _FEW_GAINS,
    )
    best, finalists = search.mean, list[tuple[float, int, np.ndarray]]()
    with (
        sampler_for(family, layout.without_ray()) as sampler,
        activity.doing(f"tuning {baseline.name}"),
        suppress(activity.OutOfTime),
    ):
        pool, goes_on = _Pool(sampler, {} if played is None else played), True
        while goes_on:
            points, generation = [search.ask() for _ in range(_POPULATION)], search.generation
            # At first the candidates differ so much that a few tasks rank them.
            growth = 5 ** min((generation / needed) ** 2, 2)
            count = min(int(_FEWEST_TASKS * growth), _MOST_TASKS)
            found = pool.estimates([candidate(baseline, x) for x in points], generation, count)
            search.tell(list(zip(points, found, strict=True)))
            best, generation = points[int(np.argmin(found))], generation + 1
            goes_on = go_on(pool.steps, generation)
            if not goes_on or generation in (needed // 3, 2 * needed // 3, needed):
                mean = np.clip(search.mean, 0, 1)
                cost = pool.screened(candidate(baseline, mean), generation)
                finalists.append((cost, generation, mean))
    tuned = candidate(baseline, min(finalists)[2] if finalists else best)
    return tuned._replace(steps=pool.steps, is_settled=any(x[1] >= needed for x in finalists))


def roughly_tuned(baseline: Baseline, sampler: Sampler) -> Tuned:
    """The best of the ranges' middle and a few random gains, for a learner to start from."""
    size = len(baseline.tuned)
    points = [np.full(size, 0.5), *np.random.default_rng(0).random((2 * size, size))]
    candidates = [candidate(baseline, x) for x in points[:_POPULATION]]
    costs = _Pool(sampler, {}).estimates(candidates, 0, _ROUGH_TASKS) if size else [0.0]
    return candidates[int(np.argmin(costs))]


class _Pool:
    """Training tasks and the corners of their ranges, each with a fixed initial state."""

    def __init__(self, sampler: Sampler, played: dict[str, list[float]]) -> None:
        self._sampler, self._played, self.steps = sampler, played, 0
        key = run_key(0, "train")
        drawn = sampler.draw(_DRAWS, key)
        self._tasks = [*drawn, *_corners(sampler.family, drawn)]
        self._streams = task_streams(key, range(len(self._tasks)), 1)
        # Each task's cost above the 90th percentile. At first the corners are assumed hardest.
        self._excess = 1.0 * (np.arange(len(self._tasks)) >= _DRAWS)
        self._failure: RunError | None = None

    def estimates(self, candidates: list[Tuned], generation: int, count: int) -> list[float]:
        """Estimate each candidate's mean cost on the pool from `count` tasks, by importance
        sampling. The sampling is systematic, so hard tasks come up in every generation."""
        rng, size = np.random.default_rng(generation), len(self._tasks)
        excess = self._excess if self._excess.any() else np.ones(size)
        chances = 0.7 / size + 0.3 * excess / excess.sum()
        order = np.lexsort((rng.random(size), excess))
        places = np.searchsorted(
            np.cumsum(chances[order]), (np.arange(count) + rng.random()) / count
        )
        chosen = order[np.minimum(places, size - 1)]
        costs = [self._costs(each, chosen, generation, "some") for each in candidates]
        if self._failure is not None and np.isinf(costs).all():
            raise self._failure
        return [float(np.mean(each / (size * chances[chosen]))) for each in costs]

    def screened(self, finalist: Tuned, generation: int) -> float:
        """The finalist's mean cost on the whole pool."""
        costs = self._costs(finalist, np.arange(len(self._tasks)), generation, "all")
        if np.isfinite(costs).all():
            excess = np.maximum(costs - np.quantile(costs, 0.9), 0)
            # Tasks that were hard for earlier finalists keep their weight.
            self._excess = np.add(*(x / (x.sum() or 1) for x in (self._excess, excess)))
        return float(costs.mean())

    def _costs(self, tuned: Tuned, chosen: np.ndarray, generation: int, kind: str) -> np.ndarray:
        """The cost is infinite if the baseline or the simulator fails under these gains."""
        name = f"{generation} {kind} {tuned.arguments}"
        if name not in self._played:
            tasks, usage = [self._tasks[n] for n in chosen], self._sampler.usage
            streams = self._streams[chosen]
            before, actor = usage.env_steps, tuned.actor(self._sampler.family)
            try:
                costs = -slot_returns(self._sampler._on_streams(actor, tasks, streams))[:, 0]
            except Hang:
                raise
            except RunError as failure:
                self._failure = failure
                return np.full(len(chosen), math.inf)
            self._played[name] = [usage.env_steps - before, *costs.tolist()]
        self.steps += int(self._played[name][0])
        return np.array(self._played[name][1:])


def _corners(family: Family, drawn: list[Task]) -> list[Task]:
    """Tasks with every key at an end of its range: all low, all high, and random mixtures."""
    ranges = family.variation.drawn if family.has_keys and LATER not in drawn[0] else {}
    keys = [key for key, each in ranges.items() if each.kind != "choice" and key in drawn[0]]
    many = family.sample(np.random.default_rng(0), 10 * _DRAWS, "train") if keys else []
    ends = {k: [pick((x[k] for x in many), key=np.sum) for pick in (min, max)] for k in keys}
    sides = np.random.default_rng(0).integers(2, size=(8 * _MOST_CORNERS, len(keys))).tolist()
    distinct = dict.fromkeys(map(tuple, [[0] * len(keys), [1] * len(keys), *sides]) if keys else ())
    return [
        {**base, **{key: ends[key][side] for key, side in zip(keys, corner, strict=True)}}
        for base, corner in zip(drawn[:_MOST_CORNERS], distinct, strict=False)
    ]


def candidate(baseline: Baseline, point: np.ndarray) -> Tuned:
    pairs = zip(baseline.tuned.items(), point.tolist(), strict=True)
    values = {key: _quantile(distribution, share) for (key, distribution), share in pairs}
    return Tuned(baseline, {**baseline.arguments, **values}, 0)


def _quantile(distribution: Distribution, share: float) -> Any:
    """To four digits, so that the gains that are printed are the ones that were scored."""
    if distribution.kind == "choice":
        values = distribution.arguments
        return values[min(int(share * len(values)), len(values) - 1)]
    low, high = distribution.arguments
    if distribution.kind == "normal":
        low, high = low - 3 * high, low + 3 * high
    is_log = distribution.kind == "loguniform"
    return float(f"{low * (high / low) ** share if is_log else low + share * (high - low):.4g}")

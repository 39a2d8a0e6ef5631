"""Tune a baseline's gains on training tasks, by CMA-ES (Hansen 2016)."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.episodes import mean_return
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.envs.tasks.distributions import Distribution
from quickstudy.evaluation.baselines.naming import Baseline
from quickstudy.evaluation.baselines.playing import BaselineActor
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.run_keys import run_key
from quickstudy.sampling.sampler import Sampler, sampler_for

_POPULATION = 8
# Noisy ranks can shrink the search early, around gains that were lucky. Adapting its learning rate
# prevents that (Nomura et al. 2023), but with more gains than these it would not arrive in time.
_FEW_GAINS = 4
_MOST_TASKS, _FINAL_TASKS = 64, 24  # for a candidate, and the fewest for a finalist

# Given the steps and the generations so far, whether to go on.
GoOn = Callable[[int, int], bool]


class Tuned(NamedTuple):
    baseline: Baseline
    arguments: dict[str, Any]
    steps: int
    is_settled: bool = True  # it had the generations that it needs

    def actor(self, family: Family) -> BaselineActor:
        return BaselineActor(self.baseline, self.arguments, family.spec, family.recipe.hide_reward)


def generations_for(baseline: Baseline) -> int:
    """A baseline that is tuned for fewer is a straw man."""
    return 15 + 5 * len(baseline.tuned)


def try_baseline(baseline: Baseline, family: Family, layout: Layout) -> None:
    """A few steps, so that a fault shows before anything is trained."""
    if family.team is not None:
        raise InputError("--baseline is for one agent, with no --discount-rate.")
    middle, key = np.full(len(baseline.tuned), 0.5), run_key(0, "train")
    with sampler_for(family, layout.without_ray()) as sampler:
        actor = _candidate(baseline, middle).actor(family)
        sampler.episodes(
            actor, sampler.draw(1, key), key, slots=1, rows=min(family.spec.horizon, 5)
        )


def tune(
    baseline: Baseline,
    family: Family,
    layout: Layout,
    steps: int,
    go_on: GoOn | None = None,
    played: dict[str, list[float]] | None = None,
) -> Tuned:
    """By default it takes at least `steps`, which are the learner's, and enough generations.

    A generation's candidates meet the same tasks and starts, and each generation new ones. `played`
    gains each candidate's result, so a search that is given it again skips to where it was.
    """
    if not (size := len(baseline.tuned)):
        return _candidate(baseline, np.zeros(0))
    from cmaes import CMA  # slow to import

    needed = generations_for(baseline)
    go_on = go_on or (lambda taken, generations: taken < steps or generations < needed)
    search = CMA(
        np.full(size, 0.5),
        0.3,
        np.tile([0.0, 1.0], (size, 1)),
        seed=0,
        population_size=_POPULATION,
        lr_adapt=size <= _FEW_GAINS,
    )
    ample = int(min(steps / (2 * needed * _POPULATION * family.spec.horizon), _MOST_TASKS))
    known = {} if played is None else played
    means, taken = list[np.ndarray](), 0

    def costs(sampler: Sampler, points: list[np.ndarray], count: int) -> Iterator[float]:
        nonlocal taken
        key = run_key(0, "train", search.generation)
        tasks = sampler.draw(count, key)
        for each in (_candidate(baseline, point) for point in points):
            name = f"{search.generation} {count} {each.arguments}"
            if name not in known:
                rollout = sampler.episodes(each.actor(family), tasks, key, slots=1)
                known[name] = [-mean_return(rollout), int(rollout.valid.sum())]
            taken += int(known[name][1])
            yield known[name][0]

    best = None
    with (
        sampler_for(family, layout.without_ray()) as sampler,
        activity.doing(f"tuning {baseline.name}"),
        suppress(activity.OutOfTime),
    ):
        while best is None or go_on(taken, search.generation):
            points = [search.ask() for _ in range(_POPULATION)]
            progress = min(search.generation / needed, 1)
            # From 2 tasks to 16. At first the candidates differ so much that two rank them.
            count = max(ample, int(2 * 8 ** (progress**2)))
            found = [*costs(sampler, points, count)]
            search.tell(list(zip(points, found, strict=True)))
            best = points[int(np.argmin(found))]
            means.append(np.clip(search.mean, 0, 1))
        # Ranks on a few tasks favour gains that are unstable on a rare one, and the search drifts
        # toward those. So its end meets its earlier stages, on more tasks.
        finalists = [best, *(means[(len(means) - 1) * third // 3] for third in (3, 2, 1))]
        best = finalists[int(np.argmin([*costs(sampler, finalists, max(_FINAL_TASKS, 3 * count))]))]
    tuned = _candidate(baseline, search.mean if best is None else best)
    return tuned._replace(steps=taken, is_settled=search.generation >= needed)


def _candidate(baseline: Baseline, point: np.ndarray) -> Tuned:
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

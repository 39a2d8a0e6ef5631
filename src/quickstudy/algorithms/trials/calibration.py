"""Honest uncertainty for `belief`.

A few hundred trials are few for a network, so the estimator grows overconfident. But every trial
is new to the estimator that plays it, so what it said then is a test that costs no extra steps.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.nets.estimator import Posterior, Trust

_TRIALS = 64  # the latest ones, since the estimator goes on learning
_MOMENTS = np.array([0.1, 0.4, 0.7, 1])  # as shares of a trial
_CALM_WEIGHT = 3  # those trials are few, and they are the ones that are like deployment
_POWERS, _FLOORS = np.append(0, np.geomspace(0.01, 2, 16)), np.geomspace(0.005, 0.7, 20)
_SURPRISE_MARGIN = 1.1
_NEVER = 1e30


class Tests(NamedTuple):
    said: Posterior  # [trials, moments]
    truths: Float[AnyArray, "trials moments task"]
    surprises: Float[AnyArray, " trials"]  # the greatest of each
    weights: Float[AnyArray, " trials"]  # 0 where there has been no trial yet


class Calibration(NamedTuple):
    tests: Tests
    trust: Trust
    usual_surprise: Float[AnyArray, ""]

    @classmethod
    def empty(cls, space: TaskSpace | None) -> "Calibration":
        """Until it has been tested, the estimate is the prior."""
        numbers, size = (0, 0) if space is None else (space.numbers, space.size)
        shapes = [(_TRIALS, len(_MOMENTS), width) for width in (numbers, numbers, size - numbers)]
        said = Posterior(*(np.zeros(shape, np.float32) for shape in shapes))
        truths = np.zeros((_TRIALS, len(_MOMENTS), size), np.float32)
        tests = Tests(said, truths, *np.zeros((2, _TRIALS), np.float32))
        return cls(tests, Trust(*np.zeros((2, size), np.float32)), np.array(_NEVER, np.float32))

    def after(self, trials: Rollout, space: TaskSpace | None) -> "Calibration":
        """`trials` are [trials, T], with each step's θ in `info`."""
        last, extras = trials.valid.sum(axis=1, keepdims=True) - 1, trials.extras
        moments = (np.arange(len(last))[:, None], np.round(_MOMENTS * last).astype(int))
        new = Tests(
            Posterior(
                *(
                    extras[name][moments][..., : space.size if space else 0]
                    for name in Posterior._fields
                )
            ),
            trials.info["task"][moments],
            np.where(trials.valid, extras["surprise"], 0).max(axis=1),
            np.where(extras["is_calm"][:, 0], _CALM_WEIGHT, 1),
        )
        tests = jax.tree.map(lambda *x: np.concatenate(x, dtype="f4")[:_TRIALS], new, self.tests)
        held = jax.tree.map(lambda x: x[tests.weights > 0], tests)
        usual = np.array(_SURPRISE_MARGIN * np.quantile(held.surprises, 0.97), np.float32)
        return Calibration(tests, self.trust if space is None else best_trust(held, space), usual)


def best_trust(tests: Tests, space: TaskSpace) -> Trust:
    """For each number and each category, the trust under which the truths were likeliest.

    A key that the data cannot tell gets none, and so keeps its prior.
    """
    grid = Trust(*(x.ravel().astype(np.float32) for x in np.meshgrid(_POWERS, _FLOORS)))
    each = Trust(*(np.tile(x[:, None, None, None], space.size) for x in grid))
    mean, std, log_probs = tests.said.tempered(each, space, np)  # [grid, trials, moments, ...]
    numbers, flags = np.split(tests.truths, [space.numbers], axis=-1)
    losses = [np.log(std) + 0.5 * ((numbers - mean) / std) ** 2]
    for span in spans(space.categories):
        loss = -(flags * log_probs)[..., span].sum(axis=-1, keepdims=True)
        losses.append(loss.repeat(span.stop - span.start, axis=-1))
    best = np.einsum("gtmk,t->gk", np.concatenate(losses, axis=-1), tests.weights).argmin(axis=0)
    return Trust(grid.power[best], grid.floor[best])

"""Calibration of the estimator's intervals, and of the threshold of `unfamiliar`.

A few hundred trials are few for a network, so the estimator grows overconfident. But each trial is
new to the estimator that plays it, so its estimates there are a held-out test that costs no steps.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from quickstudy.belief.estimator import Posterior, Trust
from quickstudy.belief.networks import Features
from quickstudy.belief.tuning import TUNING
from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.learning.actors import HAND_OVER_MOVE

# The grid on which `best_trust` searches.
_POWERS, _FLOORS = np.append(0, np.geomspace(0.01, 2, 16)), np.geomspace(0.005, 0.7, 20)
_NEVER = 1e30  # a threshold that no surprise reaches


class Tests(NamedTuple):
    """The latest trials, each at a few times."""

    said: Posterior  # the uncalibrated estimates, [trials, times]
    truths: Float[AnyArray, "trials times task"]
    surprises: Float[AnyArray, "trials 3 outcome"]  # the peak of each trial
    weights: Float[AnyArray, " trials"]  # 0 where there has been no trial yet


class Calibration(NamedTuple):
    tests: Tests
    trust: Trust
    usual_surprise: Float[AnyArray, "3 outcome"]  # the thresholds of `unfamiliar`
    usual_move: Float[AnyArray, " action"]  # the root mean square of the action's, in a step

    @classmethod
    def empty(cls, space: TaskSpace | None, features: Features) -> "Calibration":
        """Until it has been tested, the estimate is the prior."""
        numbers, size = (0, 0) if space is None else (space.numbers, space.size)
        shape = (TUNING.calibration_trials, len(TUNING.calibration_times))
        widths = (numbers, numbers, size - numbers, size)
        *said, truths = (np.zeros((*shape, width), np.float32) for width in widths)
        surprises = np.zeros((shape[0], 3, features.outcome_size), np.float32)
        tests = Tests(Posterior(*said), truths, surprises, np.zeros(shape[0], np.float32))
        move = np.full(features.action_space.policy_action[0], HAND_OVER_MOVE, np.float32)
        return cls(tests, Trust(*np.zeros((2, size), np.float32)), surprises[0] + _NEVER, move)

    def after(
        self, trials: Rollout, space: TaskSpace | None, prefers_quiet: bool = False
    ) -> "Calibration":
        """`trials` are [trials, T], with each step's θ in `info`.

        With `prefers_quiet`, noisy trials only fill the places that noise-free ones leave. The
        model route's noise excites the plant far more than its deployed policy does.
        """
        last, extras = trials.valid.sum(axis=1, keepdims=True) - 1, trials.extras
        steps = np.round(np.array(TUNING.calibration_times) * last).astype(int)
        rows, size = (np.arange(len(last))[:, None], steps), space.size if space else 0
        new = Tests(
            Posterior(*(extras[name][rows][..., :size] for name in Posterior._fields)),
            trials.info["task"][rows],
            np.abs(extras["surprise"]).max(axis=1),
            np.where(extras["is_noise_free"][:, 0], TUNING.noise_free_weight, 1),
        )
        tests = jax.tree.map(lambda *x: np.concatenate(x, dtype="f4"), new, self.tests)
        kept = np.argsort(-tests.weights * prefers_quiet, stable=True)[: TUNING.calibration_trials]
        tests = jax.tree.map(lambda x: x[kept], tests)
        filled = jax.tree.map(lambda x: x[tests.weights > 0], tests)
        trust = self.trust if space is None else best_trust(filled, space)
        move = self.usual_move
        if (counts := (trials.valid & ~trials.first & extras["is_noise_free"])[:, 1:]).any():
            squares = (np.diff(trials.action, axis=1)[counts] ** 2.0).mean(axis=0)
            move = np.sqrt(0.8 * move**2 + 0.2 * squares, dtype=np.float32)
        return Calibration(tests, trust, thresholds(filled.surprises), move)


def thresholds(peaks: Float[np.ndarray, "trials 3 outcome"]) -> Float[np.ndarray, "3 outcome"]:
    """Each signal has a scale of its own, or a set-point's jumps would hide a sensor's fault. One
    factor then makes them so high together that few trials pass any."""
    scales = np.maximum(np.quantile(peaks, 0.9, axis=0), np.array(TUNING.least_surprises)[:, None])
    factor = np.quantile((peaks / scales).max(axis=(1, 2)), TUNING.surprise_quantile)
    return (TUNING.surprise_margin * max(factor, 1) * scales).astype(np.float32)


def best_trust(tests: Tests, space: TaskSpace) -> Trust:
    """For each number and each category, the trust under which the truths were likeliest.

    A key that is not identifiable gets a power of zero, and so keeps its prior.
    """
    grid = Trust(*(x.ravel().astype(np.float32) for x in np.meshgrid(_POWERS, _FLOORS)))
    each = Trust(*(np.tile(x[:, None, None, None], space.size) for x in grid))
    mean, std, log_probs = tests.said.tempered(each, space, np)  # [grid, trials, times, ...]
    numbers, flags = np.split(tests.truths, [space.numbers], axis=-1)
    losses = [np.log(std) + 0.5 * ((numbers - mean) / std) ** 2]
    for span in spans(space.categories):
        loss = -(flags * log_probs)[..., span].sum(axis=-1, keepdims=True)
        losses.append(loss.repeat(span.stop - span.start, axis=-1))
    best = np.einsum("gtmk,t->gk", np.concatenate(losses, axis=-1), tests.weights).argmin(axis=0)
    return Trust(grid.power[best], grid.floor[best])

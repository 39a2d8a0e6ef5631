"""Honest uncertainty for `belief`.

A few hundred trials are few for a network, so the estimator grows overconfident. But every trial
is new to the estimator that plays it, so what it said then is a test that costs no extra steps.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from quickstudy.belief.estimator import Posterior, Trust
from quickstudy.belief.networks import Features
from quickstudy.core.errors import warn
from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.learning.replay import Replay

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


# Where training has only a list of tasks, `belief` could learn them by heart.

_FEWEST = 16  # distinct values; fewer are a few cases, which new tasks will have too
_MOST_DISTINCT = 0.8  # as a share of the trials
_STILL = 0.01  # of the spread between trials
_STEP = 5  # of a trial: by then the actions have had an effect, and a loose part has settled
_READ_ROWS = 16_384


def gap_between(tasks: int, numbers: int) -> np.float32:
    """About the distance from one of so many standardized tasks to the next."""
    return np.float32(np.clip(2 * float(tasks) ** (-1 / max(numbers, 1)), 0.03, 0.3))


def list_length(values: Float[np.ndarray, "trials _"]) -> int:
    """Of the list that the trials' values come from, or 0 if they do not recur."""
    distinct = len(np.unique(values, axis=0)) if values.size else 0
    return distinct * (_FEWEST <= distinct <= _MOST_DISTINCT * len(values))


def warn_of_names(replay: Replay, features: Features) -> None:
    """An observation that the task alone decides names it. A network then looks the task up by
    that name, and never learns to find it out (Yin et al. 2020, arXiv 1912.03820).

    A set-point is such an observation too, and only the user can tell the two apart.
    """
    places = replay.whole_episodes(np.random.default_rng(0), _READ_ROWS)
    info, obs = replay.info(*places), replay.transitions(*places).obs
    trial = np.cumsum(info["begins"]) - 1
    is_read = np.arange(len(trial)) - np.flatnonzero(info["begins"])[trial] == _STEP
    obs = features.layout.vector(obs[is_read], np)[:, : len(features.shown)]
    if names := np.flatnonzero(naming(obs, info["task"][is_read]) & features.shown).tolist():
        hidden = " ".join(map(str, sorted({*names, *features.ignored})))
        warn(
            "Some observations are fixed for each training task, so belief can learn those tasks "
            "by heart and fail on new ones. Unless control needs them, give "
            f"--ignored-observations {hidden}."
        )


def naming(
    obs: Float[np.ndarray, "trials obs"], tasks: Float[np.ndarray, "trials task"]
) -> Bool[np.ndarray, " obs"]:
    """Which entries agree between trials of one task, and tell many tasks apart."""
    _, firsts, task = np.unique(tasks, axis=0, return_index=True, return_inverse=True)
    again = np.setdiff1d(np.arange(len(obs)), firsts)
    if not len(again):
        return np.zeros(obs.shape[1], bool)
    drift = np.median(np.abs(obs - obs[firsts][task.ravel()])[again], axis=0)
    values = np.array([len(np.unique(each)) for each in obs[firsts].T])
    return (drift < _STILL * obs[firsts].std(axis=0, dtype=float)) & (values >= _FEWEST)

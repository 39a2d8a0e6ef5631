"""Where training has only a list of tasks, `belief` could learn them by heart."""

import numpy as np
from jaxtyping import Bool, Float

from quickstudy.core.errors import warn
from quickstudy.data.replay import Replay
from quickstudy.nets.situation import Features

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

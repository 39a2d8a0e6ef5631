"""Where training has only a list of tasks, `belief` could learn them by heart."""

import numpy as np
from jaxtyping import Float

from quickstudy.core.errors import warn
from quickstudy.data.replay import Replay
from quickstudy.nets.situation import Features

_FEWEST = 16  # distinct values; fewer are a few cases, which new tasks will have too
_MOST_DISTINCT = 0.8  # as a share of the trials
_STILL = 0.01  # of the spread between trials
_READ_ROWS = 16_384


def gap_between(tasks: int, numbers: int) -> np.float32:
    """About the distance from one of so many standardized tasks to the next."""
    return np.float32(np.clip(2 * float(tasks) ** (-1 / max(numbers, 1)), 0.03, 0.3))


def list_length(values: Float[np.ndarray, "trials _"]) -> int:
    """Of the list that the trials' values come from, or 0 if they do not recur."""
    distinct = len(np.unique(values, axis=0)) if values.size else 0
    return distinct * (_FEWEST <= distinct <= _MOST_DISTINCT * len(values))


def warn_of_names(replay: Replay, features: Features) -> None:
    """An observation that is fixed for each task names it. A network then looks the task up by
    that name, and never learns to find it out (Yin et al. 2020, arXiv 1912.03820).

    A set-point is just as fixed, and only the user can tell the two apart.
    """
    places = replay.whole_episodes(np.random.default_rng(0), _READ_ROWS)
    obs, begins = replay.transitions(*places).obs, replay.info(*places)["begins"]
    obs = features.layout.vector(obs, np)[:, : len(features.shown)]
    drift = np.median(np.abs(obs - obs[begins][np.cumsum(begins) - 1]), axis=0)
    is_name = (drift < _STILL * obs[begins].std(axis=0, dtype=float)) & features.shown
    if list_length(obs[begins][:, is_name]):
        warn(
            "Some observations are fixed for each training task, so belief can learn those tasks "
            "by heart and fail on new ones. Unless control needs them, add "
            f"--ignored-observations {' '.join(map(str, np.flatnonzero(is_name)))}."
        )

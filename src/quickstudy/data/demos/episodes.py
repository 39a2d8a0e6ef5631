"""What every reader gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from quickstudy.data.demos.roles import Roles

# A Dict's or a Tuple's members go by their paths, such as "arm/angles" or "0".
Observations = np.ndarray | Mapping[str, np.ndarray]


class Episode(NamedTuple):
    """T steps, in the environment's own units."""

    observations: Observations  # T rows, or T + 1 with the last one
    actions: np.ndarray
    rewards: np.ndarray | None = None
    terminated: bool | None = None  # False if it was cut short; None if nothing says which


class Demonstrations(NamedTuple):
    name: str
    format: str
    episodes: list[Episode]
    ordered: bool = True  # False if the order of the observations' members means nothing
    roles: Roles | None = None  # where columns were found by their names

    def summary(self) -> dict[str, Any]:
        first, lengths = self.episodes[0], [len(each.actions) for each in self.episodes]
        paid = [each.rewards for each in self.episodes if each.rewards is not None]
        returns = [float(x.sum(dtype=np.float64)) for x in paid if len(paid) == len(lengths)]
        return {
            "format": self.format,
            "episodes": len(lengths),
            "steps": sum(lengths),
            "shortest": min(lengths),
            "longest": max(lengths),
            "observation_shape": each_member(lambda x: list(x.shape[1:]), first.observations),
            "action_shape": list(first.actions.shape[1:]),
            "mean_return": float(np.mean(returns)) if returns else None,
            "min_return": min(returns, default=None),
            "max_return": max(returns, default=None),
        }


def members(observations: Observations) -> Mapping[str, np.ndarray]:
    return observations if isinstance(observations, Mapping) else {"": observations}


def each_member(function: Callable[..., Any], first: Observations, *others: Any) -> Any:
    if not isinstance(first, Mapping):
        return function(first, *others)
    return {key: function(x, *(other[key] for other in others)) for key, x in first.items()}


def rows_of(observations: Observations, rows: Any) -> Observations:
    return each_member(lambda x: x[rows], observations)


def with_last(observations: Observations, successors: Observations) -> Observations:
    """The last of `successors` is the observation that the episode ended on."""
    return each_member(lambda x, y: np.concatenate([x, y[-1:]]), observations, successors)


def shapes_of(observations: Observations) -> dict[str, tuple[int, ...]]:
    return {key: x.shape[1:] for key, x in members(observations).items()}

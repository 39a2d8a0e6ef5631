"""Scores of whole episodes in a rollout."""

import numpy as np

from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout


def slot_returns(rollout: Rollout) -> np.ndarray:
    """The undiscounted total of each slot, [K, E]."""
    return np.where(rollout.valid, rollout.reward, 0).sum(axis=-1, dtype=np.float64)


def slot_successes(rollout: Rollout) -> np.ndarray:
    """Whether each slot succeeded at any step, [K, E]; NO_SUCCESS_FLAG if it never said."""
    return np.max(rollout.success, axis=-1, where=rollout.valid, initial=NO_SUCCESS_FLAG)


def mean_return(rollout: Rollout) -> float:
    return float(slot_returns(rollout).mean())


def episode_metrics(rollout: Rollout, action_space: ActionSpace) -> dict[str, float]:
    """What every method logs about a rollout with one episode in each slot."""
    valid = np.asarray(rollout.valid)
    metrics = {"return": mean_return(rollout), "episode_length": float(valid.sum(-1).mean())}
    successes = slot_successes(rollout)
    if (successes != NO_SUCCESS_FLAG).any():
        metrics["success"] = float((successes == 1).mean())
    if isinstance(action_space, Box):
        clipped = action_space.out_of_bounds(np.asarray(rollout.action))
        metrics["clipped_share"] = float(clipped.mean(where=valid[..., None]))
    return metrics

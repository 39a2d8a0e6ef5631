"""Reading a step's reward and success, and the scores of whole episodes in a rollout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.core.teams import Team
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout

_LARGEST_CHARGE = 1e15  # so that its square fits in a float32


def slot_returns(rollout: Rollout) -> np.ndarray:
    """The undiscounted total of each slot, [K, E]."""
    return np.where(rollout.valid, rollout.reward, 0).sum(axis=-1, dtype=np.float64)


def slot_successes(rollout: Rollout) -> np.ndarray:
    """Whether each slot succeeded at any step, [K, E]; NO_SUCCESS_FLAG if none was reported."""
    return np.max(rollout.success, axis=-1, where=rollout.valid, initial=NO_SUCCESS_FLAG)


def by_episode(rollout: Rollout, quota: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The return, length and success of each of a slot's `quota` episodes, [K, E, quota]."""
    valid = np.asarray(rollout.valid)
    starts = np.flatnonzero(rollout.first[valid])
    totals = (
        np.add.reduceat(rollout.reward[valid], starts, dtype=np.float64),
        np.diff(starts, append=np.count_nonzero(valid)),
        np.maximum.reduceat(rollout.success[valid], starts),
    )
    returns, lengths, successes = (each.reshape(*valid.shape[:2], quota) for each in totals)
    return returns, lengths, successes


def steps_in_episode(rollout: Rollout) -> np.ndarray:
    """Each row's number within its episode, from 0."""
    rows = np.broadcast_to(np.arange(rollout.first.shape[-1]), rollout.first.shape)
    return rows - np.maximum.accumulate(np.where(rollout.first, rows, 0), axis=-1)


def rows_of_episode(rollout: Rollout, episode: int) -> np.ndarray:
    """Which rows belong to each slot's episode of this number."""
    return rollout.valid & (np.cumsum(rollout.first, axis=-1) == episode + 1)


def agent_totals(team: Team, rollout: Rollout, quota: int) -> np.ndarray:
    """Each episode's sums of each agent's account, [K, E, quota, agents, fields]."""
    valid = np.asarray(rollout.valid)
    accounts, starts = team.accounts(rollout.final_obs)[valid], np.flatnonzero(rollout.first[valid])
    totals = np.add.reduceat(accounts, starts, dtype=np.float64)
    return totals.reshape(*valid.shape[:2], quota, *totals.shape[1:])


def steps_to_success(rollout: Rollout, quota: int) -> np.ndarray:
    """The length that each episode would have if success ended it, [K, E, quota]."""
    valid = np.asarray(rollout.valid)
    starts, rows = np.flatnonzero(rollout.first[valid]), np.count_nonzero(valid)
    ends = np.where(rollout.success[valid] == 1, np.arange(1, rows + 1), rows)
    ends = np.minimum(np.minimum.reduceat(ends, starts), np.append(starts[1:], rows))
    return (ends - starts).reshape(*valid.shape[:2], quota)


def mean_return(rollout: Rollout) -> float:
    return float(slot_returns(rollout).mean())


def episode_metrics(rollout: Rollout, action_space: ActionSpace) -> dict[str, float]:
    """What every method logs about a rollout with one episode in each slot."""
    scores = (slot_returns(rollout), rollout.valid.sum(axis=-1), slot_successes(rollout))
    return score_metrics(*scores) | action_metrics(rollout, action_space)


def score_metrics(
    returns: np.ndarray, lengths: np.ndarray, successes: np.ndarray
) -> dict[str, float]:
    metrics = {"return": float(returns.mean()), "episode_length": float(lengths.mean())}
    if (successes != NO_SUCCESS_FLAG).any():
        metrics["success"] = float((successes == 1).mean())
    return metrics


def action_metrics(rollout: Rollout, action_space: ActionSpace) -> dict[str, float]:
    if not isinstance(action_space, Box):
        return {}
    clipped = action_space.out_of_bounds(np.asarray(rollout.action))
    return {"clipped_share": float(clipped.mean(where=np.asarray(rollout.valid)[..., None]))}


def action_changes(space: ActionSpace, actions: np.ndarray) -> np.ndarray:
    """From each step of [..., T, action] to the next, as a mean share of the range.

    A component without bounds has the range ±1, and a discrete one changes by all or nothing.
    """
    if isinstance(space, Box):
        actions = np.clip(actions, *space.policy_bounds) / 2
    moves = np.abs(np.diff(actions, axis=-2, prepend=actions[..., :1, :]))
    return (moves if isinstance(space, Box) else moves > 0).mean(axis=-1)


def charge(worst_reward: Any, steps_left: Any, xp: Any = np) -> Any:
    """The penalty of an episode that ends in failure, so that ending early never pays."""
    return xp.maximum(worst_reward * xp.maximum(steps_left, 0), -_LARGEST_CHARGE)


def success_flag(info: Any) -> Any:
    """The success that a step's `info` reports, or None."""
    return info.get("success", info.get("is_success")) if info else None


def one_number(reward: Any, name: str) -> float:
    """A reward as a float, whatever array or tensor it comes wrapped in."""
    try:
        array = np.asarray(reward)
    except ValueError:  # ragged
        array = np.asarray(reward, object)
    if array.size == 1 and array.dtype.kind not in "USc" and hasattr(array.item(), "__float__"):
        return float(array.item())
    if array.size != 1:
        raise not_one_number(name, f"has shape {array.shape}")
    if isinstance(reward, Mapping):
        raise not_one_number(name, f"is a dict of {', '.join(map(str, reward))}")
    raise InputError(f"{name}'s reward is {reward!r}, and must be one number. Return a float.")


def not_one_number(name: str, found: str) -> InputError:
    return InputError(
        f"{name}'s reward {found}, and must be one number. Return a weighted sum of its parts."
    )

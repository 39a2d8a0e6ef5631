"""Hindsight replay (Andrychowicz et al. 2017, arXiv 1707.01495).

Some steps are replayed as if a goal that their episode reached had been the aim.
"""

from typing import Literal

import numpy as np

from quickstudy.core.protocols import Goals
from quickstudy.core.types import Rollout
from quickstudy.data.replay import Columns, Replay, Transitions

Strategy = Literal["future", "final", "episode"]


def relabelled(
    replay: Replay,
    rings: np.ndarray,
    rows: np.ndarray,
    goals: Goals,
    strategy: Strategy,
    share: float,
    horizon: int,
    rng: np.random.Generator,
) -> Transitions:
    """These rows' transitions, with a random `share` of them given another goal."""
    batch = replay.transitions(rings, rows)
    chosen = np.flatnonzero(rng.random(len(rows)) < share)
    if not len(chosen):
        return batch
    rings, rows = rings[chosen], rows[chosen]
    first, last = replay.episode_bounds(rings, rows, horizon)
    earliest = {"future": rows, "final": last, "episode": first}[strategy]
    reached = replay.transitions(rings, rng.integers(earliest, last + 1)).final_obs
    goal, info = reached[:, goals.achieved], replay.info(rings, rows)

    # A step is judged by what it led to.
    achieved, old_goal = batch.final_obs[chosen, goals.achieved], batch.obs[chosen, goals.desired]
    batch.reward[chosen] = goals.reward(achieved, goal, info)
    batch.terminated[chosen] = _terminated(
        goals, achieved, old_goal, goal, info, batch.terminated[chosen]
    )
    batch.obs[chosen, goals.desired] = batch.final_obs[chosen, goals.desired] = goal
    return batch


def _terminated(
    goals: Goals,
    achieved: np.ndarray,
    old_goal: np.ndarray,
    goal: np.ndarray,
    info: Columns,
    terminated: np.ndarray,
) -> np.ndarray:
    """An ending that the old goal caused goes with it. Any other, such as a fall, stays."""
    ends = goals.terminated(achieved, goal, info)
    result = np.zeros_like(terminated) if ends is None else ends.copy()
    if not terminated.any():
        return result
    achieved, old_goal, goal = achieved[terminated], old_goal[terminated], goal[terminated]
    info = {name: values[terminated] for name, values in info.items()}
    if (by_old_goal := goals.terminated(achieved, old_goal, info)) is None:
        # The environment does not say, so a goal counts as met where it pays as an exact hit does.
        exact = goals.reward(achieved, achieved, info)
        by_old_goal = goals.reward(achieved, old_goal, info) == exact
        result[terminated] = goals.reward(achieved, goal, info) == exact
    result[terminated] |= ~by_old_goal
    return result


def with_reached_goals(obs: np.ndarray, goals: Goals) -> np.ndarray:
    """What relabelled observations look like, for a normalizer that has seen only real goals."""
    obs = obs.copy()
    obs[..., goals.desired] = obs[..., goals.achieved]
    return obs


def wrong_rewards(rollout: Rollout, goals: Goals) -> int:
    """The steps for which `compute_reward` is not the reward that `step` paid."""
    valid = rollout.valid
    achieved, desired = rollout.final_obs[valid][:, goals.achieved], rollout.obs[valid]
    info = {name: values[valid] for name, values in rollout.info.items()}
    computed = goals.reward(achieved, desired[:, goals.desired], info)
    return int(np.count_nonzero(~np.isclose(computed, rollout.reward[valid], 1e-3, 1e-4)))

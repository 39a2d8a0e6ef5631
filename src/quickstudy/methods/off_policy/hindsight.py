"""Hindsight replay (Andrychowicz et al. 2017, arXiv 1707.01495).

Some steps are replayed as if a goal that their episode reached had been the aim.
"""

from typing import Literal

import jax
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Goals
from quickstudy.core.types import Rollout
from quickstudy.learning.replay import Columns, Replay, Transitions

Strategy = Literal["future", "final", "episode"]

_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-3, 1e-4  # of a reward
_PROBED_ROWS = 4096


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

    # A step's reward depends on the goal that is achieved after it.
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
    """Relabel terminations that the old goal caused. Any other, such as a fall, stays."""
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


def require_true_relabelling(rollout: Rollout, goals: Goals) -> None:
    """Refuse goal functions that misjudge steps that were really taken."""
    steps = jax.tree.map(lambda x: x[rollout.valid], rollout._replace(memory=None))
    achieved, desired = steps.final_obs[:, goals.achieved], steps.obs[:, goals.desired]
    computed = goals.reward(achieved, desired, steps.info)
    wrong = ~np.isclose(computed, steps.reward, _RELATIVE_ERROR, _ABSOLUTE_ERROR)
    # The environment may show a new goal one step late.
    for goal in (desired, steps.final_obs[:, goals.desired]):
        if wrong.any():
            wrong &= ~_may_pay(goals, achieved, goal, steps.info, steps.reward)
    if wrong.any():
        raise InputError(
            f"compute_reward gives {computed[wrong][0]:.6g} for a step that paid "
            f"{steps.reward[wrong][0]:.6g}, so --her would learn from wrong rewards. It must give "
            "what step pays, from the observed goals and the numbers in info alone. Make it so, "
            "or leave out --her."
        )
    won = steps.terminated & (steps.success == 1)
    if won.any() and goals.terminated(achieved, desired, steps.info) is None:
        exact = goals.reward(achieved, achieved, steps.info)
        if not np.isclose(exact, steps.reward, _RELATIVE_ERROR, _ABSOLUTE_ERROR)[won].all():
            raise InputError(
                "Reaching the goal ends an episode, and the reward does not show when it is "
                "reached, so --her would keep that ending for other goals. Add a method "
                "compute_terminated(achieved_goal, desired_goal, info), or leave out --her."
            )


def require_goal_to_matter(replay: Replay, goals: Goals) -> None:
    """Refuse a reward that ignores the goal, as one read from `info` or the simulator does."""
    rows = replay.uniform_rows(np.random.default_rng(0), _PROBED_ROWS)
    steps, info = replay.transitions(*rows), replay.info(*rows)
    achieved, desired = steps.final_obs[:, goals.achieved], steps.obs[:, goals.desired]
    exact = goals.reward(achieved, achieved, info)
    others = (desired, np.roll(achieved, 1, axis=0))
    if all((goals.reward(achieved, goal, info) == exact).all() for goal in others):
        raise InputError(
            "compute_reward gives the same whether a goal is met or not, so --her would learn "
            "from wrong rewards. Work the reward out from its achieved_goal and desired_goal, or "
            "leave out --her."
        )


def _may_pay(
    goals: Goals, achieved: np.ndarray, desired: np.ndarray, info: Columns, paid: np.ndarray
) -> np.ndarray:
    """Whether `paid` is the reward of goals that round to these in float32."""
    towards = np.sign(desired - achieved)
    own, other = (towards * np.spacing(np.abs(x)) * (x % 1 != 0) for x in (achieved, desired))
    rewards = [goals.reward(achieved + k * own, desired - k * other, info) for k in (-2, 0, 2)]
    nearest = np.clip(paid, np.min(rewards, axis=0), np.max(rewards, axis=0))
    return np.isclose(nearest, paid, _RELATIVE_ERROR, _ABSOLUTE_ERROR)

"""From a team's rollout to each seat's own: a row for each of its decisions that has closed."""

from typing import Any

import jax
import numpy as np

from quickstudy.actors.team import Decision, SeatMemory, observations
from quickstudy.core.teams import Team
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout


def unfolded(team: Team, joint: Rollout, group: int, seats: slice) -> Rollout:
    """[K, E × seats, T], with the padding last. With a discount rate, `info` has the discounts."""
    tasks, slots, rows = joint.valid.shape
    count, width = seats.stop - seats.start, team.seats[seats.start].action_width

    def by_seat(array: np.ndarray) -> np.ndarray:
        """[K, E, T, seats, ...] to [K × E × seats, T, ...]."""
        return np.moveaxis(array, 3, 2).reshape(-1, rows, *array.shape[4:])

    def for_all(array: np.ndarray) -> np.ndarray:
        return np.repeat(array.reshape(-1, rows), count, axis=0)

    before, after = (
        jax.tree.map(lambda x: by_seat(x[..., seats]), team.signals(obs))
        for obs in (joint.obs, joint.final_obs)
    )
    memory: SeatMemory = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), joint.memory[group])
    start = sum(seat.action_width for seat in team.seats[: seats.start])
    actions = joint.action[..., start : start + count * width].reshape(
        tasks, slots, rows, count, -1
    )
    decisions = Decision(
        by_seat(observations(team, joint.obs, seats)),
        before.first,
        by_seat(actions).astype(memory.last.action.dtype),
        {name: by_seat(joint.extras[f"{group}/{name}"]) for name in memory.last.extras},
    )

    terminated = after.terminated | (for_all(joint.terminated) & ~after.truncated)
    truncated = (after.truncated | for_all(joint.truncated)) & ~terminated
    closes = after.open & (after.acts | terminated | truncated) & for_all(joint.valid)
    order = np.argsort(~closes, axis=1, kind="stable")
    streams, valid = np.arange(len(order))[:, None], np.take_along_axis(closes, order, axis=1)
    # Row 0 stands for the decision that was running when the collection began.
    made_at = np.maximum.accumulate(np.where(before.acts, np.arange(1, rows + 1), 0), axis=1)

    def gathered(array: np.ndarray, places: np.ndarray = order) -> np.ndarray:
        taken = array[streams, places]
        taken[~valid] = 0
        return taken

    def decided(carried: np.ndarray, array: np.ndarray) -> np.ndarray:
        return gathered(np.concatenate([carried[:, None], array], axis=1), made_at[streams, order])

    obs, first, action, extras = jax.tree.map(decided, memory.last, decisions)
    info = {}
    if team.discount_rate is not None:
        info["discount"] = gathered(np.exp(-np.float32(team.discount_rate) * after.duration))
    is_carried = valid[:, 0] & (made_at[streams[:, 0], order[:, 0]] == 0)

    def at_first_row(earlier: Any, now: Any) -> Any:
        return np.where(is_carried.reshape(-1, *[1] * (now.ndim - 1)), earlier, now)

    own = Rollout(
        obs,
        action,
        gathered(after.reward),
        gathered(by_seat(observations(team, joint.final_obs, seats))),
        gathered(terminated),
        gathered(truncated),
        first,
        valid,
        np.full(valid.shape, NO_SUCCESS_FLAG, np.int8),
        extras,
        info,
        jax.tree.map(at_first_row, memory.before_last, memory.now),
    )
    return jax.tree.map(lambda x: x.reshape(tasks, slots * count, *x.shape[1:]), own)
